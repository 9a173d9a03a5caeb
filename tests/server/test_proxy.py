import json
import signal
import socket
import stat
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from fake_server import FakeServer
from helpers import assert_cli_error, read_jsonl

from consensus import calibrate

pytest.importorskip("fastapi")

from proxy_helpers import (
    TRACEPARENT,
    build_request,
    make_choice,
    make_constant_script,
    make_outlier_script,
    start_proxy,
)

from consensus.server.proxy import ProxyConfig
from consensus.server.scoring_service import ServerLimits

PATH = "/v1/chat/completions"


def test_response_adds_only_consensus_field():
    with start_proxy() as server:
        reply = server.http.post(PATH, json=build_request(temperature=0)).json()
        direct = json.load(
            urllib.request.urlopen(
                f"{server.upstream.url}/chat/completions", json.dumps(build_request(temperature=0)).encode()
            )
        )
        typed = server.create(**build_request("Odd?"))
    verdict = reply.pop("consensus")
    assert (reply, set(verdict)) == (direct, {"id", "confidence", "decision", "sentences", "checked_against"})
    assert (verdict["confidence"] > 0, verdict["decision"], verdict["sentences"][0]["text"]) == (True, None, "Paris")
    assert (typed.choices[0].message.content, typed.consensus["confidence"]) == ("Quimper", 0)


