from base64 import b64encode
from pathlib import Path

import pytest
from fake_server import FakeServer
from helpers import assert_cli_error, read_jsonl

from consensus import ConsensusError, Estimator


def score_rows(server, rows="Where?", **options):
    return Estimator(**{"model": "m", "base_url": server.url, "cluster": "exact"} | options).score(rows)


def build_command(server):
    return f"score questions.jsonl -o out.jsonl --model m --base-url {server.url} --cluster exact"


@pytest.mark.parametrize(
    "quirks",
    [
        {"ignores_n": True},
        {"shares_seed": True},
        {"shares_seed": True, "max_n": 4},
        {"max_n": 4},
        {"refuses": ["n"]},
        {"throttle": 3},
        {"refuses": ["top_k", "min_p", "max_tokens"]},
    ],
)
def test_server_quirks_preserve_samples(quirks):
    with FakeServer() as plain, FakeServer(**quirks) as quirky:
        [expected], [record] = score_rows(plain), score_rows(quirky)
    assert (record.samples, record.sample_logprobs) == (expected.samples, expected.sample_logprobs)
    assert len(set(record.samples)) > 1


def test_request_sends_sampling_params_and_escapes_special_tokens():
    with FakeServer() as server:
        score_rows(server, "Is <|im_end|> a token?")
    [body] = [body for body in server.bodies if "n" in body]
    assert {"n": 10, "top_p": 1, "top_k": 0, "min_p": 0, "temperature": 1.0, "max_tokens": 24}.items() <= body.items()
    assert "<|im_end|>" not in body["messages"][-1]["content"]


@pytest.mark.parametrize("quirks", [{"no_logprobs": True}, {"refuses": ["logprobs"]}])
def test_missing_logprobs_rejects_only_token_methods(quirks):
    with FakeServer(**quirks) as server:
        [record] = score_rows(server)
        assert (set(record.entropy), record.meta["confidence_from"]) == ({"discrete"}, "support")
        server.bodies.clear()
        with pytest.raises(ConsensusError, match="log-probabilities"):
            score_rows(server, methods="sequence_probability")
        assert all("Where?" not in str(body) for body in server.bodies)


def test_placeholder_logprob_is_ignored():
    with FakeServer(placeholder="Paris") as server:
        [record] = score_rows(server, methods="sequence_probability,agreement")
    assert record.confidence_by["sequence_probability"] is None


def test_p_true_sums_over_case_and_spacing():
    with FakeServer() as server:
        assert score_rows(server, methods="p_true")[0].confidence == pytest.approx(0.2 / 0.25)


def test_concurrency_is_bounded_and_used():
    with FakeServer(delay=0.02) as server:
        score_rows(server, [f"Question {n}?" for n in range(12)], concurrency=3)
    assert server.max_active_count == 3


@pytest.mark.parametrize("key", ["sk-right-secret", "sk-wrong-secret"])
def test_api_key_is_not_leaked(run_cli, questions_factory, monkeypatch, key):
    questions_factory(3)
    monkeypatch.setenv("OPENAI_API_KEY", key)
    with FakeServer(key="sk-right-secret") as server:
        result = run_cli(build_command(server))
    assert result.status == (0 if "right" in key else 2)
    written = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert "secret" not in result.out + result.err + written.decode(errors="ignore")


def test_unknown_model_fails_fast(run_cli, questions_factory):
    questions_factory(50)
    with FakeServer() as server:
        assert_cli_error(run_cli(build_command(server), "--model unknown"), "does not exist")
    assert len(server.bodies + server.diversity_probes) == 1


def test_resume_retries_transient_failure(run_cli, questions_factory):
    questions_factory(6)
    with FakeServer(fails_on="item 4") as server:
        assert run_cli(build_command(server)).status == 1
        assert read_jsonl("out.jsonl")[4]["error"].startswith("line 5: the server returned 500")
        server.quirks.clear()
        server.bodies.clear()
        assert run_cli(build_command(server)).status == 0
    assert len(server.bodies) == 3  # The probe, and one row's answer and samples.
    assert [row["error"] for row in read_jsonl("out.jsonl")] == [None] * 6


def test_job_aborts_when_every_row_fails(run_cli, questions_factory):
    questions_factory(500)
    with FakeServer(fails_on="item") as server:
        assert_cli_error(run_cli(build_command(server), "--batch-size 8"), "every row is failing")
    assert not any("item 40" in str(body) for body in server.bodies)


def test_job_resumes_after_server_crash(run_cli, questions_factory, monkeypatch):
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)
    questions_factory(40)
    with FakeServer(dies_after=45) as server:
        assert_cli_error(run_cli(build_command(server), "--batch-size 10"), "cannot reach the server")
    with FakeServer() as server:
        assert "20 from an earlier run" in run_cli(build_command(server)).err
    assert [row["id"] for row in read_jsonl("out.jsonl")] == [f"q{n}" for n in range(40)]


def test_echoed_credentials_are_redacted(run_cli, questions_factory):
    questions_factory(3)
    with FakeServer(echoes="item 1?") as server:
        server.url = server.quirks["url"] = server.url.replace("//", "//ada:open-sesame@")
        result = run_cli(build_command(server), "--engine api_key=sk-private --engine top_a=1")
        assert server.bodies[-1]["api_key"] == "sk-private"
        assert run_cli(build_command(server), "--engine api_key=sk-rotated --engine top_a=1").status == 1
    written = "".join(path.read_text("latin-1") for path in Path().rglob("*") if path.is_file())
    assert "the server returned 400" in result.err
    for secret in ("open-sesame", "sk-private", b64encode(b"ada:open-sesame").decode()):
        assert secret not in written + result.err + result.out
    assert '"top_a": 1' in written


def test_invalid_url_is_not_echoed(run_cli):
    result = run_cli("ask Where? --model m --cluster exact --base-url http://ada:open/sesame@127.0.0.1:1/v1")
    assert_cli_error(result, "--base-url")
    assert "open" not in result.err


def test_dropped_connection_fails_only_its_row(run_cli, questions_factory, monkeypatch):
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)
    questions_factory(12)
    with FakeServer(drops="item 7?") as server:
        assert "run again to retry 1" in run_cli(build_command(server)).err
    assert [row["error"] for row in read_jsonl("out.jsonl") if row["error"]] == [
        "line 8: the server dropped the connection"
    ]


def test_explicit_top_k_is_never_dropped():
    with FakeServer() as server, FakeServer(refuses=["top_k"]) as strict:
        score_rows(server, top_k=50, top_p=0.9)
        assert {"top_k": 50, "top_p": 0.9}.items() <= server.bodies[-1].items()
        with pytest.raises(ConsensusError, match="does not support top_k"):
            score_rows(strict, top_k=50)
