import json
from pathlib import Path

from consensus import Estimator
from consensus.semantics.judges.exact import ExactJudge

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOCK_OPTIONS = "--backend mock --cluster exact"
REPOSITORY_ROOT = Path(__file__).parent.parent


def make_mock_estimator(**options):
    return Estimator(**{"backend": "mock", "cluster": "exact"} | options)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def assert_cli_error(result, *expected_substrings):
    """Assert that the CLI exited with status 2 and a one-line error that contains each of `expected_substrings`."""
    last_line = result.err.strip().splitlines()[-1]
    assert result.status == 2, result.err
    assert last_line.startswith("error: ")
    assert "Traceback" not in result.err
    for substring in expected_substrings:
        assert substring in last_line


class StubEntailmentJudge(ExactJudge):
    """An exact-match stub for an NLI judge."""

    name, tells_entailment, is_lexical = "by wording", True, False
