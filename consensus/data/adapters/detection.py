"""Detect the API or framework of a request, a response or a message, and convert it with that adapter."""

from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from typing import Any

from consensus.core.errors import RowError, truncate_text
from consensus.data.adapters import anthropic_messages, envelopes, langchain, ollama, openai_responses, otel_genai
from consensus.data.adapters.chat import (
    CHAT_ROLES,
    JsonObject,
    Payload,
    build_completion,
    build_response_error,
    expect_schema,
    merge_completions,
    to_text,
)
from consensus.data.adapters.python_objects import load_value
from consensus.data.cells import normalize_keyword, parse_structure

type _MessageConverter = Callable[[Iterable[Any]], list[JsonObject]]

_ANTHROPIC_PARAMETERS = ("system", "stop_sequences", "output_config", "output_format", "anthropic_version")
_ANTHROPIC_BLOCK_TYPES = ("tool_use", "tool_result", "thinking", "redacted_thinking", "server_tool_use")
_RESPONSES_PART_TYPES = ("input_text", "output_text", "input_image", "input_file")
_OLLAMA_PARAMETERS = ("format", "keep_alive")


@expect_schema("a request of a chat API")
def convert_request(value: Any) -> JsonObject | None:
    """Convert a request body or a list of messages to a chat request. Return None if `value` is neither."""
    body = load_value(value)
    if isinstance(body, list):
        return {"messages": convert_messages(body)} if is_message_list(body) else None
    if not isinstance(body, Mapping):
        return None
    if body.get("messages") is None:
        if is_message_list(body.get("input")):
            request = openai_responses.convert_request({**body, "input": None})
            return _append_messages(request, body["input"]) | openai_responses.mark_stored_items(body)
        if "input" in body and body.keys() & {"model", "instructions"}:
            return openai_responses.convert_request(body)
        if isinstance(body.get("prompt"), str) and "model" in body:
            return ollama.convert_request(body)
        return dict(body) if "model" in body else None
    if _is_anthropic_request(body):
        return _append_messages(anthropic_messages.convert_request({**body, "messages": []}), body["messages"])
    if any(map(body.get, _OLLAMA_PARAMETERS)) or isinstance(body.get("options"), Mapping):
        body = ollama.convert_request(body)
    return {**body, "messages": convert_messages(body["messages"])}


def _append_messages(request: JsonObject, messages: Any) -> JsonObject:
    """A framework may log one API's parameters with its own messages, so these are detected separately."""
    return request | {"messages": request["messages"] + convert_messages(messages)}


def has_anthropic_blocks(value: Any) -> bool:
    messages = load_value(value)
    return isinstance(messages, list) and _convert_anthropic in map(_select_converter, messages)


def _is_anthropic_request(body: Payload) -> bool:
    match body.get("tools"):
        case [{"input_schema": dict()}, *_]:
            return True
        case [{"type": "function"}, *_]:
            return False
    return any(map(body.get, _ANTHROPIC_PARAMETERS))


@expect_schema("a response of a chat API")
def convert_response(value: Any) -> Payload | None:
    """Convert a response body or a reply message to a chat completion. Return None if `value` is the answer itself.

    Raises:
        RowError: `value` is an error object, or the response of an unknown API.
    """
    body = load_value(value)
    if isinstance(body, list):
        return _convert_response_items(list(map(load_value, body)))
    if not isinstance(body, Mapping):
        return None
    if is_completion(body) and not body.get("error"):
        return body
    match body:
        case {"status_code": int(status_code), "body": nested} if status_code >= 400:  # OpenAI Batch.
            raise build_response_error(load_value(nested) or f"HTTP status {status_code}")
        case {"body": nested} if completion := convert_response(nested):
            return completion
        case {"type": "succeeded", "message": dict(message)}:  # Anthropic's Message Batches.
            return anthropic_messages.convert_response(message)
        case {"type": "canceled" | "expired" as status}:
            raise build_response_error(f"the batch request is {status}")
        case _ if envelopes.is_error(body):
            raise build_response_error(body)
        case {"choices": [{"text": str(), "finish_reason": _}, *_] as choices}:  # OpenAI's text completions.
            return {"choices": [choice | {"message": {"content": choice["text"]}} for choice in choices]}
        case {"object": "response"}:
            return openai_responses.convert_response(body)
        case {"output": [dict(), *_] as items} if any(
            _select_converter(item) is openai_responses.convert_items for item in items
        ):
            return openai_responses.convert_response(body)
        case {"role": "assistant", "stop_reason": _, "content": list()}:
            return anthropic_messages.convert_response(body)
        case {"done": _, "message": dict()} | {"done": _, "response": str()}:
            return ollama.convert_response(body)
        case {"generations": [[{"text": str()}, *_], *_]}:
            return langchain.convert_generations(body)
    if (fields := langchain.unwrap_message(body)) and (fields["role"] == "assistant" or "additional_kwargs" in fields):
        return langchain.convert_reply({**fields, "role": "assistant"})
    if body.get("role") == "assistant" or _select_converter(body) is openai_responses.convert_items:
        return _convert_response_items([body])
    if envelopes.is_envelope(body) or {"status_code", "body"} <= body.keys():
        keys = truncate_text(", ".join(map(str, body)), 80)
        raise RowError(
            f"the response is in an unknown format, with the keys {keys}; map its text with --column answer=PATH"
        )
    return None