def test_forwards_parameters_except_routing_fields(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-services")
    request_body = build_request(temperature=0, seed=5, n=2, top_p=0.1, stop=["!"], user="u1")
    with start_proxy(key="the-callers") as server:
        server.create(
            **request_body, extra_body={"api_base": "http://127.0.0.1:9"}, extra_headers={"traceparent": TRACEPARENT}
        )
        assert server.http.post(PATH, json=request_body).json()["error"]["message"].startswith("send the API key")
    first, second = server.upstream.bodies
    assert first == request_body
    assert {"temperature": 1, "n": 10, "top_p": 1, "stop": ["!"]}.items() <= second.items()
    assert second["seed"] != 5
    sent = {(headers["Authorization"], headers["traceparent"]) for _, headers in server.upstream.requests}
    assert sent == {("Bearer the-services", TRACEPARENT)}


def test_stream_verdict_is_in_last_chunk():
    with start_proxy(quirks={"script": make_outlier_script("Quim\u2028per")}) as server:
        *earlier, last = server.create(**build_request("Odd?"), stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in earlier) == "Quim\u2028per"
    assert not any(hasattr(chunk, "consensus") for chunk in earlier)
    assert (last.choices[0].finish_reason, last.consensus["confidence"]) == ("stop", 0)


def test_streamed_tool_call_is_logged_as_answer(tmp_path):
    call = {"content": None, "tool_calls": [{"function": {"name": "go", "arguments": '{"to": 1}'}}]}
    with start_proxy(quirks={"script": make_outlier_script(call)}, log=tmp_path / "log.jsonl") as server:
        list(server.create(**build_request("Odd?"), stream=True))
    assert read_jsonl(tmp_path / "log.jsonl")[0]["answer"] == '{"name":"go","arguments":{"to":1}}'


def test_truncated_stream_raises_client_error():
    with start_proxy(quirks={"breaks_off": True}) as server, pytest.raises(openai.APIError, match="broke off"):
        list(server.create(**build_request(), stream=True))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("config", [ProxyConfig(withhold=True), ProxyConfig(replacement="Ask a person.")])
def test_abstained_answer_is_withheld(policy, config, stream):
    def fetch_response(body):
        text = server.http.post(PATH, json=body | {"stream": stream}).text
        parts = [json.loads(line.removeprefix("data: ")) for line in text.split("\n") if "{" in line]
        texts = [part["choices"][0].get("delta" if stream else "message").get("content") or "" for part in parts]
        return "".join(texts), parts[-1]["consensus"], text

    with start_proxy(config, policy=policy, quirks={"script": make_outlier_script("QZX")}) as server:
        confident, uncertain, other = map(
            fetch_response,
            (build_request(temperature=0), build_request("Odd?"), build_request(temperature=0, model="big")),
        )
    assert (confident[0], confident[1]["decision"]) == ("Paris", "answer")
    assert (uncertain[0], uncertain[1]["decision"], uncertain[1]["withheld"]) == (
        config.replacement or "",
        "abstain",
        True,
    )
    assert not {"Q", "Z", "X"} & set(uncertain[2])
    assert (other[1]["decision"], "Paris" in other[2]) == (None, False)


def test_policy_mismatch_scores_without_decision(policy):
    changed = [{"role": "system", "content": "Be bold."}, *build_request()["messages"]]
    with start_proxy(policy=policy) as server:
        verdicts = [
            server.create(**build_request(temperature=0, **overrides)).consensus
            for overrides in ({"messages": changed}, {"model": "big"})
        ]
    assert [(verdict["confidence"] > 0, verdict["decision"]) for verdict in verdicts] == [(True, None)] * 2
    assert ("system prompt" in verdicts[0]["undecided"], server.upstream.bodies[-1]["model"]) == (True, "big")


def test_scoring_failure_marks_or_withholds_response(policy):
    quirks = {"script": lambda body: "n" in body and (500, "Down")}
    with (
        start_proxy(quirks=quirks) as fail_open,
        start_proxy(ProxyConfig(withhold=True), policy=policy, quirks=quirks) as fail_closed,
    ):
        marked, withheld = (server.create(**build_request(temperature=0)) for server in (fail_open, fail_closed))
    assert (marked.choices[0].message.content, "500" in marked.consensus["unscored"]) == ("Paris", True)
    assert (withheld.choices[0].message.content, withheld.choices[0].finish_reason) == (None, "content_filter")


def test_upstream_errors_omit_api_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-services")
    with start_proxy() as server:
        with pytest.raises(openai.NotFoundError, match="does not exist"):
            server.create(**build_request(model="unknown"))
        server.upstream.quirks["key"] = "rotated"
        reply = server.http.post(PATH, json=build_request())
    assert (reply.status_code, "the-services" in reply.text) == (502, False)


def test_shadow_mode_scores_fraction_asynchronously(tmp_path):
    with start_proxy(ProxyConfig(shadow_fraction=0.5), log=tmp_path / "log.jsonl") as server:
        server.upstream.quirks["stalls"] = lambda body: "n" in body
        verdicts = [server.create(**build_request()).consensus for _ in range(40)]
        assert not (tmp_path / "log.jsonl").read_text()
        server.upstream.released.set()
    later = {verdict["id"] for verdict in verdicts if "later" in verdict["unscored"]}
    assert 0 < len(later) < 40
    assert {row["id"] for row in read_jsonl(tmp_path / "log.jsonl") if row["confidence"] is not None} == later


@pytest.mark.parametrize("path", [PATH, "/score"])
def test_stalled_requests_do_not_block_others(path):
    quirks = {"stalls": lambda body: "n" in body and "Slow" in body["messages"][-1]["content"]}
    with start_proxy(quirks=quirks, concurrency=2) as server, ThreadPoolExecutor(8) as pool:
        slow = [pool.submit(server.http.post, path, json=build_request(f"Slow {n}?")) for n in range(8)]
        while server.upstream.active_count < 8:
            time.sleep(0.005)
        assert server.http.post(path, json=build_request()).status_code == 200
        assert not any(reply.done() for reply in slow)
        server.upstream.released.set()


def test_requests_time_out():
    with start_proxy(limits=ServerLimits(timeout_seconds=0.3)) as server:
        server.upstream.quirks["stalls"] = lambda body: "n" in body
        assert server.create(**build_request()).consensus["unscored"]
        assert server.http.post("/score", json="Where?").status_code in (503, 504)
        server.upstream.quirks["stalls"] = lambda _: True
        assert server.http.post(PATH, json=build_request()).status_code == 504


def test_cache_hits_do_not_count_tokens(tmp_path):
    log = tmp_path / "log.jsonl"
    with start_proxy(limits=ServerLimits(cache_capacity=1), log=log, prompt_price=1e6) as server:
        for text in ("A?", "A?", "B?", "A?"):
            server.create(**build_request(text, temperature=0))
        metrics = server.http.get("/metrics").text
    rows = read_jsonl(log)
    assert ([row["meta"].get("cached") for row in rows], len({row["id"] for row in rows})) == (
        [None, True, None, None],
        4,
    )
    assert 'consensus_tokens_total{kind="prompt"} 60.0' in metrics
    assert "consensus_cost_total 60.0" in metrics


def test_config_precedence_and_shutdown_with_stalled_client(tmp_path, monkeypatch):
    with FakeServer() as upstream:
        (tmp_path / "serve.toml").write_text(
            'port = 0\nmodel = "m"\ncluster = "exact"\nk = 3\ntimeout = 1\n[engine]\na = "1"'
        )
        monkeypatch.setenv("CONSENSUS_BASE_URL", upstream.url)
        monkeypatch.setenv("CONSENSUS_K", "4")
        command = [sys.executable, "-m", "consensus", "serve", "--config", tmp_path / "serve.toml"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as service:
            try:
                assert "up to 4 more completions" in next(line for line in service.stderr if "as a proxy" in line)
                url = next(service.stderr).split()[-1]
                assert (
                    openai.OpenAI(base_url=f"{url}/v1", api_key="x")
                    .chat.completions.create(**build_request())
                    .consensus
                )
                stalled = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
                stalled.sendall(b"POST /score HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 99\r\n\r\n{")
                urllib.request.urlopen(f"{url}/health")
            finally:
                service.send_signal(signal.SIGTERM)
            service.wait(8)
            stalled.close()
    assert upstream.bodies[-1]["a"] == "1"


@pytest.mark.parametrize(
    ("options", "word"), [("--withhold", "--policy"), ("--shadow 0.5", "--base-url"), ("--config bad.toml", "'prot'")]
)
def test_rejects_invalid_serve_options(run_cli, options, word):
    Path("bad.toml").write_text("prot = 1")
    assert_cli_error(run_cli("serve --backend mock --cluster exact", options), word)


@pytest.mark.parametrize(("part_type", "size"), [("image_url", 2_000_000), ("text", 33_000_000)])
def test_large_request_is_scored_and_logged(run_cli, size, part_type):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * size}}
    content = [image, {"type": "text", "text": "Where?"}] if part_type == "image_url" else "word " * (size // 5)
    with start_proxy(log=Path("log.jsonl")) as server:
        server.upstream.quirks["script"] = make_constant_script("Paris")
        verdict = server.create(**build_request(content)).consensus
    assert (verdict["confidence"], server.upstream.bodies[-1]["messages"][0]["content"] == content) == (1, True)
    assert run_cli("score log.jsonl -o out.jsonl --cluster exact").status == 0


def test_withhold_rejects_multiple_choices(policy):
    with (
        start_proxy(ProxyConfig(withhold=True), policy=policy) as server,
        pytest.raises(openai.BadRequestError, match="n must"),
    ):
        server.create(**build_request(n=2))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("dose", "decision"), [("900 mg", "abstain"), ("5 mg", "answer")])
