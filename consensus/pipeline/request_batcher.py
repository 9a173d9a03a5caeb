"""Dynamic batching of scoring requests from concurrent callers."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import batched
from typing import NamedTuple

from consensus.core.records import Record

ScoreFunction = Callable[[list[Record]], list[Record]]

_DEBOUNCE_SECONDS = 0.004
"""A batch starts once no request has arrived for this long."""
_MAX_WAIT_SECONDS = 0.015
"""The maximum time that a batch waits for more requests."""
_IDLE_TIMEOUT_SECONDS = 5


class _Request(NamedTuple):
    score: ScoreFunction
    records: Sequence[Record]
    batch_size: int
    future: Future[list[Record]]


class RequestBatcher:
    """The worker thread starts on the first request and exits when idle, so there is nothing to close."""

    def __init__(self) -> None:
        self._queue: deque[_Request] = deque()
        self._condition = threading.Condition()
        self._is_running = False
        self.pending_row_count = 0
        """The number of rows that are queued or being scored."""

    def submit_request(self, score: ScoreFunction, records: Sequence[Record], batch_size: int) -> Future[list[Record]]:
        """Queue `records`. Requests with the same scoring function share batches of about `batch_size` rows."""
        future: Future[list[Record]] = Future()
        with self._condition:
            self._queue.append(_Request(score, records, batch_size, future))
            self.pending_row_count += len(records)
            self._condition.notify()
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run_worker, daemon=True).start()
        return future

    def _run_worker(self) -> None:
        while batch := self._collect_batch():
            # Cancelled requests are skipped.
            self._run_batch([request for request in batch if request.future.set_running_or_notify_cancel()])
            with self._condition:
                self.pending_row_count -= sum(len(request.records) for request in batch)

    def _collect_batch(self) -> list[_Request]:
        with self._condition:
            if not self._condition.wait_for(lambda: self._queue, _IDLE_TIMEOUT_SECONDS):
                self._is_running = False
                return []
            first, deadline = self._queue[0], time.monotonic() + _MAX_WAIT_SECONDS
            while self.pending_row_count < first.batch_size and self._condition.wait(
                min(_DEBOUNCE_SECONDS, deadline - time.monotonic())
            ):
                pass
            batch: list[_Request] = []
            remaining_capacity = first.batch_size
            for request in list(self._queue):
                if request.score == first.score and (not batch or len(request.records) <= remaining_capacity):
                    self._queue.remove(request)
                    batch.append(request)
                    remaining_capacity -= len(request.records)
            return batch

    def _run_batch(self, requests: Sequence[_Request]) -> None:
        """Score a batch. If it raises, retry each request alone, so that only the one that caused the error fails."""
        if not requests:
            return
        records, (score, _, batch_size, _) = [record for request in requests for record in request.records], requests[0]
        try:
            batches = map(list, batched(records, batch_size, strict=False))
            scored = iter([record for batch in batches for record in score(batch)])
        except Exception as error:
            if len(requests) == 1:
                requests[0].future.set_exception(error)
            for request in requests if len(requests) > 1 else ():
                self._run_batch([request])
            return
        for request in requests:
            request.future.set_result([next(scored) for _ in request.records])
