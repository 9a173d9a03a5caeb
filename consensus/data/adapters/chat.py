"""Builders and accessors of the internal message form: OpenAI's chat messages, requests and completions.

A message may have three more keys, which are neither stored nor replayed:

- `documents`: the texts of the documents that are attached to it. They are context for every later turn.
- `tool_results`: the passages that tools returned, if they differ from `content`. They are context for their turn.
- `question`: the text of a user message without its documents.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from consensus.core.errors import ConsensusError, RowError, summarize_error, truncate_text
from consensus.core.openai_protocol import extract_message_text
from consensus.core.records import encode

type JsonObject = dict[str, Any]
type Payload = Mapping[str, Any]

CHAT_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_MAX_ERROR_LENGTH = 200


@contextmanager
def expect_schema(schema_name: str) -> Iterator[None]:
    """Turn the exceptions of a payload that does not match `schema_name` into a `RowError`."""
    try:
        yield
    except KeyError as error:
        raise RowError(f"expected {schema_name}, but the field {error} is missing") from error
    except ConsensusError:
        raise
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise RowError(f"expected {schema_name}, but a field has another type ({summarize_error(error)})") from error


def build_message(role: str, parts: Sequence[str | JsonObject], **fields: Any) -> JsonObject:
    """Build a message from texts and other content parts. Empty `fields` are omitted."""
    content: Any = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    if all(isinstance(part, str) for part in parts):
        content = "\n".join(part["text"] for part in content)
    return {"role": role, "content": content} | {name: value for name, value in fields.items() if value}


def build_image_part(url: str) -> JsonObject:
    return {"type": "image_url", "image_url": {"url": url}}


def build_tool_call(call_id: str | None, name: str, arguments: Any) -> JsonObject:
    function = {"name": name, "arguments": to_text({} if arguments is None else arguments)}
    return {"id": call_id or name, "type": "function", "function": function}


def build_completion(message: JsonObject, finish_reason: str | None = None, logprobs: Any = None) -> JsonObject:
    finish_reason = finish_reason or ("tool_calls" if message.get("tool_calls") else "stop")
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    return {"choices": [choice | ({"logprobs": {"content": logprobs}} if logprobs else {})]}


def merge_completions(completions: Iterable[Payload]) -> JsonObject:
    choices = (choice for completion in completions for choice in completion["choices"])
    return {"choices": [choice | {"index": index} for index, choice in enumerate(choices)]}


def build_request_fields(request: Payload) -> JsonObject:
    """Return the input fields of a chat request."""
    options = {name: value for name, value in request.items() if name != "messages"}
    return select_fields(request, "messages", "model") | ({"request_options": options} if options else {})


def build_response_error(error: Any) -> RowError:
    """Build the error of a row whose response is an API's error object or error message."""
    while isinstance(error, Mapping) and error.get("error"):
        error = error["error"]
    message = error.get("message") or error if isinstance(error, Mapping) else error
    return RowError(f"the response is an error: {truncate_text(' '.join(to_text(message).split()), _MAX_ERROR_LENGTH)}")


def to_text(value: Any) -> str:
    return value if isinstance(value, str) else encode(value).decode()


def select_fields(payload: Payload, *names: str) -> JsonObject:
    return {name: payload[name] for name in names if payload.get(name) is not None}


def omit_fields(payload: Payload, names: frozenset[str]) -> JsonObject:
    return {name: value for name, value in payload.items() if name not in names and value is not None}


def collect_passages(messages: Sequence[Payload]) -> list[str]:
    """Return every attached document, and the tool results from the last user message on.

    Earlier tool results may concern another question, so they are not context.
    """
    turn_start = max((index for index, message in enumerate(messages) if message.get("role") == "user"), default=0)
    passages: list[str | None] = [document for message in messages for document in message.get("documents") or ()]
    for message in messages[turn_start:]:
        if message.get("tool_results"):
            passages += message["tool_results"]
        elif message.get("role") in ("tool", "function"):
            passages.append(extract_message_text(message))
    return list(filter(None, passages))
