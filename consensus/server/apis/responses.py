"""OpenAI's Responses API."""

import secrets
from collections.abc import Callable
from typing import Any

from fastapi import HTTPException

from consensus.data.adapters import openai_responses
from consensus.data.adapters.chat import JsonObject, Payload, select_fields
from consensus.server.apis.base import (
    VERDICT_FIELD,
    WITHHELD_MESSAGE,
    ModelApi,
    StreamAccumulator,
    Verdict,
    require_text,
)
from consensus.server.apis.response_history import ResponseHistory
from consensus.server.sse import Event, encode_event

_PREVIOUS_ID = "previous_response_id"
_TERMINAL_TYPES = ("response.completed", "response.incomplete", "response.failed")
_ENVELOPE_FIELDS = ("id", "created_at", "model", "usage", "parallel_tool_calls", "tool_choice", "tools")
"""These identify the response, count its tokens or echo the request, so they cannot contain the answer."""


class _ResponseAccumulator(StreamAccumulator):
    """The verdict goes into the terminal event's response, which is what OpenAI's stream helper returns."""

    def __init__(self) -> None:
        super().__init__()
        self._response: JsonObject = {}
        self._finished_items: list[Any] = []
        self._text_deltas: list[str] = []
        """The text since the last finished item."""

    def build_reply(self) -> JsonObject:
        if self.is_complete and self._response.get("output"):
            return self._response
        # The stream was interrupted, or its server does not repeat the output in the terminal event.
        unfinished_items = [_build_message_item(_build_text_part("".join(self._text_deltas)))] * bool(self._text_deltas)
        return self._response | {"output": self._finished_items + unfinished_items}

    def _can_carry_verdict(self, chunk: Payload) -> bool:
        return chunk.get("type") in _TERMINAL_TYPES

    def _add_verdict(self, event: Event, verdict: Verdict) -> bytes:
        if (chunk := event.chunk) and isinstance(response := chunk.get("response"), dict):
            line_ending = event.raw[len(event.raw.rstrip()) :]
            return encode_event({**chunk, "response": response | {VERDICT_FIELD: verdict}}).rstrip() + line_ending
        return super()._add_verdict(event, verdict)

    def _add_chunk(self, chunk: Payload) -> None:
        match "error" if chunk.get("error") else chunk["type"]:
            case "response.created":
                self._response = select_fields(chunk["response"], *_ENVELOPE_FIELDS)
            case "response.output_text.delta" | "response.refusal.delta":
                self._text_deltas.append(require_text(chunk["delta"]))
            case "response.output_item.done":
                self._finished_items.append(chunk["item"])
                if chunk["item"]["type"] == "message":
                    self._text_deltas.clear()
            case "error":
                self._response["error"], self.is_complete = chunk.get("error") or chunk, True
            case event_type if event_type in _TERMINAL_TYPES:
                self._response |= {"status": event_type.removeprefix("response."), **chunk["response"]}
                self.is_complete = True


