"""Spans reach an OTLP collector on loopback, as the standard variables configure it."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from proxy_helpers import TRACEPARENT, build_request, make_constant_script, start_proxy

from consensus import ConsensusError
from consensus.server.proxy import ProxyConfig
from consensus.server.tracing import VerdictTracer

PASSAGE, QUESTION, ANSWER = "The museum opens at nine.", "When is it?", "Zebras eat grass."


class CollectorHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.payloads.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def collector(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    with HTTPServer(("127.0.0.1", 0), CollectorHandler) as server:
        server.payloads = []
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def get_spans(collector):
    requests = map(ExportTraceServiceRequest.FromString, collector.payloads)
    return [span for request in requests for item in request.resource_spans for span in item.scope_spans[0].spans]


def get_attributes(span):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in span.attributes}


def send_requests(policy, config=None):
    """Send a chat request in a trace, a row, and a reply that cannot be parsed. Return the first one's verdict."""
    with start_proxy(config, policy=policy) as server:
        server.upstream.quirks["script"] = make_constant_script(ANSWER)
        options = {"extra_body": {"context": PASSAGE}, "extra_headers": {"traceparent": TRACEPARENT}}
        verdict = server.create(**build_request(QUESTION), **options).consensus
        server.http.post("/score", json={"question": QUESTION, "context": PASSAGE, "answer": ANSWER})
        server.upstream.quirks["script"] = make_constant_script({"text": ANSWER})
        server.create(**build_request(QUESTION))
    return verdict


def test_each_verdict_is_a_span_without_text(collector, rag_policy):
    verdict = send_requests(rag_policy, ProxyConfig(withhold=True))
    proxied, scored, failed = get_spans(collector)
    assert (proxied.trace_id.hex(), proxied.parent_span_id.hex()) == ("a" * 32, "b" * 16)
    attributes = get_attributes(proxied)
    assert [value.string_value for value in attributes.pop("consensus.checked_against").values] == ["context"]
    assert attributes.items() >= {
        ("consensus.id", verdict["id"]),
        ("gen_ai.evaluation.score.value", verdict["confidence"]),
        ("gen_ai.evaluation.score.label", "abstain"),
        ("gen_ai.request.model", "m"),
        ("gen_ai.response.id", "chatcmpl-1"),
        ("consensus.withheld", True),
        ("consensus.policy", rag_policy.fingerprint),
    }
    assert (get_attributes(scored)["http.route"], scored.parent_span_id) == ("/score", b"")
    assert [span.status.code for span in (proxied, failed)] == [0, failed.status.STATUS_CODE_ERROR]
    assert not any(word in b"".join(collector.payloads) for word in (b"museum", b"When", b"Zebras"))


def test_text_is_exported_on_request(collector, rag_policy, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    send_requests(rag_policy)
    attributes = get_attributes(get_spans(collector)[0])
    texts = [json.loads(attributes[f"gen_ai.{key}.messages"])[0]["parts"][0]["content"] for key in ("input", "output")]
    assert (texts, attributes["consensus.passages"].values[0].string_value) == ([QUESTION, ANSWER], PASSAGE)


def test_shadow_verdict_is_exported(collector, rag_policy):
    verdict = send_requests(rag_policy, ProxyConfig(shadow_fraction=1))
    spans = {attributes["consensus.id"]: attributes for attributes in map(get_attributes, get_spans(collector))}
    assert spans[verdict["id"]]["gen_ai.evaluation.score.label"] == "abstain"


@pytest.mark.parametrize(("name", "value"), [("OTEL_TRACES_EXPORTER", "none"), ("OTEL_SDK_DISABLED", "true")])
def test_export_can_be_disabled(collector, rag_policy, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    send_requests(rag_policy)
    assert collector.payloads == []


@pytest.mark.parametrize("name", ["OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_PROTOCOL"])
def test_invalid_variable_is_named(collector, monkeypatch, name):
    monkeypatch.setenv(name, "unknown")
    with pytest.raises(ConsensusError, match=f"{name} must be .*'unknown'"):
        VerdictTracer()
