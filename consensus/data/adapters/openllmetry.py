"""Read the spans of OpenLLMetry (Traceloop). Its newer model calls follow `otel_genai` instead."""

from typing import Any

from consensus.data.adapters import otel_genai
from consensus.data.adapters.chat import JsonObject, Payload, build_tool_call, select_fields
from consensus.data.adapters.spans import Operation, get_attribute, get_items, get_object
from consensus.data.cells import parse_structure


def read_operation(attributes: Payload) -> Operation | None:
    entity, operation_name = (
        get_object(attributes, "traceloop.entity"),
        get_attribute(attributes, "gen_ai.operation.name"),
    )
    if operation_name == "vector_db_retrieve":
        return Operation("retrieval", get_attribute(entity, "input.query"), entity.get("output"))
    if get_attribute(attributes, "traceloop.span.kind") in ("workflow", "agent", "task") and "input" in entity:
        inputs, outputs = (get_attribute(entity, f"{key}.{key}s") or entity.get(key) for key in ("input", "output"))
        return Operation("application", inputs, outputs)
    request_type = get_attribute(attributes, "llm.request.type") or operation_name
    if request_type in ("embedding", "embeddings", "rerank"):
        return Operation("other")
    prompts = get_items(attributes, "gen_ai.prompt") or get_items(attributes, "llm.prompts")
    if not prompts and (operation_name or not request_type or get_attribute(attributes, "gen_ai.input.messages")):
        return None
    completions = get_items(attributes, "gen_ai.completion") or get_items(attributes, "llm.completions")
    choices = [
        {"message": _convert_message(completion, "assistant"), "finish_reason": completion.get("finish_reason")}
        for completion in completions
        if completion.get("role") != "thinking"
    ]
    tools = [
        tool | {"parameters": parse_structure(tool.get("parameters") or tool.get("input_schema"))}
        for tool in get_items(attributes, "llm.request.functions")
    ]
    return Operation(
        "model_call",
        [_convert_message(prompt, "user") for prompt in prompts] or None,
        {"choices": choices} if choices else None,
        otel_genai.read_parameters(attributes) | {"tools": tools},
    )


def _convert_message(message: Payload, default_role: str) -> JsonObject:
    calls = [
        build_tool_call(call.get("id"), function["name"], function.get("arguments"))
        for call in get_items(message, "tool_calls")
        for function in [call.get("function") or call]
    ]
    content = message.get("content", message.get("user", ""))
    return {
        "role": default_role if message.get("role") in (None, "unknown") else message["role"],
        "content": _parse_parts(content) or message.get("refusal", ""),
        **select_fields(message, "tool_call_id"),
        **({"tool_calls": calls} if calls else {}),
    }


def _parse_parts(content: Any) -> Any:
    """Content parts are stored as JSON. Any other JSON is the message's own text."""
    match parse_structure(content):
        case [{"type": "text" | "image_url" | "image" | "tool_use" | "tool_result" | "input_text"}, *_] as parts:
            return parts
    return content
