"""Read MLflow's traces, from `Trace.to_json` or the data frame of `search_traces`."""

from contextlib import suppress
from typing import Any

import jiter

from consensus.data.adapters import otlp
from consensus.data.adapters.chat import Payload
from consensus.data.adapters.spans import Operation, OperationKind, Span, get_object
from consensus.data.cells import index_cells, parse_structure

_KIND_BY_SPAN_TYPE: dict[str, OperationKind] = {
    **dict.fromkeys(("LLM", "CHAT_MODEL"), "model_call"),
    **dict.fromkeys(("CHAIN", "AGENT", "WORKFLOW", "TASK", "UNKNOWN"), "application"),
    "RETRIEVER": "retrieval",
}
_CONTENT_COLUMNS = frozenset({"trace", "data", "info", "spans", "request", "response"})


def read_trace(cells: Payload, row: Payload) -> list[Span]:
    trace = parse_structure(cells.get("trace"))
    data = parse_structure((trace if isinstance(trace, dict) else cells).get("data")) or cells
    columns = {header: value for header, value in row.items() if header not in _CONTENT_COLUMNS}
    spans = (otlp.read_span(index_cells(span)) for span in parse_structure(data["spans"]))
    return [span._replace(columns={"trace_id": f"tr-{span.trace_id}"} | columns) for span in spans]


def read_operation(attributes: Payload) -> Operation | None:
    fields = get_object(attributes, "mlflow")
    if not fields.keys() & {"spanType", "spanInputs"}:
        return None
    kind = _KIND_BY_SPAN_TYPE.get(_decode_attribute(fields.get("spanType")) or "UNKNOWN", "other")
    parameters = get_object(attributes, "invocation_params") | {
        "model": _decode_attribute(get_object(fields, "llm").get("model")),
        "tools": get_object(fields, "chat").get("tools"),
    }
    inputs, outputs = (_decode_attribute(fields.get(key)) for key in ("spanInputs", "spanOutputs"))
    return Operation(kind, inputs, outputs, parameters)


def _decode_attribute(value: Any) -> Any:
    """Every attribute is JSON, except in the `spans` column of some versions."""
    if isinstance(value, str):
        with suppress(ValueError):
            return jiter.from_json(value.encode())
    return value
