"""Convert the requests and responses of OpenAI's Responses API to those of chat completions."""

from collections.abc import Iterable, Mapping
from typing import Any

from consensus.core.errors import RowError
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
    to_text,
)

_OMITTED_PARAMETERS = frozenset(
    {"input", "instructions", "max_output_tokens", "reasoning", "text", "tools", "tool_choice", "include", "truncation"}
    | {"background", "background_options", "context_management", "max_tool_calls"}
)
"""Parameters that have another form in chat completions, or no equivalent."""
_CALL_ARGUMENT_KEYS = ("arguments", "input", "action", "actions", "operation", "code")


@expect_schema("a Responses API request")
def convert_request(body: Payload) -> JsonObject:
    """Convert the body of `POST /v1/responses`. Raises `RowError` if it is malformed."""
    text, tool_choice = body.get("text") or {}, body.get("tool_choice")
    converted = {
        "messages": [*_convert_input(body.get("instructions"), "system"), *_convert_input(body.get("input"), "user")],
        "max_completion_tokens": body.get("max_output_tokens"),
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "verbosity": text.get("verbosity"),
        "response_format": _nest_definition(text["format"]) if text.get("format") else None,
        "tools": [_nest_definition(tool) for tool in body.get("tools") or ()] or None,
        "tool_choice": _nest_definition(tool_choice) if isinstance(tool_choice, Mapping) else tool_choice,
    }
    return omit_fields(body, _OMITTED_PARAMETERS) | select_fields(converted, *converted) | mark_stored_items(body)


def mark_stored_items(body: Payload) -> JsonObject:
    """Return a parameter for each type of input item that only the provider can resolve, which prevents a replay."""
    items = body["input"] if isinstance(body.get("input"), list) else ()
    item_types = [item.get("type") for item in items if isinstance(item, Mapping)]
    return {item_type: True for item_type in ("item_reference", "compaction") if item_type in item_types}


@expect_schema("a Responses API response")
def convert_response(body: Payload) -> JsonObject:
    """Convert a response object. Raises `RowError` if it is malformed, an error, or unfinished."""
    if body.get("error"):
        raise build_response_error(body)
    if (status := body.get("status")) not in (None, "completed", "incomplete"):
        raise RowError(f"the response's status must be completed or incomplete, got {status!r}")
    items = body["output"]
    messages = [item for item in items if item.get("type") == "message"]
    messages = [message for message in messages if message.get("phase") == "final_answer"] or messages
    texts = ["".join(map(_get_text, message["content"])) for message in messages]
    completed_call_ids = {item.get("call_id") for item in items if _is_call_output(item)}
    reply = build_message(
        "assistant",
        ["\n\n".join(texts)],
        tool_calls=[
            _convert_call(item) for item in items if _is_call(item) and item.get("call_id") not in completed_call_ids
        ],
        tool_results=[passage for item in items for passage in _extract_results(item)],
    )
    finish_reason = None
    if status == "incomplete":
        is_filtered = (body.get("incomplete_details") or {}).get("reason") == "content_filter"
        finish_reason = "content_filter" if is_filtered else "length"
    logprobs = [entry for message in messages for part in message["content"] for entry in part.get("logprobs") or ()]
    return build_completion(reply, finish_reason, logprobs)


def convert_items(items: Iterable[Payload]) -> list[JsonObject]:
    """Convert input items to messages. Reasoning and the other items that have no equivalent are dropped."""
    messages: list[JsonObject] = []
    for item in items:
        if _is_call(item):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append(build_message("assistant", []))
            messages[-1].setdefault("tool_calls", []).append(_convert_call(item))
        elif _is_call_output(item):
            messages.append(build_message("tool", _convert_content(item["output"]), tool_call_id=item.get("call_id")))
        elif passages := _extract_results(item):
            call = build_tool_call(item.get("id"), item.get("name") or item["type"], item.get("arguments"))
            messages.append(build_message("assistant", [], tool_calls=[call]))
            messages.append(build_message("tool", passages, tool_call_id=call["id"], tool_results=passages))
        elif item.get("type", "message") == "message":
            messages.append(build_message(item["role"], _convert_content(item["content"])))
    return messages


def _convert_input(value: Any, role: str) -> list[JsonObject]:
    return [build_message(role, [value])] if value and isinstance(value, str) else convert_items(value or ())


def _convert_content(content: Any) -> list[str | JsonObject]:
    return list(map(_convert_part, content)) if isinstance(content, list) else [to_text(content)]


def _convert_part(part: Payload) -> str | JsonObject:
    match part:
        case {"text": str(text)} | {"refusal": str(text)} | {"stdout": str(text)}:
            return text
        case {"type": "input_image", "image_url": str(url)}:
            return build_image_part(url)
        case {"type": "input_file"}:
            return {"type": "file", "file": select_fields(part, "file_data", "file_id", "file_url", "filename")}
    return dict(part)


def _get_text(part: Payload) -> str:
    return part.get("text") or part.get("refusal") or ""


def _is_call(item: Payload) -> bool:
    """Only the calls that the client executes have a `call_id`."""
    return bool(item.get("call_id")) and str(item.get("type")).endswith("_call")


def _is_call_output(item: Payload) -> bool:
    return str(item.get("type")).endswith("_call_output")


def _convert_call(item: Payload) -> JsonObject:
    arguments = next((item[key] for key in _CALL_ARGUMENT_KEYS if item.get(key) is not None), None)
    return build_tool_call(item["call_id"], item.get("name") or item["type"], arguments)


def _extract_results(item: Payload) -> list[str]:
    """Return the passages of a tool that the server executed: file or web search, MCP, or the code interpreter."""
    results = item.get("results") or item.get("outputs") or ()
    texts = [result.get("text") or result.get("snippet") or result.get("logs") for result in results]
    return [text for text in (*texts, item.get("output")) if text and isinstance(text, str)]


def _nest_definition(definition: Payload) -> JsonObject:
    """Chat completions nest a tool's or a format's fields under its type. A hosted tool has no equivalent."""
    kind = definition["type"]
    if kind not in ("function", "custom", "json_schema") or kind in definition:
        return dict(definition)
    return {"type": kind, kind: select_fields(definition, "name", "description", "parameters", "schema", "strict")}