def test_text_with_tool_call_is_scored(policy, stream, dose, decision):
    def build_response(body):
        call = {"function": {"name": "log_dose", "arguments": "{}"}}
        message = {"content": "5 mg" if "seed" in body else dose, "tool_calls": [call]}
        return 200, [make_choice(message)] * body.get("n", 1)

    with start_proxy(ProxyConfig(withhold=True), policy=policy) as server:
        server.upstream.quirks["script"] = build_response
        reply = server.create(**build_request("What dose?"), stream=stream)
        verdict = list(reply)[-1].consensus if stream else reply.consensus
    assert verdict["decision"] == decision


@pytest.mark.parametrize("wrap", [str, lambda text: ["Trains leave hourly.", text], lambda text: [{"text": text}]])
def test_context_is_scored_but_not_forwarded(tmp_path, wrap):
    with start_proxy(log=tmp_path / "log.jsonl") as server:
        server.upstream.quirks["script"] = make_constant_script("The museum opens at nine.")
        supported, unsupported = (
            server.create(**build_request("When?"), extra_body={"context": wrap(text)}).consensus
            for text in ("The museum opens at nine.", "Zebras eat grass.")
        )
    assert supported["confidence"] > 0.8 > 0.5 > unsupported["confidence"]
    assert supported["sentences"][0]["evidence"]["text"] == "The museum opens at nine."
    assert len(server.upstream.bodies) == 4
    assert not any(word in json.dumps(server.upstream.bodies) for word in ("context", "museum", "Zebras"))
    assert "Zebras eat grass." in read_jsonl(tmp_path / "log.jsonl")[1]["context"]


