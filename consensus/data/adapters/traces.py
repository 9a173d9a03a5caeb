"""Convert the spans of one trace to rows: one for each model call that gave an answer."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import product
from typing import Any, NamedTuple

from consensus.core.errors import RowError
from consensus.core.request_parameters import PARAMETER_COLUMNS
from consensus.data.adapters import (
    applications,
    detection,
    langfuse,
    langsmith,
    mlflow,
    openinference,
    openllmetry,
    otel_genai,
)
from consensus.data.adapters.chat import (
    JsonObject,
    Payload,
    build_request_fields,
    build_response_error,
    collect_passages,
    expect_schema,
    select_fields,
    to_text,
)
from consensus.data.adapters.documents import extract_passages
from consensus.data.adapters.spans import Operation, Span, nest_attributes
from consensus.data.cells import is_missing, parse_structure

_CONVENTIONS = (langsmith, langfuse, mlflow, openinference, openllmetry)
_PAYLOAD_START_PATTERN = re.compile(r'\[?\{\s*(?:".{0,200})?"(?:role|parts|messages|choices|generations|object)":')
_WHOLE_TRACE = "/"
_MAX_RETRIEVALS = 100
"""How many of the latest retrievals a call considers, so that a batch job in one trace takes linear time."""
_NO_CONTENT_MESSAGE = "the span has no {}; enable the capture of message content in the instrumentation"


class _Step(NamedTuple):
    span: Span
    operation: Operation


@dataclass
class _Retrieval:
    query: Any
    passages: list[str]
    is_consumed: bool = False


def convert_trace(spans: Sequence[Span]) -> Iterator[JsonObject]:
    """Yield a row for each model call, or else for the outermost span that has the application's input.

    A model call inside another is the same call, instrumented twice. One that requests a tool is an intermediate
    step if another call follows it.
    """
    steps = {span_id: _Step(span, _read_operation(span)) for span_id, span in _merge_partial_spans(spans).items()}
    calls, application_steps = _find_outermost(steps, "model_call"), _find_outermost(steps, "application")
    if application_steps and not any(call.operation.inputs for call in calls):
        calls = application_steps
    retrievals_by_scope = defaultdict[str, list[_Retrieval]](list)
    remaining_call_count = len(calls)
    for step in _order_steps(calls, steps):
        scopes = [
            step.span.span_id,
            *(ancestor.span.span_id for ancestor in _iter_ancestors(step, steps)),
            _WHOLE_TRACE,
        ]
        if step.operation.kind == "retrieval":
            for retrieval, scope in product(_read_retrieval(step), scopes):
                retrievals_by_scope[scope].append(retrieval)
            continue
        fields, remaining_call_count = _convert_call(step), remaining_call_count - 1
        if not _requests_tool(fields):
            nearest_retrievals = next(filter(None, map(retrievals_by_scope.get, scopes)), [])
            fields |= _build_context_fields(fields, nearest_retrievals, retrievals_by_scope[_WHOLE_TRACE])
        elif remaining_call_count:
            continue
        yield {**step.span.columns, "id": step.span.span_id or None, "question": None} | fields


def _order_steps(calls: Sequence[_Step], steps: Mapping[str, _Step]) -> list[_Step]:
    """Sort the calls and the retrievals by start time. A retrieval inside a call precedes that call."""
    call_ids = {call.span.span_id for call in calls}

    def get_position(step: _Step) -> tuple[float, bool]:
        enclosing_calls = (ancestor for ancestor in _iter_ancestors(step, steps) if ancestor.span.span_id in call_ids)
        return _parse_start_time(next(enclosing_calls, step).span), step.operation.kind != "retrieval"

    return sorted([*calls, *(step for step in steps.values() if step.operation.kind == "retrieval")], key=get_position)


def _merge_partial_spans(spans: Sequence[Span]) -> dict[str, Span]:
    """Merge each span with its log records, and with its copies in overlapping exports."""
    merged: dict[str, Span] = {}
    for index, span in enumerate(spans):
        if previous := merged.get(span.span_id):
            span = (span if span.start_time else previous)._replace(
                attributes={**previous.attributes, **span.attributes},
                events=span.events if previous.start_time and span.start_time else [*previous.events, *span.events],
            )
        merged[span.span_id or f"#{index}"] = span
    return merged


def _read_operation(span: Span) -> Operation:
    try:
        with expect_schema("the attributes of a span"):
            attributes = nest_attributes(span.attributes)
            operations = (convention.read_operation(attributes) for convention in _CONVENTIONS)
            operation = next(filter(None, operations), None) or otel_genai.read_operation(attributes, span.events)
            return operation or Operation("other")
    except RowError as error:
        return Operation("model_call", error)


def _find_outermost(steps: Mapping[str, _Step], kind: str) -> list[_Step]:
    def has_content(step: _Step) -> bool:
        return step.operation.kind == kind and bool(step.operation.inputs)

    candidates = [step for step in steps.values() if step.operation.kind == kind]
    return [
        step
        for step in [step for step in candidates if has_content(step)] or candidates * (kind == "model_call")
        if not any(map(has_content, _iter_ancestors(step, steps)))
    ]


def _iter_ancestors(step: _Step, steps: Mapping[str, _Step]) -> Iterator[_Step]:
    visited_ids = {step.span.span_id}
    while step.span.parent_id in steps and step.span.parent_id not in visited_ids:
        visited_ids.add(step.span.parent_id)
        yield (step := steps[step.span.parent_id])


def _parse_start_time(span: Span) -> float:
    """Return a count of nanoseconds or an ISO timestamp as a number, or 0 if it is neither."""
    text = str(span.start_time)
    try:
        return int(text) if text.isdecimal() else datetime.fromisoformat(text).timestamp() * 1e9
    except ValueError:
        return 0


def _read_retrieval(step: _Step) -> list[_Retrieval]:
    with suppress(RowError):
        if (passages := extract_passages(step.operation.outputs)) is not None:
            return [_Retrieval(step.operation.inputs, passages)]
    return []


def _convert_call(step: _Step) -> JsonObject:
    operation, fields = step.operation, dict[str, Any]()
    try:
        with expect_schema("a model call's messages"):
            if isinstance(operation.inputs, RowError):
                raise operation.inputs
            if _is_truncated(operation.inputs) or _is_truncated(operation.outputs):
                raise RowError("the span's messages are truncated JSON; raise the limit on the length of attributes")
            if operation.kind == "application":
                fields |= applications.extract_input_fields(operation.inputs)
            elif operation.inputs:
                fields |= _convert_request(operation)
            if step.span.error:
                raise build_response_error(step.span.error)
            if not operation.inputs or is_missing(operation.outputs):
                raise RowError(_NO_CONTENT_MESSAGE.format("output" if operation.inputs else "input"))
            if operation.kind == "application":
                return fields | applications.extract_output_fields(operation.outputs)
            return fields | {"response": detection.convert_response(operation.outputs) or operation.outputs}
    except RowError as error:
        return fields | {"response": error}


def _is_truncated(value: Any) -> bool:
    return isinstance(value, str) and bool(_PAYLOAD_START_PATTERN.match(value)) and parse_structure(value) is value


def _convert_request(operation: Operation) -> JsonObject:
    match inputs := parse_structure(operation.inputs):
        case str(prompt) | {"prompts": [str(prompt)]}:
            inputs = [{"role": "user", "content": prompt}]
    if not (request := detection.convert_request(inputs)) or "messages" not in request:
        return applications.extract_input_fields(inputs)
    # Instrumentations add parameters that no server accepts, such as `_type` or a `max_tokens` of "Infinity".
    options = select_fields(operation.parameters, *PARAMETER_COLUMNS, "model", "temperature", "top_p", "top_k")
    options = {name: value for name, value in options.items() if value != "Infinity" and value != []}
    if tools := parse_structure(options.get("tools")):
        options["tools"] = list(map(_nest_tool_definition, tools))
    return build_request_fields(options | request)


def _nest_tool_definition(tool: Payload) -> Payload:
    if "name" not in tool or tool.get("type", "function") != "function":
        return tool
    function = {"parameters": tool.get("input_schema"), **tool}
    return {"type": "function", "function": select_fields(function, "name", "description", "parameters")}


def _requests_tool(fields: Payload) -> bool:
    match fields.get("response"):
        case {"choices": [{"message": {"tool_calls": [_, *_]} | {"function_call": dict()}}, *_]}:
            return True
    return False


def _build_context_fields(
    fields: Payload, nearest_retrievals: Sequence[_Retrieval], all_retrievals: Sequence[_Retrieval]
) -> JsonObject:
    """Return a call's context: the nearest retrievals that no earlier answer consumed, and any that its prompt quotes.

    The nearest are those in the innermost span that has both the call and a retrieval.
    """
    if not all_retrievals or "context" in fields:
        return {}
    messages = fields.get("messages")
    messages = [message for message in messages if isinstance(message, Mapping)] if isinstance(messages, list) else []
    prompt_text = "\n".join(to_text(message.get("content")) for message in messages)
    retrievals = [
        retrieval
        for retrieval in all_retrievals[-_MAX_RETRIEVALS:]
        if any(passage.strip() in prompt_text for passage in retrieval.passages if passage.strip())
    ]
    retrievals += [retrieval for retrieval in nearest_retrievals[-_MAX_RETRIEVALS:] if not retrieval.is_consumed]
    if not retrievals:
        return {}
    for retrieval in retrievals:
        retrieval.is_consumed = True
    try:
        with expect_schema("a list of messages"):
            tool_results = collect_passages(messages)
    except RowError:  # The messages fail validation later.
        return {}
    passages = list(dict.fromkeys(passage for retrieval in retrievals for passage in retrieval.passages))
    new_passages = [passage for passage in passages if not any(passage in result for result in tool_results)]
    context_fields: JsonObject = {"context": new_passages + tool_results}
    # If a template put the passages into the user message, the retriever's query is the question in it.
    prompt = next((to_text(item.get("content")) for item in reversed(messages) if item.get("role") == "user"), "")
    queries = [item.query for item in retrievals if isinstance(item.query, str) and item.query.strip()]
    if queries and queries[-1] in prompt and any(passage in prompt for passage in passages if passage):
        context_fields["question"] = queries[-1]
    return context_fields
