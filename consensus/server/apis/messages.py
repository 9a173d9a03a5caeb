"""Anthropic's Messages API."""

from collections import defaultdict

from consensus.data.adapters import anthropic_messages
from consensus.data.adapters.chat import JsonObject, Payload, select_fields
from consensus.server.apis.base import (
    VERDICT_FIELD,
    WITHHELD_MESSAGE,
    ModelApi,
    StreamAccumulator,
    Verdict,
    require_text,
)
from consensus.server.sse import encode_event

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 504: "timeout_error"}
_PAYLOAD_TYPE_PREFIXES = ("message", "content_block_", "ping")


class _MessageAccumulator(StreamAccumulator):
    """The verdict goes into `message_delta`, since Anthropic's stream helper rebuilds `message_stop`."""

    def __init__(self) -> None:
        super().__init__()
        self._message: JsonObject = {}
        self._blocks: dict[int, JsonObject] = {}
        self._fragments: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        """The deltas of each block's `text` or `input`."""

    def build_reply(self) -> JsonObject:
        blocks = {index: dict(block) for index, block in self._blocks.items()}
        for (index, name), fragments in self._fragments.items():
            if text := "".join(fragments):
                blocks[index][name] = text  # A tool's input stays JSON text, as in a chat completion.
        return self._message | {"content": list(blocks.values())}

    def _can_carry_verdict(self, chunk: Payload) -> bool:
        return chunk.get("type") == "message_delta"

    def _add_chunk(self, chunk: Payload) -> None:
        match "error" if chunk.get("error") else chunk["type"]:
            case "message_start":
                self._message |= {**chunk["message"]}
                # It has whole blocks when a code execution resumes.
                for index, block in enumerate(self._message.get("content") or ()):
                    self._start_block(index, block)
            case "content_block_start":
                self._start_block(chunk["index"], chunk["content_block"])
            case "content_block_delta":
                self._add_delta(chunk["index"], chunk["delta"])
            case "message_delta":
                usage = chunk.get("usage") or {}
                self._message["usage"] = (self._message.get("usage") or {}) | select_fields(usage, *usage)
                self._message |= select_fields(chunk["delta"], "stop_reason")
                self.is_complete |= bool(self._message.get("stop_reason"))
            case "message_stop":
                self.is_complete = True
            case "error":
                self._message["error"], self.is_complete = chunk.get("error") or chunk, True

    def _start_block(self, index: int, block: Payload) -> None:
        self._blocks[index] = {**block}
        self._add_fragment(index, "text", block.get("text") or "")

    def _add_delta(self, index: int, delta: Payload) -> None:
        block = self._blocks[index]
        match delta["type"]:
            case "text_delta":
                self.has_malformed_event |= block["type"] != "text"
                self._add_fragment(index, "text", delta["text"])
            case "input_json_delta":
                self._add_fragment(index, "input", delta["partial_json"])
            case "citations_delta":
                block["citations"] = [*(block.get("citations") or ()), delta["citation"]]

    def _add_fragment(self, index: int, name: str, fragment: object) -> None:
        self._fragments[index, name].append(require_text(fragment))


class MessagesApi(ModelApi):
    path, accumulator_class = "/messages", _MessageAccumulator

    def convert_request(self, body: Payload) -> Payload:
        return anthropic_messages.convert_request(body)

    def convert_response(self, reply: Payload) -> Payload:
        return anthropic_messages.convert_response(reply)

    def has_error(self, payload: Payload) -> bool:
        return bool(payload.get("error")) or not str(payload.get("type")).startswith(_PAYLOAD_TYPE_PREFIXES)

    def build_replacement(self, reply: Payload, text: str | None) -> JsonObject:
        return select_fields(reply, "id", "model") | {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": WITHHELD_MESSAGE if text is None else text}],
            "stop_reason": "refusal" if text is None else "end_turn",
            "stop_sequence": None,
            "usage": reply.get("usage") or {"input_tokens": 0, "output_tokens": 0},
        }

    def encode_replacement(self, replacement: Payload, verdict: Verdict) -> bytes:
        delta = {"stop_reason": replacement["stop_reason"], "stop_sequence": None}
        chunks: list[JsonObject] = [
            {"type": "message_start", "message": {**replacement, "content": [], "stop_reason": None}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
            {"type": "content_block_delta", "index": 0, "delta": replacement["content"][0] | {"type": "text_delta"}},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": delta, "usage": replacement["usage"], VERDICT_FIELD: verdict},
            {"type": "message_stop"},
        ]
        return b"".join(map(encode_event, chunks))

    def build_error(self, status: int, message: str) -> JsonObject:
        error_type = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": error_type, "message": message}}
