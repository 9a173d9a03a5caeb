"""Exports an OpenTelemetry span for each verdict, as the standard `OTEL_*` variables configure it."""

import json
import os
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from consensus.core.errors import ConsensusError
from consensus.core.records import Record
from consensus.semantics.claims.conversation import get_passages, list_evidence_sources

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

_SPAN_NAME = "consensus.verdict"
_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


class VerdictTracer:
    """Does nothing, and imports no SDK, unless the environment names an exporter or an OTLP endpoint."""

    def __init__(self) -> None:
        exporter_names = _get_exporter_names()
        self._provider = _create_provider(exporter_names) if exporter_names else None
        self._tracer = self._provider and self._provider.get_tracer("consensus")
        self._captures_content = os.getenv(_CONTENT_VARIABLE, "").lower() in ("true", "span_only", "span_and_event")

    def export_verdict(
        self, record: Record, trace: Mapping[str, str], start_time_ns: int, attributes: Mapping[str, Any] = {}
    ) -> None:
        """Queue a span from `start_time_ns` until now, as a child of the span in the W3C headers `trace`."""
        if not self._tracer:
            return
        from opentelemetry.trace import StatusCode
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        content = _build_content(record) if self._captures_content else {}
        attributes = {**_build_attributes(record), **attributes, **content}
        span = self._tracer.start_span(
            _SPAN_NAME,
            TraceContextTextMapPropagator().extract(trace),
            attributes={name: value for name, value in attributes.items() if value is not None},
            start_time=start_time_ns,
        )
        if record.error:  # The message may quote the request or the reply.
            span.set_status(StatusCode.ERROR, record.error if self._captures_content else None)
        span.end()

    def flush_and_close(self) -> None:
        if self._provider:
            self._provider.shutdown()


def _get_exporter_names() -> list[str]:
    """Return the entry point names of the configured exporters."""
    has_endpoint = bool(_get_otlp_setting("ENDPOINT"))
    setting = os.getenv("OTEL_TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    names = [name for part in setting.lower().split(",") if (name := part.strip()) not in ("", "none")]
    if "otlp" not in names:
        return names
    protocol = _get_otlp_setting("PROTOCOL") or "http/protobuf"
    if protocol not in _OTLP_EXPORTERS:
        raise ConsensusError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc, got {protocol!r}")
    return [_OTLP_EXPORTERS[protocol] if name == "otlp" else name for name in names]


def _get_otlp_setting(name: str) -> str:
    return (os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}") or "").strip()


def _create_provider(exporter_names: list[str]) -> TracerProvider:
    """The provider is not made global, so that other libraries in the process export nothing through it."""
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "consensus"}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    exporters = entry_points(group="opentelemetry_traces_exporter")
    for name in exporter_names:
        if name not in exporters.names:
            raise ConsensusError(f"OTEL_TRACES_EXPORTER must be otlp, console or an installed exporter, got {name!r}")
        provider.add_span_processor(BatchSpanProcessor(exporters[name].load()()))
    return provider


def _build_attributes(record: Record) -> dict[str, Any]:
    """Return the attributes that contain no text of the request or the reply."""
    model = record.extra.get("model")
    return {
        "gen_ai.evaluation.name": "confidence",
        "gen_ai.evaluation.score.value": record.confidence,
        "gen_ai.evaluation.score.label": record.decision,
        "gen_ai.request.model": model if isinstance(model, str) else record.sampled_by,
        "error.type": "unscored" if record.error else None,
        "consensus.id": record.id,
        "consensus.policy": record.meta.get("policy"),
        "consensus.checked_against": list_evidence_sources(record),
        "consensus.claim_count": len(record.sentences or ()),
        "consensus.sample_count": len(record.samples or ()),
        **{f"consensus.score.{name}": score for name, score in record.confidence_by.items()},
    }


def _build_content(record: Record) -> dict[str, Any]:
    """Return the conversation in the form of the GenAI semantic conventions, and the least supported claim."""

    def build_message(role: str, text: str) -> dict[str, Any]:
        return {"role": role, "parts": [{"type": "text", "content": text}]}

    inputs = [build_message(message["role"], message["content"]) for message in record.messages or ()]
    outputs = [build_message("assistant", record.answer or "") | {"finish_reason": "error" if record.error else "stop"}]
    weakest_claim = min(record.sentences or (), key=lambda sentence: sentence["confidence"], default=None)
    return {
        "gen_ai.input.messages": json.dumps(inputs or [build_message("user", record.question)], ensure_ascii=False),
        "gen_ai.output.messages": json.dumps(outputs, ensure_ascii=False),
        "consensus.passages": get_passages(record),
        "consensus.weakest_claim": weakest_claim and weakest_claim["text"],
    }