def is_completion(body: Payload) -> bool:
    choices = parse_structure(body.get("choices"))
    has_messages = isinstance(choices, list) and all(
        isinstance(choice, Mapping) and "message" in choice for choice in choices
    )
    return has_messages and (bool(choices) or body.get("object") == "chat.completion")


def is_message_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(_select_converter(_load_message(item)) for item in value)


@expect_schema("a list of messages")
def convert_messages(value: Any) -> Any:
    """Convert a list of messages of any API or framework. What is not a message is kept, and fails validation later."""
    if not isinstance(messages := load_value(value), list | tuple):
        return value
    if all(map(_is_plain_message, messages)):
        return list(messages)
    if len(messages) == 1 and is_message_list(messages[0]):  # LangChain logs a batch of conversations.
        messages = messages[0]
    loaded = map(_load_message, messages)
    return [message for convert, group in groupby(loaded, _select_converter) for message in (convert or list)(group)]


def _is_plain_message(value: Any) -> bool:
    return (
        type(value) is dict
        and len(value) == 2
        and value.get("role") in CHAT_ROLES
        and type(value.get("content")) is str
    )


def _load_message(value: Any) -> Any:
    message = value if type(value) is dict else load_value(value)
    if not isinstance(message, Mapping) or (role := message.get("role")) is None or role in CHAT_ROLES:
        return message
    return (
        {**message, "role": normalize_keyword(role)} if normalize_keyword(role) in langchain.ROLE_BY_TYPE else message
    )


def _convert_response_items(items: list[Any]) -> Payload | None:
    """Convert the Responses API's items, Anthropic's content blocks, or one assistant message for each choice."""
    match items:
        case [{"error": dict()} as error]:
            raise build_response_error(error)
        case [{"type": "text", "text": str()} | {"type": "thinking" | "tool_use"}, *_]:
            return anthropic_messages.convert_response({"content": items})
    if not is_message_list(items):
        return None
    if any(_select_converter(item) is openai_responses.convert_items and item.get("type") for item in items):
        return openai_responses.convert_response({"output": items})
    messages = convert_messages(items)
    if any(message["role"] != "assistant" for message in messages):  # An agent's steps, which end with the reply.
        *steps, reply = messages
        results = [to_text(step["content"]) for step in steps if step["role"] == "tool"]
        return build_completion(reply | {"tool_results": results}) if reply["role"] == "assistant" else None
    finish_reasons = (item.get("finish_reason") if isinstance(item, Mapping) else None for item in items)
    return merge_completions(map(build_completion, messages, finish_reasons, strict=False))


def _select_converter(message: Any) -> _MessageConverter | None:
    """Return the function that converts a run of messages like `message`, or None if it is not a message."""
    if not isinstance(message, Mapping):
        return _convert_langchain if langchain.unwrap_message(message) else None
    role, content = message.get("role"), message.get("content")
    if role not in CHAT_ROLES:
        if role in ("human", "ai") or langchain.unwrap_message(message):
            return _convert_langchain
        is_item = str(message.get("type")).endswith(("_call", "_call_output", "reasoning", "item_reference"))
        return openai_responses.convert_items if is_item and message.keys() & {"id", "call_id"} else None
    if content is None and message.get("parts") is not None:
        return _convert_genai
    match message.get("tool_calls"):
        case [{"args": dict()}, *_]:
            return _convert_langchain
        case [{"function": {"arguments": dict()}}, *_] if not isinstance(content, list):
            return _convert_ollama
    if isinstance(content, list):
        for block in content:
            match block:
                case {"type": block_type} if block_type in _RESPONSES_PART_TYPES:
                    return openai_responses.convert_items
                case {"type": block_type} if block_type in _ANTHROPIC_BLOCK_TYPES:
                    return _convert_anthropic
                case {"source": dict() | str()} | {"citations": [_, *_]}:
                    return _convert_anthropic
    elif isinstance(content, Mapping) and role != "user":
        return _convert_object_content
    return _convert_ollama if message.get("images") and role == "user" else _keep_messages


def _keep_messages(messages: Iterable[JsonObject]) -> list[JsonObject]:
    return list(messages)


def _convert_object_content(messages: Iterable[Payload]) -> list[JsonObject]:
    """Tracing tools parse a tool's result or a structured reply that was sent as JSON text."""
    return [{**message, "content": to_text(message["content"])} for message in messages]


def _convert_langchain(messages: Iterable[Any]) -> list[JsonObject]:
    unwrapped = (
        langchain.unwrap_message(message) or {**message, "role": langchain.ROLE_BY_TYPE[message["role"]]}
        for message in messages
    )
    return list(map(langchain.convert_message, unwrapped))


def _convert_anthropic(messages: Iterable[Payload]) -> list[JsonObject]:
    return [converted for message in messages for converted in anthropic_messages.convert_message(message)]


def _convert_genai(messages: Iterable[Payload]) -> list[JsonObject]:
    return [converted for message in messages for converted in otel_genai.convert_message(message)]


def _convert_ollama(messages: Iterable[Payload]) -> list[JsonObject]:
    return list(map(ollama.convert_message, messages))
