"""Parses and encodes server-sent events."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from consensus.core.records import encode
from consensus.core.wire_json import decode_completion


class Event(NamedTuple):
    """Whole lines of a stream: the name and data of one event, or a comment, another field or a blank line."""

    raw: bytes
    chunk: dict[str, Any] | None = None
    is_malformed: bool = False
    """Whether it has data that is not a JSON object."""
    is_done: bool = False


def encode_event(chunk: Mapping[str, Any]) -> bytes:
    """Return `chunk` as a server-sent event, named by its `type` if it has one."""
    name = f"event: {chunk['type']}\n" if "type" in chunk else ""
    # Unlike msgspec, the standard encoder keeps an upstream's unpaired surrogates and -Infinity.
    return f"{name}data: {json.dumps(chunk, separators=(',', ':'))}\n\n".encode()


class EventParser:
    """Splits a stream into events whose `raw` bytes concatenate to the input."""

    def __init__(self) -> None:
        self._partial_line = b""
        self._lines: list[bytes] = []
        self._data: list[bytes] = []
        self._has_name = False

    def feed_bytes(self, content: bytes) -> Iterator[Event]:
        """Yield the events that `content` completes."""
        # Split as bytes: U+2028 and similar characters end no line. A final CR may be half of a CRLF.
        lines = (self._partial_line + content).splitlines(keepends=True)
        self._partial_line = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
        return filter(None, map(self._parse_line, lines))

    def flush_buffer(self) -> Iterator[Event]:
        """Yield the last event if only its terminator is missing. Clients discard an incomplete one too."""
        event = self._parse_line(self._partial_line) if self._partial_line else None
        if event and (event.chunk or event.is_done or event.raw == b"\r"):
            yield event._replace(raw=event.raw + b"\n\n") if event.chunk else event

    def _parse_line(self, line: bytes) -> Event | None:
        self._lines.append(line)
        name, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        if name == b"data" and (value := value.strip()):
            if value == b"[DONE]":
                return self._emit_event(is_done=True)
            self._data.append(value)
            with suppress(ValueError):  # The data may continue on the next line.
                return self._emit_event(decode_completion(b"\n".join(self._data)))
        self._has_name |= name == b"event"  # A name waits for its data, so that a broken stream ends between events.
        return None if (self._data or self._has_name) and line.strip() else self._emit_event()

    def _emit_event(self, chunk: dict[str, Any] | None = None, is_done: bool = False) -> Event:
        event = Event(b"".join(self._lines), chunk, bool(self._data) and chunk is None, is_done)
        self._lines, self._data, self._has_name = [], [], False
        return event


def append_field(raw: bytes, name: str, value: Any) -> bytes:
    """Add a field to the JSON object that ends at the last brace of `raw`, leaving every other byte as it is."""
    head, brace, tail = raw.rpartition(b"}")
    separator = b"" if head.rstrip().endswith(b"{") else b","
    return b"".join([head, separator, encode(name), b":", encode(value), brace, tail])
