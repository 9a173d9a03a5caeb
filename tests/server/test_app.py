import resource
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fake_server import FakeServer
from helpers import assert_cli_error, make_mock_estimator, read_jsonl

from consensus import MockBackend, calibrate, monitor

pytest.importorskip("fastapi")

from fastapi.testclient import TestClient

from consensus.pipeline.tasks import create_scoring_task
from consensus.server.app import create_app
from consensus.server.scoring_service import EstimatorScoringService, ServerLimits, TableScoringService


def create_client(key=None, limits=None, log=None, **options):
    service = EstimatorScoringService(make_mock_estimator(answer_is="model", **options), limits or ServerLimits(), log)
    return TestClient(create_app(service, key), base_url="http://127.0.0.1")


class BlockingBackend(MockBackend):
    """Blocks until its event is set, and raises on the question "fail"."""

    def __init__(self):
        super().__init__()
        self.entered, self.released, self.batch_sizes = threading.Event(), threading.Event(), []

    def generate(self, requests, temperature):
        self.entered.set()
        assert self.released.wait(10)
        self.batch_sizes.append(len(requests))
        if any(request.prompt.question.question == "fail" for request in requests):
            raise RuntimeError("injected failure")
        return super().generate(requests, temperature)


def test_serves_custom_score_with_policy():
    def repeats(evidence):
        return evidence.samples.count(evidence.answer)

    rows = [{"question": f"Q{n}?", "answers": ["Oslo"]} for n in range(40)]
    policy = calibrate(make_mock_estimator(methods=repeats).score(rows), method="repeats", threshold=7)
    with create_client(methods=repeats, policy=policy) as http:
        served = http.post("/score", json=rows).json()
    assert [row["decision"] == "answer" for row in served] == [row["confidence_by"]["repeats"] >= 7 for row in served]


def test_serves_table_policy(tmp_path):
    table = [{"perplexity": 1 + n / 4, "correct": n < 12} for n in range(30)]
    policy = calibrate(table, scores="perplexity", lower_is_surer="perplexity", threshold=3)
    log = tmp_path / "log.jsonl"
    app = create_app(TableScoringService(create_scoring_task({"policy": policy}), ServerLimits(), log))
    with TestClient(app, base_url="http://127.0.0.1") as http:
        assert http.post("/score", json={"perplexity": 2.5}).json()["decision"] == "answer"
        served = http.post("/score", json=[{"perplexity": value} for value in (1, 3.5, None, "low")]).json()
        lacking = http.post("/score", json={"question": "Who?"})
        assert http.post("/score", json=[]).json() == []
    assert [row["decision"] for row in served] == ["answer", "abstain", "abstain", "abstain"]
    assert ("low" in served[3]["error"], lacking.status_code, "perplexity" in lacking.text) == (True, 422, True)
    assert len({row["id"] for row in read_jsonl(log)}) == 5


def test_accepts_single_row_or_list():
    with create_client() as http:
        assert http.post("/score", json={"question": "Who?"}).json() == make_mock_estimator().score("Who?")[0].to_dict()
        served = {"messages": [{"role": "user", "content": "Who?"}], "answer": "Oslo"}
        valid, invalid = http.post("/score", json=[served, {"note": 1}]).json()
        assert (valid["answer"], valid["error"], invalid["error"]) == ("Oslo", None, "the row has no question")
        assert http.get("/health").json() == {"status": "ok"}
        assert "question" in str(http.get("/openapi.json").json()["paths"]["/score"]["post"]["requestBody"])


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b'{"question": "' + b"x" * 500 + b'"}', 413),
        (b'["a", "b", "c", "d", "e"]', 413),
        (b'{"question": "Who?", "k": 13}', 422),
        (b'{"question": "Who?", "k": "4"}', 422),
        (b'{"question": "Who?", "samples": ' + b"[" + b'"a",' * 12 + b'"a"]}', 422),
        (b'{"question": ""}', 422),
        (b'{"question": "\\ud83d"}', 422),
        (b"{broken", 422),
        (b"7", 422),
    ],
)
def test_rejects_invalid_and_oversized_requests(body, status):
    with create_client(limits=ServerLimits(max_body_bytes=400, max_k=12, max_queue_rows=4)) as http:
        assert http.post("/score", content=body).status_code == status
        assert http.post("/score", content=iter([body])).status_code == status
        assert len(http.post("/score", json={"question": "Who?", "k": 12}).json()["samples"]) == 12


def test_request_cannot_override_settings():
    injected_fields = {"model": "/models/other", "prompt": "other.toml", "base_url": "http://127.0.0.1:9/v1"}
    with create_client() as http:
        plain, record = (
            http.post("/score", json={"question": "Who?"} | overrides).json() for overrides in ({}, injected_fields)
        )
    assert record == plain | injected_fields


def test_batching_queue_limit_and_failure_isolation():
    backend = BlockingBackend()
    service = EstimatorScoringService(make_mock_estimator(backend=backend), ServerLimits(max_queue_rows=6))
    with (
        TestClient(create_app(service), "http://127.0.0.1", raise_server_exceptions=False) as http,
        ThreadPoolExecutor(6) as pool,
    ):
        first = pool.submit(http.post, "/score", json="First?")
        assert backend.entered.wait(10)
        others = [pool.submit(http.post, "/score", json=text) for text in ("A?", "B?", "fail", "C?", "D?")]
        while service.estimator.model_pool.batcher.pending_row_count < 6:
            time.sleep(0.005)
        assert http.post("/score", json="One more?").status_code == 429
        backend.released.set()
        assert [reply.result().status_code for reply in (first, *others)] == [200, 200, 200, 500, 200, 200]
    assert backend.batch_sizes[:2] == [1, 5]