class ResponsesApi(ModelApi):
    path, accumulator_class = "/responses", _ResponseAccumulator

    def __init__(self) -> None:
        self._history = ResponseHistory()

    def prepare_request(self, body: JsonObject, can_withhold: bool) -> JsonObject:
        if body.get("background") and not body.get("stream"):
            raise HTTPException(400, "background=true requires stream=true, since a polled response is not screened")
        body = self._expand_items(body, self._is_replacement)  # The server would not find a replacement's id.
        turn = self._history.get_turn(body.get(_PREVIOUS_ID))
        if turn is None or not turn.is_withheld:
            return body
        # The server stored the withheld answer, and could repeat it. Continue from what the client was sent instead.
        body = {name: value for name, value in body.items() if name != _PREVIOUS_ID}
        body["input"] = [*turn.items, *_get_input_items(body)]
        return body | ({_PREVIOUS_ID: turn.previous_id} if turn.previous_id else {})

    def store_reply(self, body: Payload, reply: Payload, replacement: Payload | None) -> None:
        response_id, output = reply.get("id"), reply.get("output")
        sent_output: Any = replacement["output"] if replacement else output
        if replacement:  # Without its id, which the server would look up.
            [part] = sent_output[0]["content"]
            output = [{"role": "assistant", "content": part.get("text", part.get("refusal"))}]
        if isinstance(response_id, str) and isinstance(output, list) and body.get("store") is not False:
            for item_id, item in zip(map(_get_item_id, sent_output), output, strict=True):
                if item_id:
                    self._history.add_turn(item_id, None, [item], replacement is not None)
            items = [*_get_input_items(body), *output]
            self._history.add_turn(response_id, body.get(_PREVIOUS_ID), items, replacement is not None)

    def convert_request(self, body: Payload) -> Payload:
        if earlier_items := self._history.collect_items(body.get(_PREVIOUS_ID)):
            body = {**body, _PREVIOUS_ID: None, "input": [*earlier_items, *_get_input_items(body)]}
        return openai_responses.convert_request(self._expand_items(body, _is_reference))

    def convert_response(self, reply: Payload) -> Payload:
        return openai_responses.convert_response(reply)

    def has_error(self, payload: Payload) -> bool:
        match payload:
            case {"error": error} | {"response": {"error": error}} if error:
                return True
        return not (str(payload.get("type")).startswith("response.") or isinstance(payload.get("output"), list))

    def build_replacement(self, reply: Payload, text: str | None) -> JsonObject:
        part = {"type": "refusal", "refusal": WITHHELD_MESSAGE} if text is None else _build_text_part(text)
        fields = {"object": "response", "status": "completed", "output": [_build_message_item(part)]}
        return select_fields(reply, *_ENVELOPE_FIELDS) | fields

    def encode_replacement(self, replacement: Payload, verdict: Verdict) -> bytes:
        [item] = replacement["output"]
        [part] = item["content"]
        text_key = "refusal" if part["type"] == "refusal" else "text"
        extra_fields: dict[str, Any] = {"logprobs": []} if text_key == "text" else {}
        position = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        chunks = {
            "created": {"response": {**replacement, "status": "in_progress", "output": [], "usage": None}},
            "output_item.added": {"output_index": 0, "item": item | {"status": "in_progress", "content": []}},
            "content_part.added": position | {"part": part | {text_key: ""}},
            f"{part['type']}.delta": position | extra_fields | {"delta": part[text_key]},
            f"{part['type']}.done": position | extra_fields | {text_key: part[text_key]},
            "content_part.done": position | {"part": part},
            "output_item.done": {"output_index": 0, "item": item},
            "completed": {"response": {**replacement, VERDICT_FIELD: verdict}},
        }
        return b"".join(
            encode_event({"type": f"response.{name}", "sequence_number": index, **fields})
            for index, (name, fields) in enumerate(chunks.items())
        )

    def build_error_chunk(self, message: str) -> JsonObject:
        """OpenAI's client raises on `error`. The other fields are those of the API's error event."""
        return {"type": "error", "code": "server_error", "message": message} | self.build_error(502, message)

    def _expand_items(self, body: Payload, should_expand: Callable[[Payload], bool]) -> JsonObject:
        """Return `body` with the stored item in place of each input item that is known and passes `should_expand`."""

        def expand_item(item: Any) -> list[Any]:
            item_id = _get_item_id(item)
            return (self._history.collect_items(item_id) if item_id and should_expand(item) else None) or [item]

        if not isinstance(body.get("input"), list):
            return dict(body)
        return {**body, "input": [expanded for item in body["input"] for expanded in expand_item(item)]}

    def _is_replacement(self, item: Payload) -> bool:
        turn = self._history.get_turn(item["id"])
        return turn is not None and turn.is_withheld


def _is_reference(item: Payload) -> bool:
    """A reference's `type` is optional."""
    return item.get("type") in ("item_reference", None) and "role" not in item


def _get_item_id(item: Any) -> str | None:
    return item["id"] if isinstance(item, dict) and isinstance(item.get("id"), str) else None


def _get_input_items(body: Payload) -> list[Any]:
    value = body.get("input") or []
    return value if isinstance(value, list) else [{"role": "user", "content": value}]


def _build_text_part(text: str) -> JsonObject:
    return {"type": "output_text", "text": text, "annotations": []}


def _build_message_item(part: JsonObject) -> JsonObject:
    item_id = f"msg_{secrets.token_hex(12)}"
    return {"id": item_id, "type": "message", "role": "assistant", "status": "completed", "content": [part]}
