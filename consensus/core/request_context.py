"""The deadline, trace headers and cancellation of the request that the current thread is handling."""

import threading
import time
from collections.abc import Mapping
from concurrent.futures import CancelledError
from contextvars import ContextVar
from typing import NamedTuple


class RequestContext(NamedTuple):
    deadline: float
    """In `time.monotonic()` seconds."""
    headers: Mapping[str, str] = {}
    """Trace headers to forward to the model server."""

    @property
    def remaining_seconds(self) -> float:
        return self.deadline - time.monotonic()


request_context: ContextVar[RequestContext | None] = ContextVar("request_context", default=None)
cancellation_event: ContextVar[threading.Event | None] = ContextVar("cancellation_event", default=None)
"""Set once the caller no longer waits for the current thread's result."""


def raise_if_cancelled() -> None:
    if (event := cancellation_event.get()) and event.is_set():
        raise CancelledError
