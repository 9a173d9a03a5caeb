"""The interface between the proxy and an API's wire format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any, ClassVar

from consensus.core.errors import RowError
from consensus.data.adapters.chat import JsonObject, Payload
from consensus.server.sse import Event, append_field

type Verdict = dict[str, Any]

VERDICT_FIELD = "consensus"
WITHHELD_MESSAGE = "The answer was withheld, since it may be wrong."


class StreamAccumulator(ABC):
    """Accumulates the events of one stream into the reply that the same request would get without streaming."""

    def __init__(self) -> None:
        self.is_complete = False
        """Whether the reply has ended. Further events may follow, but they add no text."""
        self.has_malformed_event = False

    def add_event(self, event: Event) -> None:
        """Add the next event. One that cannot be read sets `has_malformed_event`."""
        self.has_malformed_event |= event.is_malformed
        try:
            if event.chunk:
                self._add_chunk(event.chunk)
        except AttributeError, LookupError, TypeError, RowError:
            self.has_malformed_event = True

    def find_verdict_event(self, events: Sequence[Event]) -> int:
        """Return the index of the event that is to carry the verdict, or `len(events)` if it is not among them."""
        indices = [index for index, event in enumerate(events) if event.chunk is not None]
        preferred_indices = [index for index in indices if self._can_carry_verdict(events[index].chunk or {})]
        done_indices = [index for index, event in enumerate(events) if event.is_done]
        return (preferred_indices or indices or done_indices[:1] or [len(events)])[-1]

    def encode_final_events(self, events: Sequence[Event], verdict: Verdict) -> bytes:
        """Return the unsent `events` of a finished stream, with `verdict` added to one of them."""
        parts, index = [event.raw for event in events], self.find_verdict_event(events)
        parts[index] = self._add_verdict(events[index], verdict)
        return b"".join(parts)

    @abstractmethod
    def build_reply(self) -> JsonObject:
        """Return the reply so far, in its non-streaming form."""

    @abstractmethod
    def _add_chunk(self, chunk: Payload) -> None: ...

    @abstractmethod
    def _can_carry_verdict(self, chunk: Payload) -> bool: ...

    def _add_verdict(self, event: Event, verdict: Verdict) -> bytes:
        return append_field(event.raw, VERDICT_FIELD, verdict)


class ModelApi(ABC):
    """One API that returns a model's reply. Its payloads are scored in the form of chat completions."""

    path: ClassVar[str]
    """The route, relative to the base URL."""
    accumulator_class: ClassVar[type[StreamAccumulator]]
    default_parameters: Payload = MappingProxyType({})
    """Added to a forwarded request that lacks them."""

    def prepare_request(self, body: JsonObject, can_withhold: bool) -> JsonObject:
        """Return the body to send upstream. Raises `HTTPException` if its reply could bypass `can_withhold`."""
        return body

    def store_reply(self, body: Payload, reply: Payload, replacement: Payload | None) -> None:  # noqa: B027
        """Keep what later requests may refer to. `replacement` is what the client got, if `reply` was withheld."""

    @abstractmethod
    def convert_request(self, body: Payload) -> Payload:
        """Return the equivalent chat completions request. Raises `RowError` if `body` is malformed."""

    @abstractmethod
    def convert_response(self, reply: Payload) -> Payload:
        """Return the equivalent chat completion. Raises `RowError` if `reply` is malformed or an error."""

    @abstractmethod
    def has_error(self, payload: Payload) -> bool:
        """Return whether a reply or a chunk has an error, or a server-specific shape that may be one."""

    @abstractmethod
    def build_replacement(self, reply: Payload, text: str | None) -> JsonObject:
        """Return a reply with `text`, or else a refusal, and no field of `reply` that could contain its answer."""

    @abstractmethod
    def encode_replacement(self, replacement: Payload, verdict: Verdict) -> bytes:
        """Return the result of `build_replacement` as a whole stream."""

    def build_error(self, status: int, message: str) -> JsonObject:
        """Return the body of an error response."""
        return build_openai_error(status, message)

    def build_error_chunk(self, message: str) -> JsonObject:
        """Return the chunk on which a streaming client raises an error."""
        return self.build_error(502, message)


def build_openai_error(status: int, message: str) -> JsonObject:
    return {"error": {"message": message, "type": "server_error" if status >= 500 else "invalid_request_error"}}


def require_text(delta: object) -> str:
    if not isinstance(delta, str):
        raise TypeError(f"a text delta must be a string, got {type(delta).__name__}")
    return delta
