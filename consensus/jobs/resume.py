"""Finds the journal rows that are stale under the current settings."""

import logging
from collections.abc import Iterator

import numpy as np

from consensus.core.errors import ConsensusError
from consensus.core.records import Record, decode
from consensus.data.record_parser import deserialize_record
from consensus.jobs.dataset import Dataset, IndexedRecord
from consensus.jobs.executor import Task
from consensus.jobs.journal import OVERWRITE_HINT, Journal, format_differences
from consensus.pipeline.provenance import GENERATION_FIELDS, find_stale_fields, read_provenance
from consensus.stats.numerics import BoolArray

logger = logging.getLogger("consensus")


def find_stale_rows(task: Task, dataset: Dataset, journal: Journal, completed_mask: BoolArray) -> BoolArray:
    """Return a mask of the completed rows that need rescoring. Raises if a row's sampling settings differ."""
    stale_mask = np.zeros(len(completed_mask), np.bool_)
    for input_record, (row, stored) in zip(
        dataset.scan_records(completed_mask), _read_stored_records(journal, completed_mask), strict=True
    ):
        actual, expected = (
            read_provenance(stored.stored_meta, stored.confidence_by),
            task.predict_provenance(input_record),
        )
        stale_fields = [
            name for name in find_stale_fields(actual, expected) if name != "backend"
        ]  # A worker may have resolved `auto`.
        # User-supplied samples are only truncated to k, so a different k requires no sampling.
        if sampling_fields := [
            name for name in stale_fields if name in GENERATION_FIELDS and (name != "k" or stored.sampled_by)
        ]:
            raise ConsensusError(
                f"{journal.output} was begun with other settings "
                f"({format_differences(sampling_fields, actual, expected)}); {OVERWRITE_HINT}"
            )
        stale_mask[row] = bool(stale_fields)
    if stale_mask.any():
        logger.warning(f"{stale_mask.sum():,} completed rows keep their samples and are scored or graded again")
    return stale_mask


class ResumingReader:
    """Reads a job's rows from the input, except stale rows, which come from the journal to keep their samples."""

    def __init__(self, dataset: Dataset, journal: Journal, stale_mask: BoolArray) -> None:
        self._dataset, self._journal, self._stale_mask = dataset, journal, stale_mask

    def scan_records(self, selected_mask: BoolArray) -> Iterator[Record]:
        yield from self._dataset.scan_records(selected_mask & ~self._stale_mask)
        yield from (record for _, record in _read_stored_records(self._journal, selected_mask & self._stale_mask))

    def read_records(self, selected_mask: BoolArray) -> Iterator[IndexedRecord]:
        stored = _read_stored_records(self._journal, selected_mask & self._stale_mask)
        for indexed in self._dataset.read_records(selected_mask):
            yield indexed._replace(record=next(stored)[1]) if self._stale_mask[indexed.row_index] else indexed


def _read_stored_records(journal: Journal, row_mask: BoolArray) -> Iterator[tuple[int, Record]]:
    results = journal.iter_results() if row_mask.any() else ()
    return ((row, deserialize_record(decode(line))) for row, _, line in results if row_mask[row])
