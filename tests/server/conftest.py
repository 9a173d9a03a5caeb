import pytest
from helpers import REPOSITORY_ROOT, read_jsonl

from consensus import Estimator, calibrate


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    """A policy for the sampled replies of the stub server's model "m"."""
    from proxy_helpers import build_request, start_proxy

    log = tmp_path_factory.mktemp("proxy") / "log.jsonl"
    with start_proxy(log=log) as server:
        for number in range(30):
            server.create(**build_request(f"Where is {number}?", temperature=0))
    return calibrate([row | {"correct": n % 4 > 0} for n, row in enumerate(read_jsonl(log))], threshold=0.05)


@pytest.fixture(scope="session")
def rag_policy():
    """The policy of the RAG guide, with the exact judge. It needs no samples and names no model."""
    rows = read_jsonl(REPOSITORY_ROOT / "examples" / "rag.jsonl")
    return calibrate(Estimator(cluster="exact").score(rows), coverage=0.5)