def test_passages_in_system_prompt_outweigh_unanimous_samples():
    def request_verdict(passage):
        system = {"role": "system", "content": f"Be brief.\n\n<context>The museum opens at nine. {passage}</context>"}
        return server.create(model="m", messages=[system, *build_request("How much?")["messages"]]).consensus

    with start_proxy() as server:
        server.upstream.quirks["script"] = make_constant_script("Tickets cost 40 euros.")
        supported, contradicted = map(request_verdict, ("Tickets cost 40 euros.", "Entry is free."))
    assert supported["confidence"] > 0.5 > contradicted["confidence"]
    assert contradicted["checked_against"] == ["prompt", "samples"]


@pytest.mark.parametrize("context", [7, {"a": "b"}, [["a"]], [None]])
def test_invalid_context_is_rejected_before_forwarding(context):
    with start_proxy() as server, pytest.raises(openai.BadRequestError, match="context must be"):
        server.create(**build_request(), extra_body={"context": context})
    assert not server.upstream.bodies


def test_json_answer_with_error_field_is_scored():
    with start_proxy() as server:
        server.upstream.quirks["script"] = make_constant_script('{"error": 7}')
        assert server.create(**build_request()).consensus["confidence"] == 1


@pytest.mark.parametrize(
    ("roles", "choice"),
    [
        (["user", "assistant"], make_choice({"content": "REPLY"})),
        (["user"], {"message": {"content": "REPLY"}, "finish_reason": "content_filter"}),
        (["user"], make_choice({"content": {"text": "REPLY"}})),
        (["system"], make_choice({"content": "REPLY"})),
    ],
)
def test_log_is_private_and_keeps_unparsed_text(tmp_path, roles, choice):
    log = tmp_path / "log.jsonl"
    body = {"messages": [{"role": role, "content": "QUESTION"} for role in roles], "user_secret": "CREDENTIAL"}
    with start_proxy(log=log) as server:
        server.upstream.quirks["script"] = lambda _: (200, [choice])
        assert server.http.post(PATH, json=body).json()["consensus"]["unscored"]
    assert [word in log.read_text() for word in ("QUESTION", "REPLY", "CREDENTIAL")] == [True, True, False]
    assert stat.S_IMODE(log.stat().st_mode) == 0o600


def test_withhold_uses_per_model_threshold(tmp_path, run_cli):
    with start_proxy(log=tmp_path / "log.jsonl") as server:
        for model in ("m", "good"):
            for number in range(40):
                server.create(**build_request(f"Where is {number}?", model=model, temperature=0))
    rows = [
        row | {"correct": row["model"] == "good" or n % 2} for n, row in enumerate(read_jsonl(tmp_path / "log.jsonl"))
    ]
    calibrate(rows, max_risk=0.2).save("policy.json")
    with start_proxy(ProxyConfig(withhold=True), policy="policy.json", log=tmp_path / "screened.jsonl") as server:
        verdicts = [
            server.create(**build_request(model=model, temperature=0)).consensus for model in ("good", "m", "new")
        ]
    assert [(verdict["decision"], "withheld" in verdict) for verdict in verdicts] == [
        ("answer", False),
        ("abstain", True),
        (None, True),
    ]
    health = run_cli("monitor", tmp_path / "screened.jsonl", "--policy policy.json --json").json()
    assert (health["n"], health["undecided"]) == (2, 1)
