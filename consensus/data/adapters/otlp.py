"""Read OpenTelemetry's spans and log records: OTLP JSON, and the SDK's own JSON, which other tools also export."""

from collections.abc import Iterator, Mapping
from typing import Any

from consensus.data.adapters.chat import JsonObject, Payload
from consensus.data.adapters.spans import Span, normalize_id
from consensus.data.cells import index_cells, parse_structure

_CONVENTION_PREFIXES = (
    *("gen_ai.", "llm.", "input.", "output.", "retrieval.", "openinference.", "traceloop.", "mlflow."),
    "langfuse.observation.",
)
_ERROR_STATUSES = ("2", "ERROR", "STATUS_CODE_ERROR")


def read_export(cells: Payload) -> Iterator[Span]:
    """Read an export request, or one of its resources. `cells` is from `index_cells`."""
    for entry in map(index_cells, cells.get("resourcespans") or cells.get("resourcelogs") or [cells]):
        service_name = _decode_attributes((entry.get("resource") or {}).get("attributes")).get("service.name")
        for scope in map(index_cells, entry.get("scopespans") or entry.get("scopelogs") or ()):
            for span in scope.get("spans") or ():
                yield read_span(index_cells(span), service_name)
            yield from map(_read_log_record, map(index_cells, scope.get("logrecords") or ()))


def read_span(cells: Payload, service_name: str | None = None) -> Span:
    """Read one span of OTLP, of the SDK's `to_json`, of MLflow or of Phoenix's REST API."""
    ids = index_cells(parse_structure(cells.get("context")) or {}) | dict(cells)
    attributes = _decode_attributes(cells.get("attributes"))
    events = [
        (event.get("name"), _decode_attributes(event.get("attributes")))
        for event in parse_structure(cells.get("events")) or ()
    ]
    for _, event_attributes in events:
        attributes = event_attributes | attributes
    if cells.get("spankind"):
        attributes.setdefault("openinference.span.kind", cells["spankind"])
    trace_id = normalize_id(ids.get("traceid"))
    columns = {"trace_id": trace_id, "span_name": cells.get("name"), "service_name": service_name}
    columns |= {
        f"attributes.{name}": value for name, value in attributes.items() if not name.startswith(_CONVENTION_PREFIXES)
    }
    return Span(
        trace_id,
        normalize_id(ids.get("spanid")),
        normalize_id(cells.get("parentspanid") or cells.get("parentid")),
        cells.get("starttimeunixnano") or cells.get("starttime"),
        attributes,
        get_error(cells, attributes),
        {name: value for name, value in columns.items() if value is not None},
        events,
    )


def get_error(cells: Payload, attributes: Payload) -> str | None:
    status = parse_structure(cells.get("status"))
    status = index_cells(status) if isinstance(status, Mapping) else {}
    if str(status.get("code") or status.get("statuscode") or cells.get("statuscode")) not in _ERROR_STATUSES:
        return None
    message = status.get("message") or status.get("description") or cells.get("statusmessage")
    return str(message or attributes.get("exception.message") or attributes.get("error.type") or "the span failed")


def _read_log_record(cells: Payload) -> Span:
    attributes = _decode_attributes(cells.get("attributes"))
    event = str(cells.get("eventname") or attributes.get("event.name")), _decode_value(cells.get("body") or {})
    trace_id, span_id = normalize_id(cells.get("traceid")), normalize_id(cells.get("spanid"))
    return Span(trace_id, span_id, "", None, attributes, columns={"trace_id": trace_id}, events=[event])


def _decode_attributes(attributes: Any) -> JsonObject:
    if isinstance(attributes := parse_structure(attributes), Mapping):
        return dict(attributes)
    return {entry["key"]: _decode_value(entry.get("value") or {}) for entry in attributes or ()}


def _decode_value(any_value: Payload) -> Any:
    """Decode an `AnyValue`, whose only key names its type. A 64-bit integer is a string."""
    for type_name, value in any_value.items():
        if value is None:
            continue
        if type_name.startswith("array"):
            return list(map(_decode_value, value.get("values") or ()))
        if type_name.startswith("kvlist"):
            return _decode_attributes(value.get("values"))
        return int(value) if type_name.startswith("int") else value
    return None