def test_score_and_metrics_require_api_key():
    with create_client(key="secret") as http:
        assert [http.post("/score", json="Who?").status_code, http.get("/metrics").status_code] == [401, 401]
        assert http.post("/score", json="Who?", headers={"Authorization": "Bearer secret"}).status_code == 200
        assert http.get("/health").status_code == 200


def test_rejects_cross_origin_without_api_key():
    with create_client() as http:
        for headers in ({"Origin": "https://example.com"}, {"Host": "example.com"}, {"Origin": "null"}):
            assert http.post("/score", json="Who?", headers=headers).status_code == 403


def test_non_loopback_host_requires_api_key(run_cli, monkeypatch):
    monkeypatch.delenv("CONSENSUS_API_KEY", raising=False)
    assert_cli_error(run_cli("serve --host 0.0.0.0 --backend mock"), "CONSENSUS_API_KEY")


def test_decisions_appear_in_metrics_and_log(tmp_path):
    policy = calibrate(
        make_mock_estimator().score([{"question": f"Q{n}?", "answers": ["Oslo"]} for n in range(300)]), coverage=0.5
    )
    with create_client(policy=policy, log=tmp_path / "log.jsonl") as http:
        records = http.post("/score", json=[f"New {n}?" for n in range(40)]).json()
        metrics = http.get("/metrics").text
    coverage = sum(record["decision"] == "answer" for record in records) / 40
    assert f"consensus_coverage {coverage}" in metrics
    assert "consensus_confidence_count 40.0" in metrics
    assert "consensus_latency_seconds_count 1.0" in metrics
    assert len(read_jsonl(tmp_path / "log.jsonl")) == 40
    assert monitor(tmp_path / "log.jsonl", policy, by="time").slices[1].coverage == coverage


def test_shutdown_drains_in_flight_requests():
    with FakeServer() as model, ThreadPoolExecutor(1) as pool:
        command = [
            sys.executable,
            "-m",
            "consensus",
            *f"serve --port 0 --cluster exact --model m --base-url {model.url}".split(),
        ]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as service:
            try:
                url = next(line for line in service.stderr if line.startswith("serving on")).split()[-1]
                model.quirks["delay"] = 1
                reply = pool.submit(urllib.request.urlopen, f"{url}/score", b'{"question": "Where?"}')
                while len(model.bodies) < 2 and not reply.done():
                    time.sleep(0.01)
            finally:
                service.send_signal(signal.SIGTERM)
            assert b'"answer":"Paris"' in reply.result().read()


@pytest.mark.parametrize("kept_bytes", [3, 40, 41, 42, 200])
def test_appends_to_truncated_log(run_cli, tmp_path, kept_bytes):
    log = tmp_path / "log.jsonl"

    def post_rows(*names):
        with create_client(log=log) as http:
            for name in names:
                http.post("/score", json={"id": name, "question": "谁写了红楼梦" * 9, "answers": ["曹雪芹"]})

    post_rows("a", "b", "c")
    *complete_lines, last = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(b"".join(complete_lines) + last[:kept_bytes])
    assert run_cli("evaluate log.jsonl --json").json()["n"] == 2
    post_rows("d")
    result = run_cli("evaluate log.jsonl --json")
    assert (result.json()["n"], "line 3" in result.err) == (3, True)


def test_record_after_truncated_record_is_read(run_cli, questions_factory):
    run_cli("score", questions_factory(3), "-o log.jsonl --backend mock --cluster exact")
    first, second, third = Path("log.jsonl").read_text().splitlines(keepends=True)
    Path("log.jsonl").write_text(first + second[:50] + third)
    assert run_cli("evaluate log.jsonl --json").json()["n"] == 2


def test_log_ids_are_unique_across_restarts(run_cli):
    served = []
    for _ in range(2):
        with create_client(log=Path("log.jsonl")) as http:
            served += [
                http.post("/score", json=row).json()["id"] for row in ["Who?", {"id": "a", "question": "Why?"}] * 2
            ]
    assert ([row["id"] for row in read_jsonl("log.jsonl")], len(set(served)), served[1]) == (served, 8, "a")
    assert "Queued 8 audit rows" in run_cli("score log.jsonl -o out.jsonl --cluster exact --review queue.csv").err


def test_full_disk_fails_no_request_and_keeps_log_valid(tmp_path):
    log, limits = tmp_path / "log.jsonl", resource.getrlimit(resource.RLIMIT_FSIZE)
    with create_client(log=log) as http:
        http.post("/score", json={"id": "before", "question": "Who?"})
        # Like a full disk, the limit gives a short write and then an OSError.
        resource.setrlimit(resource.RLIMIT_FSIZE, (log.stat().st_size + 100, limits[1]))
        try:
            replies = [http.post("/score", json="Why?") for _ in range(2)]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        http.post("/score", json={"id": "after", "question": "Who?"})
        assert "consensus_unlogged_rows_total 2.0" in http.get("/metrics").text
    assert all(reply.json()["confidence"] is not None for reply in replies)
    assert [row["id"] for row in read_jsonl(log)] == ["before", "after"]


@pytest.mark.filterwarnings("error")
def test_app_starts_without_warnings():
    with create_client() as http:
        assert http.get("/docs").status_code == 200
