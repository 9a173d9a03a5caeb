"""Schedules generation and scoring so that they overlap."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from itertools import batched, chain, islice
from queue import SimpleQueue

from consensus.core.records import Record
from consensus.core.request_context import cancellation_event, raise_if_cancelled

type GenerateFunction = Callable[[Sequence[Record]], list[Record]]
type ScoreFunction = Callable[[list[Record]], list[Record]]

GROUP_SIZE = 8
"""Rows per generation call. A thread for each row would spend more time on the GIL than it saves."""
_MAX_GENERATING_ROWS = 512
"""Enough to queue more sequences than an engine runs at once, even in the first round of early stopping."""
_MAX_UNYIELDED_ROWS = 3 * _MAX_GENERATING_ROWS
_MIN_SCORING_ROWS = 128
"""Fewer rows underuse a GPU in each judge call."""


def score_with_prefetch(
    generate: GenerateFunction, score: ScoreFunction, batches: Iterable[Sequence[Record]]
) -> Iterator[list[Record]]:
    """Generate each batch in a worker thread, while the previous one is scored. Yields them in order."""
    with ThreadPoolExecutor(1) as worker:
        pending: Future[list[Record]] | None = None
        for batch in batches:
            ready = pending.result() if pending else None
            pending = worker.submit(generate, batch)
            if ready is not None:
                yield score(ready)
        if pending:
            yield score(pending.result())


def score_continuously(
    generate: GenerateFunction, score: ScoreFunction, batches: Iterable[Sequence[Record]]
) -> Iterator[list[Record]]:
    """Generate small groups of rows concurrently, across batch boundaries, and score them in completion order.

    The batches are yielded in order.
    """
    remaining_batches = iter(batches)
    first_batches = list(islice(remaining_batches, 2))
    if len(first_batches) == 1 and len(first_batches[0]) <= GROUP_SIZE:
        yield score(generate(first_batches[0]))
        return
    cancellation = cancellation_event.get() or threading.Event()
    with ThreadPoolExecutor(
        _MAX_GENERATING_ROWS // GROUP_SIZE, initializer=cancellation_event.set, initargs=(cancellation,)
    ) as workers:
        try:
            yield from _GroupScheduler(workers, generate, score).score_batches(chain(first_batches, remaining_batches))
        except BaseException:
            cancellation.set()
            workers.shutdown(cancel_futures=True)
            raise


def submit_cancellable[T](workers: ThreadPoolExecutor, function: Callable[[], T]) -> Future[T]:
    """Run `function` in `workers`. The future can be cancelled while it runs, which sets its `cancellation_event`."""
    future: Future[T] = Future()
    cancellation = threading.Event()
    future.add_done_callback(lambda _: cancellation.set())

    def run_function() -> None:
        cancellation_event.set(cancellation)
        with suppress(InvalidStateError):  # The future has been cancelled.
            try:
                raise_if_cancelled()
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

    workers.submit(Context().run, run_function)
    return future


class _GroupScheduler:
    """A group is identified by the future of its generated records."""

    def __init__(self, workers: ThreadPoolExecutor, generate: GenerateFunction, score: ScoreFunction) -> None:
        self._workers, self._generate, self._score = workers, generate, score
        self._generated: SimpleQueue[Future[list[Record]]] = SimpleQueue()
        self._scored: dict[Future[list[Record]], list[Record]] = {}
        self._unscored_row_count = 0

    def score_batches(self, batches: Iterable[Sequence[Record]]) -> Iterator[list[Record]]:
        pending: deque[list[Future[list[Record]]]] = deque()
        unyielded_row_count = 0
        for batch in batches:
            pending.append([self._submit_group(group) for group in batched(batch, GROUP_SIZE, strict=False)])
            unyielded_row_count += len(batch)
            while unyielded_row_count >= _MAX_UNYIELDED_ROWS and len(pending) > 1:
                records = self._finish_batch(pending.popleft())
                unyielded_row_count -= len(records)
                yield records
        yield from map(self._finish_batch, pending)

    def _submit_group(self, records: Sequence[Record]) -> Future[list[Record]]:
        self._unscored_row_count += len(records)
        group = self._workers.submit(self._generate, records)
        group.add_done_callback(self._generated.put)
        return group

    def _finish_batch(self, groups: Iterable[Future[list[Record]]]) -> list[Record]:
        records: list[Record] = []
        for group in groups:
            while group not in self._scored:
                self._score_generated_groups()
            records += self._scored.pop(group)
        return records

    def _score_generated_groups(self) -> None:
        """Score the generated groups of any batch. Toward the end half the rest suffices, so the last call is small."""
        groups: list[Future[list[Record]]] = []
        records: list[Record] = []
        min_row_count = min(_MIN_SCORING_ROWS, self._unscored_row_count / 2)
        while len(records) < min_row_count or (len(records) < _MAX_GENERATING_ROWS and not self._generated.empty()):
            groups.append(self._generated.get())
            records += groups[-1].result()
        self._unscored_row_count -= len(records)
        scored = iter(self._score(records))
        self._scored |= {group: list(islice(scored, len(group.result()))) for group in groups}
