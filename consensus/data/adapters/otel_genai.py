"""Read spans and messages that follow OpenTelemetry's semantic conventions for generative AI."""

from collections.abc import Mapping, Sequence
from typing import Any

from consensus.data.adapters.chat import JsonObject, Payload, build_image_part, build_message, build_tool_call, to_text
from consensus.data.adapters.spans import Operation, OperationKind, get_attribute, get_object
from consensus.data.cells import normalize_keyword, parse_structure

_KIND_BY_OPERATION: dict[str, OperationKind] = {
    **dict.fromkeys(("chat", "text_completion", "generate_content"), "model_call"),
    **dict.fromkeys(("invoke_agent", "invoke_workflow"), "application"),
    **dict.fromkeys(("embeddings", "execute_tool", "create_agent"), "other"),
    "retrieval": "retrieval",
}
"""An operation with another name, which the conventions allow, is a model call if it has messages."""
_ROLE_BY_EVENT = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}


def read_operation(attributes: Payload, events: Sequence[tuple[str, Any]]) -> Operation | None:
    messages, choices = _read_message_events(events)
    inputs = parse_structure(get_attribute(attributes, "gen_ai.input.messages")) or messages
    name = normalize_keyword(get_attribute(attributes, "gen_ai.operation.name"))
    if (kind := _KIND_BY_OPERATION.get(name, "model_call" if inputs else None)) is None:
        return None
    if kind == "retrieval":
        retrieval = get_object(attributes, "gen_ai.retrieval")
        return Operation(kind, get_attribute(retrieval, "query.text"), retrieval.get("documents"))
    instructions = parse_structure(get_attribute(attributes, "gen_ai.system_instructions"))
    if instructions and inputs and isinstance(inputs, list):
        inputs = [{"role": "system", "parts" if isinstance(instructions, list) else "content": instructions}, *inputs]
    outputs = get_attribute(attributes, "gen_ai.output.messages") or ({"choices": choices} if choices else None)
    return Operation(kind, inputs or None, outputs, read_parameters(attributes))


def read_parameters(attributes: Payload) -> JsonObject:
    request = get_object(attributes, "gen_ai.request")
    return request | {
        "model": request.get("model") or get_attribute(attributes, "gen_ai.response.model"),
        "stop": request.get("stop_sequences"),
        "tools": get_attribute(attributes, "gen_ai.tool.definitions"),
    }


def convert_message(message: Payload) -> list[JsonObject]:
    """Convert a message that has `parts`. Each tool call response becomes a tool message, and reasoning is dropped."""
    results, parts, calls, server_results = [], list[str | JsonObject](), [], []
    for part in message["parts"]:
        match part["type"]:
            case "text" | "refusal":
                parts.append(part["content"])
            case "tool_call":
                calls.append(build_tool_call(part.get("id"), part["name"], part.get("arguments")))
            case "tool_call_response":
                result = part.get("result", "") if part.get("response") is None else part["response"]
                results.append(build_message("tool", [to_text(result)], tool_call_id=part.get("id")))
            case "server_tool_call_response":
                server_results.append(to_text(part["server_tool_call_response"]))
            case "uri" if part.get("modality") == "image":
                parts.append(build_image_part(part["uri"]))
            case "blob" if part.get("modality") == "image":
                parts.append(build_image_part(f"data:{part.get('mime_type')};base64,{part['content']}"))
            case _ if message["role"] != "assistant":
                parts.append(dict(part))
    if results and not parts and not calls:
        return results
    return [*results, build_message(message["role"], parts, tool_calls=calls, tool_results=server_results)]


def _read_message_events(events: Sequence[tuple[str, Any]]) -> tuple[list[JsonObject], list[Payload]]:
    """Read the conventions before version 1.37, which have an event for each message and for each choice."""
    messages, choices = [], []
    for name, body in events:
        if not isinstance(body, Mapping):
            continue
        body = parse_structure(body.get("gen_ai.event.content", body))
        if name == "gen_ai.choice":
            choices.append(body)
        elif name in _ROLE_BY_EVENT and body.keys() & {"content", "tool_calls"}:
            messages.append({"role": _ROLE_BY_EVENT[name], "tool_call_id": body.get("id"), **body})
    return messages, choices
