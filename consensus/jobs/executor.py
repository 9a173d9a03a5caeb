"""Processes a job's pending rows and commits the results to its journal."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import batched, chain, compress
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from consensus.core.config import Settings
from consensus.core.errors import BackendDeadError, ConsensusError
from consensus.core.records import Meta, Record, encode, replace
from consensus.jobs.dataset import IndexedRecord, mark_crashed
from consensus.jobs.journal import Journal, RowResult, RowState
from consensus.pipeline.model_pool import ModelPool, ResourceRequirements
from consensus.pipeline.provenance import Provenance
from consensus.pipeline.stages.generation import raise_on_form_mismatch
from consensus.stats.numerics import BoolArray

if TYPE_CHECKING:
    from consensus.jobs.ray_executor import RayExecutor

_MAX_CRASHES = 3
"""One crash in a batch, then two in isolation."""
_MAX_CONSECUTIVE_FAILURES = 16


class Task(Protocol):
    """The operation that a job applies to its rows: scoring, grading, or applying a policy to a table."""

    command: str
    settings: Settings
    model_pool: ModelPool
    needs_question: bool
    current_provenance: Provenance
    """The provenance that every row must match, in addition to the settings."""

    def validate_inputs(self, records: Iterable[Record]) -> ResourceRequirements: ...
    def predict_provenance(self, record: Record) -> Provenance: ...
    def load_models(self, requirements: ResourceRequirements) -> int: ...
    def score_batches(self, batches: Iterable[Sequence[Record]]) -> Iterator[list[Record]]: ...


class JobExecutor:
    def __init__(
        self, task: Task, journal: Journal, advance: Callable[[int], Any], ray_executor: RayExecutor | None
    ) -> None:
        self._task, self._journal, self._advance_progress, self._ray_executor = task, journal, advance, ray_executor
        self._crash_counts = (
            {} if ray_executor else journal.read_crash_counts()
        )  # The Ray executor counts crashes itself.
        self._failures: list[Record] = []
        self._retry_mask = np.zeros(0, np.bool_)
        self._has_succeeded, self._is_first_batch = False, True

    def process_pending(
        self,
        read_records: Callable[[BoolArray], Iterator[IndexedRecord]],
        pending_mask: BoolArray,
        states: NDArray[np.uint8],
        batch_size: int,
    ) -> None:
        """Process new rows, then retries, then individually each row that was in flight during a crash.

        This order prevents a row that crashes the process from blocking the others.
        """
        self._has_succeeded = bool((states == RowState.DONE).any())
        self._is_first_batch, self._retry_mask = not states.any(), states == RowState.RETRY
        self._crash_counts = {
            row: count for row, count in self._crash_counts.items() if states[row] in (RowState.MISSING, RowState.RETRY)
        }
        crash_counts = np.zeros(len(pending_mask), np.uint8)
        crash_counts[list(self._crash_counts)] = np.minimum(list(self._crash_counts.values()), _MAX_CRASHES)
        crash_free_mask = pending_mask & (crash_counts == 0)

        def iter_batches(rows: BoolArray, batch_size: int) -> Iterator[list[IndexedRecord]]:
            return map(list, batched(read_records(rows), batch_size, strict=False))

        try:
            self._process_batches(
                chain(
                    *(
                        iter_batches(crash_free_mask & (states == state), batch_size)
                        for state in (RowState.MISSING, RowState.RETRY)
                    )
                )
            )
            for count in range(1, _MAX_CRASHES):
                for batch in iter_batches(pending_mask & (crash_counts == count), 1):
                    self._process_batches([batch])
            for batch in iter_batches(pending_mask & (crash_counts == _MAX_CRASHES), batch_size):
                self._commit_batch(batch, [mark_crashed(row) for row in batch])
        except BackendDeadError:
            raise  # A row may have crashed the engine, so the next run isolates the rows in flight.
        except KeyboardInterrupt, ConsensusError, OSError:
            with suppress(OSError):  # These errors must not count as crashes of the rows in flight.
                self._journal.record_in_flight(self._crash_counts, ())
            raise

    def _process_batches(self, batches: Iterable[list[IndexedRecord]]) -> None:
        for batch, records in (
            self._ray_executor.score_batches(batches) if self._ray_executor else self._score_locally(batches)
        ):
            if self._is_first_batch:
                raise_on_form_mismatch(records)
            self._is_first_batch = False
            self._commit_batch(batch, records)
            # Rows that failed previously do not indicate a systemic failure, and must not abort the job.
            is_first_attempt = (
                not indexed.record.error and not self._retry_mask[indexed.row_index] for indexed in batch
            )
            self._check_failure_streak(compress(records, is_first_attempt))

    def _score_locally(
        self, batches: Iterable[list[IndexedRecord]]
    ) -> Iterator[tuple[list[IndexedRecord], list[Record]]]:
        in_flight: deque[list[IndexedRecord]] = deque()

        def dispatch_batches() -> Iterator[list[Record]]:
            for batch in batches:
                in_flight.append(batch)
                self._journal.record_in_flight(
                    self._crash_counts,
                    (indexed.row_index for in_flight_batch in in_flight for indexed in in_flight_batch),
                )
                yield [indexed.record for indexed in batch]

        for records in self._task.score_batches(dispatch_batches()):
            yield in_flight.popleft(), records
        # A row with a retryable error is still pending, and must not be counted as a crash.
        self._journal.record_in_flight(self._crash_counts, ())

    def _commit_batch(self, batch: Sequence[IndexedRecord], records: Sequence[Record]) -> None:
        self._journal.commit_results(
            [_build_result(indexed, record) for indexed, record in zip(batch, records, strict=True)]
        )
        self._advance_progress(len(batch))

    def _check_failure_streak(self, records: Iterable[Record]) -> None:
        """Abort on a streak of retryable errors, or of identical errors before any success: the cause is systemic."""
        for record in records:
            if not record.error:
                self._has_succeeded, self._failures = True, []
            elif record.retry or not self._has_succeeded:
                self._failures = [*self._failures[1 - _MAX_CONSECUTIVE_FAILURES :], record]
        are_retryable = all(record.retry for record in self._failures)
        if len(self._failures) == _MAX_CONSECUTIVE_FAILURES and (
            are_retryable or len({r.error for r in self._failures}) == 1
        ):
            raise ConsensusError(f"aborted because every row is failing: {self._failures[-1].error}")


def _build_result(indexed: IndexedRecord, record: Record) -> RowResult:
    if not record.error:
        return indexed.row_index, RowState.DONE, encode(record.to_dict())
    if "line" not in record.meta:
        file, line = indexed.location
        record = replace(
            record, error=f"{file} line {line}: {record.error}".lstrip(), meta=record.meta | Meta(line=line)
        )
    return indexed.row_index, RowState.RETRY if record.retry else RowState.FAILED, encode(record.to_dict())
