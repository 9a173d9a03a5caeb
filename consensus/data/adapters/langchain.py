"""Convert LangChain's messages and generations, in each form that LangChain and LangGraph serialize them."""

from collections.abc import Mapping
from typing import Any

from consensus.data.adapters.chat import (
    CHAT_ROLES,
    JsonObject,
    Payload,
    build_completion,
    build_image_part,
    build_message,
    build_tool_call,
    merge_completions,
    select_fields,
    to_text,
)
from consensus.data.cells import normalize_keyword

ROLE_BY_TYPE = {"human": "user", "ai": "assistant"} | {role: role for role in CHAT_ROLES}


def unwrap_message(value: Any) -> Payload | None:
    """Return the fields of a message from `model_dump`, `dumpd` or `messages_to_dict`, or a (role, text) pair."""
    match value:
        case {"lc": 1, "id": [*_, str(message_type)], "kwargs": dict(fields)}:
            pass
        case {"type": str(message_type), "data": dict(fields)} | ({"type": str(message_type)} as fields):
            pass
        case [str(message_type), str(content)]:
            fields = {"content": content}
        case _:
            return None
    message_type = normalize_keyword(message_type).removesuffix("chunk").removesuffix("message")
    role = ROLE_BY_TYPE.get(str(fields.get("role")) if message_type == "chat" else message_type)
    return {**fields, "role": role} if role and "content" in fields else None


def convert_message(fields: Payload) -> JsonObject:
    """Convert the result of `unwrap_message`. Reasoning is dropped, as are the blocks that repeat `tool_calls`."""
    role, content = fields["role"], fields["content"]
    blocks = content if isinstance(content, list) else [to_text(content or "")]
    parts = [part for block in blocks if (part := _convert_block(block, role)) is not None]
    provider_fields = fields.get("additional_kwargs") or {}
    calls = [build_tool_call(call.get("id"), call["name"], call.get("args")) for call in fields.get("tool_calls") or ()]
    return build_message(
        role,
        parts if any(parts) else [provider_fields.get("refusal") or ""],
        tool_calls=calls or provider_fields.get("tool_calls"),
        **select_fields(provider_fields, "function_call"),
        **select_fields(fields, "tool_call_id", "name"),
    )


def convert_reply(fields: Payload) -> JsonObject:
    metadata = fields.get("response_metadata") or {}
    logprobs = metadata.get("logprobs")
    entries = logprobs.get("content") if isinstance(logprobs, Mapping) else None
    return build_completion(convert_message(fields), metadata.get("finish_reason"), entries)


def convert_generations(result: Payload) -> JsonObject:
    """Convert an `LLMResult`, which has a list of generations for each prompt."""
    generations = result["generations"]
    return merge_completions(
        convert_reply(unwrap_message(generation.get("message")) or {"role": "assistant", "content": generation["text"]})
        for generation in (generations[0] if isinstance(generations[0], list) else generations)
    )


def _convert_block(block: Any, role: str) -> str | JsonObject | None:
    match block:
        case str(text) | {"type": "text" | "text-plain", "text": str(text)} | {"refusal": str(text)}:
            return text
        case _ if role == "assistant":
            return None
        case _ if role == "tool":
            return to_text(block)
        case {"type": "image", "url": str(url)}:
            return build_image_part(url)
        case {"type": "image", "base64": str(data), "mime_type": str(media_type)}:
            return build_image_part(f"data:{media_type};base64,{data}")
    return dict(block)
