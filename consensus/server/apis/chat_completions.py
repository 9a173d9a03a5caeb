"""OpenAI's chat completions API."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import HTTPException

from consensus.backends.openai_client import COMPLETIONS_PATH
from consensus.core.errors import truncate_text
from consensus.core.openai_protocol import extract_content_text, get_logprob_entries
from consensus.data.adapters.chat import JsonObject, Payload
from consensus.server.apis.base import VERDICT_FIELD, WITHHELD_MESSAGE, ModelApi, StreamAccumulator, Verdict
from consensus.server.sse import Event, encode_event

_DONE_EVENT = b"data: [DONE]\n\n"


@dataclass
class _ToolCall:
    id: str | None = None
    name: str = ""
    arguments: str = ""


class _ChatAccumulator(StreamAccumulator):
    """Accumulates the first choice. The verdict goes into the last chunk, since many clients expect a choice."""

    def __init__(self) -> None:
        super().__init__()
        self._finish_reason: str | None = None
        self._is_done = False
        self._envelope: JsonObject = {}
        self._texts: dict[str, list[str]] = {}
        self._calls: list[_ToolCall] = []
        self._call_at_index: dict[int, _ToolCall] = {}
        self._logprobs: list[Any] = []

    def add_event(self, event: Event) -> None:
        super().add_event(event)
        self._is_done |= event.is_done
        self.is_complete = self._is_done or self._finish_reason is not None

    def encode_final_events(self, events: Sequence[Event], verdict: Verdict) -> bytes:
        return super().encode_final_events(events, verdict) + (b"" if self._is_done else _DONE_EVENT)

    def build_reply(self) -> JsonObject:
        message: JsonObject = {field: "".join(texts) or None for field, texts in self._texts.items()}
        message["tool_calls"] = [{"function": {"name": call.name, "arguments": call.arguments}} for call in self._calls]
        logprobs = {"content": self._logprobs} if self._logprobs else None
        choice = {"message": message, "logprobs": logprobs, "finish_reason": self._finish_reason}
        return self._envelope | {"choices": [choice]}

    def _can_carry_verdict(self, chunk: Payload) -> bool:
        return True

    def _add_verdict(self, event: Event, verdict: Verdict) -> bytes:
        if event.chunk is not None:
            return super()._add_verdict(event, verdict)
        # [DONE] came without a finish_reason, so the last chunk is already sent.
        choice = {"index": 0, "delta": {}, "finish_reason": None}
        return encode_event(self._envelope | {"choices": [choice], "usage": None, VERDICT_FIELD: verdict}) + event.raw

    def _add_chunk(self, chunk: Payload) -> None:
        self._envelope |= _get_envelope(chunk)
        if chunk.get("error"):
            self._finish_reason = "error"
        for choice in chunk.get("choices") or ():
            if not choice.get("index"):
                self._add_choice(choice)

    def _add_choice(self, choice: Mapping[str, Any]) -> None:
        self._finish_reason = self._finish_reason or choice.get("finish_reason") or None
        delta = choice.get("delta") or {}
        for field in ("content", "refusal"):
            if (value := delta.get(field)) is not None:
                parts = [[part] for part in value] if isinstance(value, list) else [value]
                self._texts.setdefault(field, []).extend(map(extract_content_text, parts))
        legacy_calls = [{"function": delta["function_call"]}] if delta.get("function_call") else ()
        for position, call_delta in enumerate(delta.get("tool_calls") or legacy_calls):
            self._add_call(call_delta.get("index", position), call_delta)
        self._logprobs += get_logprob_entries(choice)

    def _add_call(self, index: int, delta: Mapping[str, Any]) -> None:
        function = delta.get("function") or delta.get("custom") or {}
        call = self._call_at_index.get(index)
        # A server that omits `index` marks each new call by its id and name.
        if call is None or (function.get("name") and call.id and delta.get("id") and delta["id"] != call.id):
            call = self._call_at_index[index] = _ToolCall(delta.get("id"))
            self._calls.append(call)
        call.name += function.get("name") or ""
        arguments = function.get("arguments", function.get("input")) or ""
        call.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)


class ChatCompletionsApi(ModelApi):
    path, accumulator_class = COMPLETIONS_PATH, _ChatAccumulator

    def __init__(self, default_parameters: Payload) -> None:
        self.default_parameters = default_parameters

    def prepare_request(self, body: JsonObject, can_withhold: bool) -> JsonObject:
        if can_withhold and body.get("n") not in (None, 1):
            raise HTTPException(
                400, f"n must be 1 since only the first choice is scored, got {truncate_text(str(body['n']))}"
            )
        return body

    def convert_request(self, body: Payload) -> Payload:
        return body

    def convert_response(self, reply: Payload) -> Payload:
        return reply

    def has_error(self, payload: Payload) -> bool:
        choices = payload.get("choices")
        if payload.get("error") or not isinstance(choices, list):
            return True
        return any(not isinstance(choice, dict) or choice.get("error") for choice in choices)

    def build_replacement(self, reply: Payload, text: str | None) -> JsonObject:
        message = {"role": "assistant", "content": text, "refusal": WITHHELD_MESSAGE if text is None else None}
        reason = "content_filter" if text is None else "stop"
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": reason}
        return _get_envelope(reply) | {"choices": [choice]}

    def encode_replacement(self, replacement: Payload, verdict: Verdict) -> bytes:
        choice = {"delta" if name == "message" else name: value for name, value in replacement["choices"][0].items()}
        return encode_event({**replacement, "choices": [choice], VERDICT_FIELD: verdict}) + _DONE_EVENT


def _get_envelope(completion: Payload) -> JsonObject:
    """Return the fields of a completion or chunk that cannot contain the answer."""
    return {name: completion[name] for name in ("id", "object", "created", "model", "usage") if name in completion}
