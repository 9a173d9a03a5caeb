"""The proxy under a policy that needs no samples, and its health while it withholds replies."""

import msgspec
import pytest
from fastapi.testclient import TestClient
from helpers import REPOSITORY_ROOT, make_mock_estimator, read_jsonl
from proxy_helpers import build_request, make_constant_script, start_proxy

from consensus import ConsensusError, Estimator, MockBackend, calibrate
from consensus.server import health
from consensus.server.app import create_app
from consensus.server.proxy import ProxyConfig
from consensus.server.scoring_service import EstimatorScoringService, ServerLimits

WITHHOLD = ProxyConfig(withhold=True)
PASSAGE = "The museum opens at nine."
QUIRKS = {"script": make_constant_script(PASSAGE)}


def request_verdict(server, context=PASSAGE, **overrides):
    return server.create(**build_request("When?", **overrides), extra_body={"context": context}).consensus


def get_health_status(server):
    return server.http.get("/health").status_code


def test_context_policy_decides_any_model_and_draws_no_samples(rag_policy):
    with start_proxy(WITHHOLD, policy=rag_policy, quirks=QUIRKS) as server:
        decided = [request_verdict(server, model=model)["decision"] for model in ("m", "other")]
        undecided = request_verdict(server, context=None)
        assert get_health_status(server) == 200
    assert (decided, "context" in undecided["undecided"]) == (["answer", "answer"], True)
    assert (len(server.upstream.bodies), server.upstream.diversity_probes) == (3, [])


def test_context_policy_for_another_model_scores_without_samples():
    rows = [row | {"model": "big"} for row in read_jsonl(REPOSITORY_ROOT / "examples" / "rag.jsonl")]
    policy = calibrate(Estimator(cluster="exact").score(rows), coverage=0.5)
    with start_proxy(policy=policy, quirks=QUIRKS) as server:
        decided, undecided = (request_verdict(server, model=model) for model in ("big", "m"))
    assert (decided["decision"], undecided["decision"], undecided["confidence"] > 0.5) == ("answer", None, True)
    assert ("another model" in undecided["undecided"], len(server.upstream.bodies)) == (True, 2)


@pytest.mark.parametrize(
    ("origin_changes", "words"),
    [({"the version of context_support": 0}, "version"), ({"meaning": "other"}, "meaning"), ({"kind": "long"}, "kind")],
)
def test_mismatched_policy_is_unhealthy_from_the_start(rag_policy, origin_changes, words):
    policy = msgspec.structs.replace(rag_policy, origins=[rag_policy.origins[0] | origin_changes])
    with start_proxy(WITHHOLD, policy=policy) as withholding, start_proxy(policy=policy) as annotating:
        response = withholding.http.get("/health")
        assert (response.status_code, get_health_status(annotating)) == (503, 200)
    assert words in response.json()["reason"]


def test_policy_without_threshold_is_unhealthy():
    rows = read_jsonl(REPOSITORY_ROOT / "examples" / "rag.jsonl")
    with start_proxy(WITHHOLD, policy=calibrate(Estimator(cluster="exact").score(rows), max_risk=0.01)) as server:
        assert "no threshold" in server.http.get("/health").json()["reason"]


def test_stopped_engine_is_unhealthy():
    class StoppedBackend(MockBackend):
        def check_health(self):
            raise ConsensusError("the engine died in /private/path")

    service = EstimatorScoringService(make_mock_estimator(backend=StoppedBackend()), ServerLimits())
    response = TestClient(create_app(service)).get("/health")
    assert (response.status_code, "private" in response.text) == (503, False)


def test_sampling_policy_is_healthy(policy):
    with start_proxy(WITHHOLD, policy=policy) as server:
        assert get_health_status(server) == 200


def test_run_of_undecided_replies_is_unhealthy_until_a_decision(rag_policy):
    with start_proxy(WITHHOLD, policy=rag_policy, quirks=QUIRKS) as server:
        statuses = []
        for context in [None] * 3 + [PASSAGE] + [None] * 10:
            request_verdict(server, context)
            statuses.append(get_health_status(server))
    assert statuses == [200, 200, 503] + [200] * 10 + [503]


def test_run_of_abstentions_is_unhealthy_until_it_expires(rag_policy, monkeypatch):
    with start_proxy(WITHHOLD, policy=rag_policy, quirks=QUIRKS) as server:
        statuses = []
        for _ in range(20):
            assert request_verdict(server, "Zebras eat grass.")["decision"] == "abstain"
            statuses.append(get_health_status(server))
        monkeypatch.setattr(health, "_EXPIRY_SECONDS", 0)
        assert (statuses, get_health_status(server)) == ([200] * 19 + [503], 200)
