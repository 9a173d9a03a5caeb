"""Read LangSmith's runs, which are the spans of its traces."""

from consensus.data.adapters.chat import Payload
from consensus.data.adapters.spans import Operation, OperationKind, Span, get_attribute, get_object, normalize_id

_KIND_BY_RUN_TYPE: dict[str, OperationKind] = {"llm": "model_call", "retriever": "retrieval", "chain": "application"}


def read_run(cells: Payload, row: Payload) -> list[Span]:
    trace_id, span_id, parent_id = (normalize_id(cells.get(key)) for key in ("traceid", "id", "parentrunid"))
    attributes = {"langsmith.run": cells}
    return [Span(trace_id, span_id, parent_id, cells.get("starttime"), attributes, cells.get("error") or None, row)]


def read_operation(attributes: Payload) -> Operation | None:
    if not (run := get_object(attributes, "langsmith.run")):
        return None
    kind, inputs = _KIND_BY_RUN_TYPE.get(run["runtype"], "other"), run.get("inputs")
    if kind == "retrieval":
        inputs = get_attribute(run, "inputs.query")
    return Operation(kind, inputs, run.get("outputs"), get_object(run, "extra.invocation_params"))
