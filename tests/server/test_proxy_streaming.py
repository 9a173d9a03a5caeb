"""Tests of the proxy on a real socket, with an upstream server that sends exact bytes."""

import io
import json
import re
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import openai
import pytest
from fake_server import FakeServer
from helpers import read_jsonl

from consensus import Estimator
from consensus.core.redaction import redact_text

pytest.importorskip("fastapi")

import httpx2
import uvicorn

from consensus.server.app import bind_socket, create_app
from consensus.server.proxy import Proxy, ProxyConfig
from consensus.server.scoring_service import EstimatorScoringService, ServerLimits
from consensus.server.sse import EventParser

API_KEY = "sk-proj-Ab3dEf6hIj9kLm2nOp5qRs8tUv1wXy4z"
# `metadata` is not replayed, so it marks the caller's own request.
REQUEST = {"model": "m", "messages": [{"role": "user", "content": "Is it safe?"}], "metadata": {"caller": "1"}}
PAUSE = b"<pause>"
FINISH = b'data: {"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}\n\n'
END = FINISH + b"data: [DONE]\n\n"


def make_event(delta, **fields):
    return b"data: %s\n\n" % json.dumps({"choices": [{"index": 0, "delta": delta, **fields}]}).encode()


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def serve_proxy(log, config):
    with FakeServer() as upstream:
        reply = SimpleNamespace(content=b"", status=200, stalls=False)

        class RawHandler(upstream.RequestHandlerClass):
            def do_POST(self):
                content = self.rfile.read(int(self.headers["Content-Length"]))
                if "metadata" not in (body := json.loads(content)):
                    self.rfile = io.BytesIO(content)
                    return super().do_POST()
                self.send_response(reply.status)
                self.send_header("Content-Type", "text/event-stream" if body.get("stream") else "application/json")
                self.end_headers()
                for content in reply.content.split(PAUSE):
                    self.wfile.write(content)
                    time.sleep(0.1 * (PAUSE in reply.content))
                return reply.stalls and upstream.released.wait(20)

        upstream.RequestHandlerClass = RawHandler
        estimator = Estimator("m", base_url=upstream.url, cluster="exact", answer_is="model")
        service = EstimatorScoringService(estimator, ServerLimits(), log)
        app = create_app(service, None, Proxy(service, estimator.model_pool.backend, config))
        listener, _ = bind_socket("127.0.0.1", 0)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"

        def post_request(content, stream=True, status=200):
            reply.content, reply.status = content, status
            return httpx2.post(f"{url}/chat/completions", json=REQUEST | {"stream": stream})

        try:
            wait_until(lambda: server.started)
            client = openai.OpenAI(base_url=url, api_key="x", max_retries=0)
            yield SimpleNamespace(
                post=post_request, reply=reply, client=client, get_last_row=lambda: read_jsonl(log)[-1], log=log
            )
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
        with serve_proxy(tmp_path_factory.mktemp("relay") / "log.jsonl", ProxyConfig()) as served:
            yield served


def strip_verdict(content):
    """Return the bytes without the one `consensus` field, and its value."""
    before, after = content.split(b',"consensus":')
    verdict, length = json.JSONDecoder().raw_decode(after.decode("latin-1"))
    return before + after[length:], verdict


