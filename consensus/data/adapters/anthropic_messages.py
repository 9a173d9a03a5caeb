"""Convert the requests and responses of Anthropic's Messages API to those of chat completions."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from consensus.data.adapters.chat import (
    JsonObject,
    Payload,
    build_completion,
    build_image_part,
    build_message,
    build_response_error,
    build_tool_call,
    expect_schema,
    omit_fields,
    select_fields,
)

_OMITTED_PARAMETERS = frozenset(
    {"system", "stop_sequences", "tools", "tool_choice", "output_config", "output_format", "cache_control", "betas"}
    | {"container", "context_management", "diagnostics", "inference_geo", "service_tier", "speed", "anthropic_version"}
)
"""Parameters that have another form in chat completions, or no equivalent."""
_FINISH_REASONS = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "content_filter",
    "schema_enforcement_failed": "error",
}


@expect_schema("an Anthropic Messages request")
def convert_request(body: Payload) -> JsonObject:
    """Convert the body of `POST /v1/messages`. Raises `RowError` if it is malformed."""
    system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    output_format = (body.get("output_config") or {}).get("format") or body.get("output_format")
    tool_choice = body.get("tool_choice") or {}
    converted = {
        "messages": [converted for message in (*system, *body["messages"]) for converted in convert_message(message)],
        "stop": body.get("stop_sequences"),
        "tools": [_convert_tool(tool) for tool in body.get("tools") or ()] or None,
        "tool_choice": _convert_tool_choice(tool_choice) if tool_choice else None,
        "parallel_tool_calls": False if tool_choice.get("disable_parallel_tool_use") else None,
    }
    if output_format:
        json_schema = {"name": "response", "schema": output_format["schema"]}
        converted["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    return omit_fields(body, _OMITTED_PARAMETERS) | select_fields(converted, *converted)


@expect_schema("an Anthropic Messages response")
def convert_response(body: Payload) -> JsonObject:
    """Convert a message object. Raises `RowError` if it is malformed or an error."""
    if body.get("error"):
        raise build_response_error(body)
    return build_completion(
        _convert_reply(_to_blocks(body["content"])), _FINISH_REASONS.get(body.get("stop_reason", ""))
    )


def convert_message(message: Payload) -> list[JsonObject]:
    """Convert one message. A user message yields a tool message for each of its `tool_result` blocks."""
    blocks = _to_blocks(message["content"])
    if message["role"] == "assistant":
        return [_convert_reply(blocks)]
    messages = [_convert_tool_result(block) for block in blocks if block["type"] == "tool_result"]
    other_blocks = [block for block in blocks if block["type"] != "tool_result"]
    if other_blocks or not messages:
        documents = [text for block in other_blocks if block["type"] != "text" for text in _extract_passages(block)]
        converted = build_message(
            message["role"],
            [part for block in other_blocks for part in _convert_block(block)],
            documents=documents,
            question=documents and "\n".join(block["text"] for block in other_blocks if block["type"] == "text"),
            tool_results=[passage for result in messages for passage in result.get("tool_results", ())],
        )
        messages.append(converted)
    return messages


def _to_blocks(content: Any) -> list[Payload]:
    blocks = content if isinstance(content, list) else [content or ""]
    return [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]


def _convert_reply(blocks: Sequence[Payload]) -> JsonObject:
    separator = "" if any(block.get("citations") for block in blocks) else "\n"  # A citation splits its sentence.
    paragraphs = [
        separator.join(block["text"] for block in group)
        for block_type, group in groupby(blocks, lambda block: block["type"])
        if block_type == "text"
    ]
    calls = [block for block in blocks if block["type"] == "tool_use"]
    server_results = [block for block in blocks if block["type"].endswith("_tool_result")]
    return build_message(
        "assistant",
        ["\n\n".join(paragraphs)],
        tool_calls=[build_tool_call(call.get("id"), call["name"], call.get("input")) for call in calls],
        tool_results=[passage for block in server_results for passage in _extract_passages(block)],
    )


def _convert_tool_result(block: Payload) -> JsonObject:
    passages = _extract_passages(block)
    return build_message("tool", passages, tool_call_id=block.get("tool_use_id"), tool_results=passages)


def _convert_block(block: Payload) -> Sequence[str | JsonObject]:
    match block:
        case {"type": "image", "source": {"url": str(url)}}:
            return [build_image_part(url)]
        case {"type": "image", "source": {"type": "base64", "media_type": str(media_type), "data": str(data)}}:
            return [build_image_part(f"data:{media_type};base64,{data}")]
        case {"type": "document", "source": {"type": "base64", "media_type": str(media_type), "data": str(data)}}:
            file = {"filename": block.get("title") or "document.pdf", "file_data": f"data:{media_type};base64,{data}"}
            return [{"type": "file", "file": file}]
        case {"type": "text", "text": str(text)}:
            return [text]
    return _extract_passages(block) or [dict(block)]


def _extract_passages(block: Payload) -> list[str]:
    """Return the plain text in a block, one passage for each document. Web search results are encrypted."""
    match block:
        case {"text": str(text)} | {"source": {"type": "text", "data": str(text)}} | {"stdout": str(text)}:
            return [text] if text else []
        case {"type": "search_result", "content": content} | {"source": {"type": "content", "content": content}}:
            return ["\n".join(text for part in _to_blocks(content) for text in _extract_passages(part))]
        case {"content": content}:
            return [text for part in _to_blocks(content) for text in _extract_passages(part)]
    return []


def _convert_tool(tool: Payload) -> JsonObject:
    if "input_schema" not in tool:  # A tool that Anthropic defines has no equivalent.
        return dict(tool)
    function = select_fields(tool, "name", "description", "strict") | {"parameters": tool["input_schema"]}
    return {"type": "function", "function": function}


def _convert_tool_choice(tool_choice: Payload) -> Any:
    if tool_choice["type"] == "tool":
        return {"type": "function", "function": {"name": tool_choice["name"]}}
    return "required" if tool_choice["type"] == "any" else tool_choice["type"]
