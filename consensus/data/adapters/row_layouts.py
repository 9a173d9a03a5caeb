"""Recognize the flat rows of evaluation and tracing tools by their headers, and convert them to input fields."""

from collections.abc import Callable, Collection, Mapping, Sequence

from consensus.data.adapters import applications, deepeval, detection
from consensus.data.adapters.chat import JsonObject, Payload
from consensus.data.adapters.python_objects import load_value
from consensus.data.adapters.spans import normalize_id
from consensus.data.cells import is_missing, normalize_key, resolve_path

type RowConverter = Callable[[Payload], JsonObject]
"""Takes a row's `index_cells`."""

_SPAN_ID_KEYS = ("contextspanid", "spanid")
_TRACE_KEYS = frozenset({*_SPAN_ID_KEYS, "contexttraceid", "traceid"})


def _convert_run(cells: Payload) -> JsonObject:
    """Convert a LangSmith run, or a row of an MLflow evaluation data set."""
    fields = applications.extract_input_fields(cells["inputs"])
    if (expected := resolve_path(cells, ["expectations", "expected_response"])) is not None:
        fields["answers"] = [expected]
    if "outputs" in cells and "response" not in cells:
        fields |= applications.extract_output_fields(cells["outputs"])
    return _omit_existing(fields, cells)


def _convert_exchange(cells: Payload) -> JsonObject:
    """Convert MLflow's older evaluation rows, whose `request` is the question or an application's input."""
    request = load_value(cells["request"])
    if isinstance(request, Mapping) and request.keys() & {"messages", "model", "instructions"}:
        return {}
    fields = applications.extract_input_fields(request)
    response = load_value(cells.get("response"))
    is_application_output = isinstance(response, Mapping) and response.keys() & {"answer", "result", "messages"}
    return _omit_existing(
        fields | (applications.extract_output_fields(response) if is_application_output else {}), cells
    )


def _convert_input_and_output(cells: Payload) -> JsonObject:
    """Convert Phoenix's question-and-answer frame, or a call whose `output` is a message or a response body.

    In an instruction data set, which has neither a span id nor such an output, `output` is a gold answer.
    """
    if _TRACE_KEYS.isdisjoint(cells):
        if "object" in cells or not detection.convert_response(cells["output"]):
            return {}
        if not isinstance(load_value(cells["input"]), Mapping):  # `input` is then read as in the Responses API.
            return {"response": cells["output"]}
    fields = {} if is_missing(cells.get("reference")) else {"context": cells["reference"]}
    if span_id := next(filter(None, map(cells.get, _SPAN_ID_KEYS)), None):
        fields["id"] = normalize_id(span_id)
    fields |= applications.extract_input_fields(cells["input"]) | applications.extract_output_fields(cells["output"])
    return _omit_existing(fields, cells)


def _omit_existing(fields: Payload, cells: Payload) -> JsonObject:
    """The row's own columns take precedence over the fields nested in it."""
    return {
        name: value
        for name, value in fields.items()
        if name == "response" or is_missing(cells.get(normalize_key(name)))
    }


_LAYOUTS: Sequence[tuple[Sequence[set[str]], RowConverter]] = (
    ([{"input"}, {"actualoutput", "expectedoutput", "retrievalcontext"}], deepeval.convert_test_case),
    ([{"inputs"}], _convert_run),
    ([{"request"}], _convert_exchange),
    ([{"query"}, {"result"}], applications.convert_chain_output),
    (
        [{"input", "query"}, {"answer", "generation"}, set(applications.CHAIN_DOCUMENT_KEYS)],
        applications.convert_chain_output,
    ),
    ([{"input"}, {"output"}], _convert_input_and_output),
)
"""A row has a layout if it has one key of each set. The first match is used."""


def find_converter(keys: Collection[str], is_question_mapped: bool, is_answer_resolved: bool) -> RowConverter | None:
    """Return the converter of a row with these `normalize_key` headers. The user's own options take precedence."""
    if "question" in keys:
        has_answer = "answer" in keys or "generation" in keys
        has_documents = any(key in keys for key in applications.CHAIN_DOCUMENT_KEYS)
        is_chain = has_answer and has_documents and not is_answer_resolved and "response" not in keys
        return applications.convert_chain_output if is_chain else None
    if is_question_mapped or "messages" in keys or "userinput" in keys:
        return _convert_run if "inputs" in keys else None
    matches = (convert for key_sets, convert in _LAYOUTS if all(not key_set.isdisjoint(keys) for key_set in key_sets))
    return next(matches, None)
