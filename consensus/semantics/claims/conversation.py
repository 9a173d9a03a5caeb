"""Extracts the texts that an answer is checked against from a record's context and messages."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from consensus.core.records import Message, Record
from consensus.core.tool_calls import is_tool_call
from consensus.data.cells import parse_structure
from consensus.text.extraction.prompt_passages import split_prompt

_TOOL_ROLES, _SYSTEM_ROLES = ("tool", "function"), ("system", "developer")


class ToolResult(NamedTuple):
    question: str
    """The user message that preceded the call."""
    function_name: str
    arguments: str
    content: str


def get_passages(record: Record) -> tuple[str, ...] | None:
    """Return the record's context, else the tool results after the last user message, else the prompt's passages."""
    if (context := record.context) is None:
        if record.messages and is_tool_call(record.answer or ""):  # Its name and arguments are not claims.
            return None
        return _get_tool_passages(record) or _get_prompt_passages(record) or None
    if record.passage_ends:
        starts = [0, *(end + 2 for end in record.passage_ends)]
        return tuple(context[start:end] for start, end in zip(starts, record.passage_ends, strict=False))
    return _parse_passage_list(context) if context.startswith("[") else (context,)


def get_question(record: Record) -> str:
    """Return the question without the passages that were inserted into it."""
    return split_prompt(record.question).remainder


def list_evidence_sources(record: Record) -> list[str]:
    """Return what a scored record's answer was checked against."""
    sources = []
    if record.confidence_by.get("context_support") is not None:
        is_from_tools = record.context is None and _get_tool_passages(record)
        sources.append("tool results" if is_from_tools else "prompt" if record.context is None else "context")
    if record.clusters:
        sources.append("samples")
    if record.second_samples:
        sources.append("second model")
    return sources


def get_earlier_tool_results(record: Record) -> list[ToolResult]:
    """Return the tool results that precede the last user message, newest first."""
    messages, results, question, functions = record.messages or [], [], "", {}
    for message in messages[: _find_current_turn(messages)]:
        if message["role"] == "user":
            question = message["content"]
        for call in message.get("tool_calls") or [{"function": message.get("function_call")}]:
            if isinstance(call, dict) and isinstance(call.get("function"), dict):
                functions[str(call.get("id"))] = call["function"]
        if message["role"] in _TOOL_ROLES and message["content"]:
            function = functions.get(str(message.get("tool_call_id")), {})
            name, arguments = (str(function.get(key, "")) for key in ("name", "arguments"))
            results.append(ToolResult(question, name, arguments, message["content"]))
    return results[::-1]


def get_background(record: Record) -> list[str]:
    """Return the other texts that count as support: system prompts, and earlier user messages and tool results."""
    messages, passages = record.messages or [], set(get_passages(record) or ())
    current_turn = _find_current_turn(messages)
    texts = list(split_prompt(record.question).passages)
    for index, message in enumerate(messages):
        if message["role"] in _SYSTEM_ROLES or (index < current_turn and message["role"] != "assistant"):
            prompt = split_prompt(message["content"])
            texts += [*prompt.passages, prompt.remainder]
    return [text for text in texts if text and text not in passages]


def _get_tool_passages(record: Record) -> tuple[str, ...]:
    if not (messages := record.messages):
        return ()
    current_turn = messages[_find_current_turn(messages) :]
    return tuple(message["content"] for message in current_turn if message["role"] in _TOOL_ROLES)


def _get_prompt_passages(record: Record) -> tuple[str, ...]:
    """Return the passages in the system prompts and the question, or else in the latest user message that has any."""
    if not (messages := record.messages):
        return split_prompt(record.question).passages
    current = [message["content"] for message in messages if message["role"] in _SYSTEM_ROLES] + [record.question]
    earlier = (split_prompt(message["content"]).passages for message in messages[::-1] if message["role"] == "user")
    passages = tuple(passage for text in current for passage in split_prompt(text).passages)
    return passages or next(filter(None, earlier), ())


def _find_current_turn(messages: Sequence[Message]) -> int:
    return max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)


@lru_cache(maxsize=256)
def _parse_passage_list(context: str) -> tuple[str, ...]:
    """A list in a table cell is stored as text, since prompts and row ids are computed from that text."""
    parsed = parse_structure(context)
    return tuple(parsed) if isinstance(parsed, list) and all(isinstance(item, str) for item in parsed) else (context,)
