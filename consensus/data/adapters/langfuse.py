"""Read Langfuse's observations and traces, from its exports, its API or its OpenTelemetry spans."""

from typing import Any

from consensus.data.adapters.chat import Payload
from consensus.data.adapters.documents import extract_passages
from consensus.data.adapters.spans import Operation, Span, get_attribute, get_object, normalize_id
from consensus.data.cells import index_cells, normalize_keyword, parse_structure

_AUXILIARY_TYPES = ("event", "tool", "embedding", "evaluator", "guardrail")


def read_observation(cells: Payload, row: Payload) -> list[Span]:
    model = {"name": cells.get("providedmodelname") or cells.get("model"), "parameters": cells.get("modelparameters")}
    observation = {key: cells.get(key) for key in ("type", "name", "input", "output")} | {"model": model}
    trace_id, span_id = normalize_id(cells.get("traceid")), normalize_id(cells.get("id"))
    parent_id = normalize_id(cells.get("parentobservationid")) or trace_id
    error = str(cells.get("statusmessage") or "the observation failed") if cells.get("level") == "ERROR" else None
    attributes = {"langfuse.observation": observation}
    return [Span(trace_id, span_id, parent_id, cells.get("starttime"), attributes, error, row)]


def read_trace(cells: Payload, row: Payload) -> list[Span]:
    """Read a trace as the root of its observations, which the API nests in it."""
    nested = [item for item in parse_structure(cells.get("observations")) or () if isinstance(item, dict)]
    root = {**cells, "traceid": cells["id"], "type": "span", "starttime": cells.get("timestamp"), "level": None}
    spans = [span for item in nested for span in read_observation({"traceid": cells["id"]} | index_cells(item), item)]
    return [*read_observation(root, row), *spans]


def read_score(cells: Payload, _: Payload) -> list[Span]:
    """A blob storage export also has scores, which are no rows."""
    return [Span(normalize_id(cells["traceid"]), normalize_id(cells.get("id")), "", None, {})]


def read_operation(attributes: Payload) -> Operation | None:
    observation = get_object(attributes, "langfuse.observation")
    if not observation.keys() & {"type", "input"}:
        return None
    kind, inputs, outputs = (
        normalize_keyword(observation.get("type", "span")),
        observation.get("input"),
        observation.get("output"),
    )
    if kind == "generation":
        inputs, tools = _split_tool_definitions(parse_structure(inputs))
        parameters = get_object(observation, "model.parameters") | {"model": get_attribute(observation, "model.name")}
        return Operation("model_call", inputs, outputs, parameters | {"tools": tools})
    # Before Langfuse had the type `retriever`, only a span's name and output marked one.
    if kind == "retriever" or ("retriev" in str(observation.get("name")).casefold() and extract_passages(outputs)):
        return Operation("retrieval", inputs, outputs)
    return Operation("other" if kind in _AUXILIARY_TYPES else "application", inputs, outputs)


def _split_tool_definitions(inputs: Any) -> tuple[Any, list[Any]]:
    """The LangChain callback handler appends each tool's definition to the messages, as a tool message."""
    if not isinstance(inputs, list):
        return inputs, []
    messages, tools = [], []
    for message in inputs:
        match message:
            case {"role": "tool", "content": dict(tool)} if not message.get("tool_call_id"):
                tools.append(tool)
            case _:
                messages.append(message)
    return messages, tools
