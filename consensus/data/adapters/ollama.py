"""Convert the requests and responses of Ollama's `/api/chat` and `/api/generate` to those of chat completions."""

from collections.abc import Mapping

from consensus.core.errors import RowError
from consensus.data.adapters.chat import (
    JsonObject,
    Payload,
    build_completion,
    build_image_part,
    build_message,
    build_tool_call,
    expect_schema,
    omit_fields,
    select_fields,
)

_OMITTED_PARAMETERS = frozenset(
    {"prompt", "system", "images", "format", "options", "keep_alive", "context", "raw", "template", "suffix"}
)
"""Parameters that have another form in chat completions, or no equivalent."""


@expect_schema("an Ollama request")
def convert_request(body: Payload) -> JsonObject:
    """Convert a request's parameters, and the `prompt` of `/api/generate`. Its `messages` are kept as they are."""
    options, output_format = body.get("options") or {}, body.get("format")
    converted = {"max_tokens": options.get("num_predict")}
    if "prompt" in body:
        system = [build_message("system", [body["system"]])] if body.get("system") else []
        user_message = {"role": "user", "content": body["prompt"], "images": body.get("images")}
        converted["messages"] = [*system, convert_message(user_message)]
    if isinstance(output_format, Mapping):
        json_schema = {"name": "response", "schema": output_format}
        converted["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    elif output_format == "json":
        converted["response_format"] = {"type": "json_object"}
    sampling = select_fields(options, "temperature", "top_p", "top_k", "min_p", "stop")
    return omit_fields(body, _OMITTED_PARAMETERS) | sampling | select_fields(converted, *converted)


@expect_schema("an Ollama response")
def convert_response(body: Payload) -> JsonObject:
    if str(body["done"]).casefold() == "false":
        raise RowError("the response is one chunk of a stream: done must be true, got false")
    message = convert_message(body.get("message") or {"role": "assistant", "content": body["response"]})
    return build_completion(message, body.get("done_reason"), body.get("logprobs"))


def convert_message(message: Payload) -> JsonObject:
    """Ollama's images are base64 without a media type, and its tool calls' arguments are objects."""
    images = [build_image_part(f"data:image/jpeg;base64,{image}") for image in message.get("images") or ()]
    calls = [
        build_tool_call(call.get("id"), call["function"]["name"], call["function"].get("arguments"))
        for call in message.get("tool_calls") or ()
    ]
    return build_message(message["role"], [message.get("content") or "", *images], tool_calls=calls)
