"""Read spans that follow the OpenInference conventions, and the data frames that Phoenix exports."""

from collections.abc import Mapping

from consensus.data.adapters import otlp
from consensus.data.adapters.chat import JsonObject, Payload, build_image_part, build_message, build_tool_call
from consensus.data.adapters.spans import Operation, Span, get_attribute, get_items, get_object, normalize_id
from consensus.data.cells import normalize_keyword, parse_structure

_ATTRIBUTE_PREFIX = "attributes."


def read_frame_row(cells: Payload, row: Payload) -> list[Span]:
    """Read a row of `get_spans_dataframe`, which has a column for each attribute."""
    attributes = {"openinference.span.kind": cells.get("spankind")} | {
        name.removeprefix(_ATTRIBUTE_PREFIX): value
        for header, value in row.items()
        if (name := str(header).strip().casefold()).startswith(_ATTRIBUTE_PREFIX) and value is not None
    }
    trace_id, span_id, parent_id = (
        normalize_id(cells.get(key)) for key in ("contexttraceid", "contextspanid", "parentid")
    )
    return [Span(trace_id, span_id, parent_id, cells.get("starttime"), attributes, otlp.get_error(cells, {}), row)]


def read_operation(attributes: Payload) -> Operation | None:
    kind = normalize_keyword(get_attribute(attributes, "openinference.span.kind"))
    inputs, outputs = get_attribute(attributes, "input.value"), get_attribute(attributes, "output.value")
    if kind == "retriever":
        return Operation("retrieval", inputs, get_items(attributes, "retrieval.documents") or outputs)
    if kind in ("chain", "agent"):
        return Operation("application", inputs, outputs) if inputs else None
    messages = [_convert_message(item["message"]) for item in get_items(attributes, "llm.input_messages")]
    if kind != "llm" and not (messages and get_items(attributes, "llm.output_messages")):
        return None
    if not messages and not inputs and "gen_ai" in attributes:  # Phoenix also stores spans of other conventions.
        return None
    parameters = get_object(attributes, "llm.invocation_parameters")
    parameters["model"] = parameters.get("model") or get_attribute(attributes, "llm.model_name")
    tools = [get_object(tool, "tool.json_schema") for tool in get_items(attributes, "llm.tools")]
    replies = [_convert_message(item["message"]) for item in get_items(attributes, "llm.output_messages")]
    # The raw request and response also have documents and log-probabilities, and tell items from choices.
    request, response = parse_structure(inputs), parse_structure(outputs)
    is_raw_request = isinstance(request, Mapping) and "model" in request and request.keys() & {"messages", "input"}
    is_raw_response = isinstance(response, Mapping) and response.get("object") in ("response", "chat.completion")
    replies = [reply for reply in replies if reply["content"] or "tool_calls" in reply]
    return Operation(
        "model_call",
        inputs if is_raw_request else messages or inputs,
        outputs if is_raw_response else replies or outputs,
        parameters | ({"tools": tools} if tools else {}),
    )


def _convert_message(message: Payload) -> JsonObject:
    parts: list[str | JsonObject] = [message["content"]] if message.get("content") else []
    for item in get_items(message, "contents"):
        if url := get_attribute(item, "message_content.image.image.url"):
            parts.append(build_image_part(url))
        elif item["message_content"].get("type", "text") == "text":
            parts.append(item["message_content"].get("text", ""))
    calls = [
        build_tool_call(call.get("id"), call["function"]["name"], call["function"].get("arguments"))
        for call in (item["tool_call"] for item in get_items(message, "tool_calls"))
    ]
    if name := message.get("function_call_name"):
        calls.append(build_tool_call(None, name, message.get("function_call_arguments_json")))
    role = "tool" if message.get("tool_call_id") else message.get("role", "assistant")
    return build_message(
        "assistant" if role == "model" else role, parts, tool_calls=calls, tool_call_id=message.get("tool_call_id")
    )
