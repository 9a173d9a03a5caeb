"""Parsing of OpenAI chat completion payloads, from a server or from a log."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from consensus.core.errors import RowError, truncate_text
from consensus.core.records import decode, encode
from consensus.core.tool_calls import join_reply

_FAILED_FINISH_REASONS = ("error", "content_filter", "abort")


def extract_reply_text(choice: Mapping[str, Any]) -> str | None:
    """Return a choice's text, or None if it has none. Raises `RowError` if `finish_reason` reports a failure."""
    if (reason := choice.get("finish_reason")) in _FAILED_FINISH_REASONS:
        raise RowError(f"the reply ended with finish_reason {reason}", retryable=reason != "content_filter")
    return extract_message_text(choice.get("message") or {})


def extract_message_text(message: Mapping[str, Any]) -> str | None:
    """Return a message's text and its tool calls, which become JSON of their names and arguments, without ids."""
    content = message.get("content")
    text: str | None = message.get("refusal") if content is None else extract_content_text(content)
    calls = [
        _parse_tool_call(call.get("function") or call.get("custom") or call) for call in message.get("tool_calls") or ()
    ]
    if not calls and message.get("function_call"):
        calls = [_parse_tool_call(message["function_call"])]
    if not calls:
        return text
    return join_reply(text, encode(calls[0] if len(calls) == 1 else sorted(calls, key=encode)).decode())


def extract_content_text(content: Any) -> str:
    """Return the text of a message's `content`, which is a string or a list of parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RowError(
            f"a message needs a role and text content, or a list of parts, got {truncate_text(repr(content), 40)}"
        )
    texts = (part if isinstance(part, str) else part.get("text", part.get("refusal")) for part in content)
    return "\n".join(text for text in texts if isinstance(text, str))


def get_reasoning(choice: Mapping[str, Any]) -> Any:
    message = choice.get("message") or {}
    return message.get("reasoning_content") or message.get("reasoning")


def has_reasoning(completion: Mapping[str, Any]) -> bool:
    """Return whether the model reasoned. OpenAI and Gemini report only a count of reasoning tokens."""
    reasoning_token_count = ((completion.get("usage") or {}).get("completion_tokens_details") or {}).get(
        "reasoning_tokens"
    )
    return bool(
        reasoning_token_count or _count_unlisted_tokens(completion) or any(map(get_reasoning, completion["choices"]))
    )


def get_logprob_entries(choice: Mapping[str, Any]) -> list[dict[str, Any]]:
    return (choice.get("logprobs") or {}).get("content") or []


def parse_usage(completion: Mapping[str, Any]) -> tuple[int, int]:
    usage = completion.get("usage") or {}
    return usage.get("prompt_tokens") or 0, (usage.get("completion_tokens") or 0) + _count_unlisted_tokens(completion)


def _count_unlisted_tokens(completion: Mapping[str, Any]) -> int:
    """Gemini counts reasoning tokens in `total_tokens`, but not in `completion_tokens`."""
    usage = completion.get("usage") or {}
    total, prompt, visible = (usage.get(f"{part}_tokens") or 0 for part in ("total", "prompt", "completion"))
    return max(0, total - prompt - visible) if prompt else 0


def _parse_tool_call(function: Mapping[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments", function.get("input"))
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = decode(arguments or "{}")
    return {"name": function["name"], "arguments": arguments}