INFINITE_LOGPROBS = {"content": [{"token": "\ud83d", "logprob": float("-inf")}]}
STREAMS = {
    "infinite logprob": (
        make_event({"content": "It is"})
        + make_event({"content": " not"}, logprobs=INFINITE_LOGPROBS)
        + make_event({"content": " safe"})
        + END,
        "It is not safe",
    ),
    "split surrogate pair": (make_event({"content": "No \ud83d"}) + make_event({"content": "\ude00"}) + END, "No 😀"),
    "invalid UTF-8": (make_event({"content": "No ?"}).replace(b"?", b"\xf0\x9f") + END, "No \ufffd"),
    "list content": (
        make_event({"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}]})
        + make_event({"content": [{"type": "text", "text": "It is n"}, {"type": "text", "text": "ot"}]})
        + make_event({"content": " safe"})
        + END,
        "It is not safe",
    ),
    "function_call": (
        make_event({"function_call": {"name": "go", "arguments": '{"to"'}})
        + make_event({"function_call": {"arguments": ":1}"}})
        + END,
        '{"name":"go","arguments":{"to":1}}',
    ),
    "calls without index": (
        b"".join(
            make_event({"tool_calls": [{"id": name, "function": {"name": name, "arguments": "{}"}}]}) for name in "ab"
        )
        + END,
        '[{"name":"a","arguments":{}},{"name":"b","arguments":{}}]',
    ),
    "comments, fields and CRLF": (
        (b": ping\n\nevent: message\nid: 1\n" + make_event({"content": "No"}) + END).replace(b"\n", b"\r\n"),
        "No",
    ),
    "CR": ((make_event({"content": "No"}) + END).replace(b"\n", b"\r"), "No"),
    "multi-line data": (make_event({"content": "No"}).replace(b'"delta"', b'\ndata: "delta"') + END, "No"),
    "usage last": (
        make_event({"content": "No"}) + FINISH + b'data: {"choices":[],"usage":{}}\n\ndata: [DONE]\n\n',
        "No",
    ),
    "words of the key": (make_event({"content": "Keys start with sk-proj-"}) + END, "Keys start with sk-proj-"),
}


@pytest.mark.parametrize("name", STREAMS)
def test_stream_is_forwarded_unchanged_and_scored(served, name):
    content, answer = STREAMS[name]
    forwarded, verdict = strip_verdict(served.post(content).content)
    assert (forwarded, served.get_last_row()["answer"]) == (content, answer)
    assert verdict["confidence"] is not None


@pytest.mark.parametrize("name", STREAMS)
def test_parser_is_independent_of_read_boundaries(name):
    def parse_events(reads):
        parser = EventParser()
        return [event for content in reads for event in parser.feed_bytes(content)] + list(parser.flush_buffer())

    content, _ = STREAMS[name]
    assert parse_events([content[index : index + 1] for index in range(len(content))]) == parse_events([content])


@pytest.mark.parametrize("event", [b'data: {"choices": [{"delta": {"content": " not\n\n', make_event({"content": 7})])
def test_malformed_event_is_forwarded_unscored(served, event):
    content = make_event({"content": "It is"}) + event + make_event({"content": " safe"}) + END
    forwarded, verdict = strip_verdict(served.post(content).content)
    assert (forwarded, verdict["confidence"], "malformed event" in verdict["unscored"]) == (
        content,
        None,
        True,
    )


@pytest.mark.parametrize("pause", [b"", PAUSE])
def test_stream_without_finish_reason_is_complete(served, pause):
    served.reply.content, served.reply.status = make_event({"content": "Paris"}) + pause + b"data: [DONE]\n\n", 200
    chunks = list(served.client.chat.completions.create(**REQUEST, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Paris"
    assert chunks[-1].consensus["confidence"] is not None


@pytest.mark.parametrize("cut", [1, 9])
def test_truncated_event_raises_client_error(served, cut):
    served.reply.content, served.reply.status = (make_event({"content": "It is"}) * 2)[:-cut], 200
    with pytest.raises(openai.APIError, match="broke off"):
        list(served.client.chat.completions.create(**REQUEST, stream=True))


def test_completion_is_forwarded_unchanged(served):
    content = json.dumps(
        {"choices": [{"message": {"content": "Paris"}, "logprobs": INFINITE_LOGPROBS}]}, indent=2
    ).encode()
    forwarded, verdict = strip_verdict(served.post(content, stream=False).content)
    assert (forwarded, verdict["confidence"] > 0) == (content, True)


KEY_FRAGMENTS = [
    API_KEY,
    API_KEY[:16],
    f"{API_KEY[:11]}****{API_KEY[-4:]}",
    f"sk-…{API_KEY[-4:]}",
    f"{API_KEY[:10]}xxxxxx{API_KEY[-4:]}",
    f"ending in {API_KEY[-4:]}",
    f"x_{API_KEY[12:24]}",
]


@pytest.mark.parametrize("quote", KEY_FRAGMENTS)
@pytest.mark.parametrize(
    ("template", "stream", "status"),
    [
        ('{"error": {"message": %s}}', False, 403),
        ('{"error": {"message": %s}}', False, 200),
        ('{"object": "error", "message": %s}', False, 200),
        ('{"choices": [{"message": {"content": "A"}, "finish_reason": "error", "error": %s}]}', False, 200),
        ('data: {"error": {"message": %s}}\n\n', True, 200),
        ('error: {"message": %s}\n\n', True, 200),
        ("data: Error %s\n\n", True, 200),
    ],
)
def test_key_fragments_are_redacted(served, quote, template, stream, status):
    text = served.post((template % json.dumps(f"Quota exceeded for {quote}.")).encode(), stream, status).text
    assert "Quota exceeded for" in text
    assert not re.search("Ab3|Xy4z|Lm2n", text + served.log.read_text())


def test_full_key_is_redacted_from_content(served):
    text = served.post(make_event({"content": f"Error: bad key {API_KEY}"}) + END).text
    assert (API_KEY in text + served.log.read_text(), "bad key [hidden]" in text) == (False, True)


def test_placeholder_key_words_are_not_redacted():
    message = "messages is required for gpt-4o-2024-08-06"
    assert redact_text(message, ["sk-no-key-required", "2024-12-01-preview"]) == message


@pytest.mark.parametrize("content", [b"", make_event({"content": "It is"})])
def test_abandoned_stream_is_logged(tmp_path, content):
    with serve_proxy(tmp_path / "log.jsonl", ProxyConfig()) as served:
        served.reply.content, served.reply.stalls = content, True
        with served.client.chat.completions.create(**REQUEST, stream=True) as stream:
            if content:
                next(stream)
        wait_until(served.log.read_bytes)
    [row] = read_jsonl(served.log)
    assert (row["answer"], row["confidence"]) == ("It is" if content else None, None)
    assert ("client closed" in row["error"], "Is it safe?" in json.dumps(row)) == (True, True)


def test_malformed_stream_is_withheld(tmp_path):
    with serve_proxy(tmp_path / "log.jsonl", ProxyConfig(withhold=True)) as served:
        text = served.post(make_event({"content": "Paris"}) + b"data: {Paris\n\n" + END).text
    assert ("Paris" in text, '"withheld":true' in text) == (False, True)
