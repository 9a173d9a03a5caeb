"""Streams a job's input as indexed records, using a few bytes of memory per row."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from consensus.core.config import Settings
from consensus.core.errors import ConsensusError
from consensus.core.records import FORMAT, Meta, Record, compute_digest, mark_failed, replace
from consensus.data.readers.delimited import RawRow
from consensus.data.readers.files import RowReader
from consensus.data.record_parser import (
    RecordParser,
    assign_default_id,
    check_unique_ids,
    compute_content_hash,
    make_row_flattener,
)


class IndexedRecord(NamedTuple):
    row_index: int
    location: tuple[str, int]
    """The file name (empty unless the input is a directory) and the line number."""
    record: Record


def mark_crashed(indexed: IndexedRecord) -> Record:
    return mark_failed(indexed.record, "the process died each time it worked on this row")


class Dataset:
    def __init__(self, source: RowReader, settings: Settings, needs_question: bool = True) -> None:
        self._source, self._flatten_row = source, make_row_flattener(settings)
        headers: dict[str, object] = {}
        hashes = array("Q")
        first_error = None
        for _, row in source:
            hashes.append(compute_digest(row.cells))
            if row.error is None:
                headers |= self._flatten_row(row.cells)
            first_error = first_error or (row.error and f"line {row.line}: {row.error}")
        if not headers:
            raise ConsensusError(
                f"{source.name} has no rows{f' that can be read; {first_error}' if first_error else ''}"
            )
        self.hashes = np.frombuffer(hashes, np.uint64)
        self.headers = list(headers)
        self.layout = RecordParser(self.headers, settings, needs_question)
        self._occurrences: NDArray[np.uint32] = np.zeros(0, np.uint32)

    def __len__(self) -> int:
        return len(self.hashes)

    def scan_records(self, selected_mask: NDArray[np.bool_]) -> Iterator[Record]:
        """Yield the selected records for validation.

        Exhausting the iterator counts the duplicates that default ids depend on, and raises on a duplicate explicit id.
        """
        keys, has_id = array("Q"), bytearray()
        for index, (_, row) in enumerate(self._source):
            record = self._parse_row(row)
            keys.append(compute_digest(record.id) if record.id else compute_content_hash(record))
            has_id.append(bool(record.id))
            if selected_mask[index]:
                yield record if record.id else replace(record, id=f"on line {row.line}")
        self._occurrences = _count_prior_occurrences(np.frombuffer(keys, np.uint64))
        if len(duplicate_indices := np.flatnonzero(np.frombuffer(has_id, np.bool_) & (self._occurrences > 0))):
            duplicate_mask = np.zeros(len(self), np.bool_)
            duplicate_mask[duplicate_indices[:1000]] = True
            check_unique_ids([indexed.record.id for indexed in self.read_records(duplicate_mask)] * 2)

    def read_records(self, selected_mask: NDArray[np.bool_]) -> Iterator[IndexedRecord]:
        remaining_count = int(selected_mask.sum())
        for index, (file, row) in enumerate(self._source if remaining_count else ()):
            if index < len(self) and not selected_mask[index]:
                continue
            if index >= len(self) or compute_digest(row.cells) != int(self.hashes[index]):
                break
            record = self._parse_row(row)
            if not record.id:
                record = assign_default_id(record, compute_content_hash(record), int(self._occurrences[index]))
            yield IndexedRecord(index, (file, row.line), record)
            if not (remaining_count := remaining_count - 1):
                return
        if remaining_count:
            raise ConsensusError(f"{self._source.name} changed while the job was reading it")

    def _parse_row(self, row: RawRow) -> Record:
        if row.error is None:
            return self.layout.parse_row(self._flatten_row(row.cells))
        return mark_failed(Record(id="", question="", extra={"input": row.cells}, meta=Meta(format=FORMAT)), row.error)


def _count_prior_occurrences(keys: NDArray[np.uint64]) -> NDArray[np.uint32]:
    """Return, for each row, the number of earlier rows with the same key."""
    sorted_keys = np.sort(keys)
    duplicate_keys = np.unique(sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]])
    del sorted_keys
    occurrences = np.zeros(len(keys), np.uint32)
    seen = np.zeros(len(duplicate_keys), np.uint32)
    for start in range(0, len(keys) if len(duplicate_keys) else 0, 2**14):
        chunk = keys[start : start + 2**14]
        slots = np.searchsorted(duplicate_keys, chunk).clip(max=len(duplicate_keys) - 1)
        for offset in np.flatnonzero(duplicate_keys[slots] == chunk):
            occurrences[start + offset] = seen[slots[offset]]
            seen[slots[offset]] += 1
    return occurrences
