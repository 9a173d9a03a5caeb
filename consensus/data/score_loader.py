"""Load a score table from files, records, dicts, arrays or a data frame."""

import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np

from consensus.core.errors import ABANDONED_STREAM, ConsensusError, RowError, truncate_text
from consensus.core.records import decode, is_scored
from consensus.data.answer_sources import name_models_by_file
from consensus.data.frames import to_row_dicts
from consensus.data.readers.files import RowReader
from consensus.data.readers.splits import ALL_SPLITS
from consensus.data.record_parser import deserialize_record
from consensus.data.score_table import RowMapping, ScoreTable
from consensus.data.score_table_builder import (
    TABLE_FIELDS,
    build_table_from_arrays,
    build_table_from_rows,
    read_labels_by_id,
)

logger = logging.getLogger("consensus")

_RECORD_PREFIX = '{"id":"'


@dataclasses.dataclass(frozen=True)
class ScoreLoader:
    column: Mapping[str, str] | None = None
    scores: Sequence[str] = ()
    labels: Any = None
    encoding: str | None = None
    allow_any_range: bool = False
    """Whether the `confidence` column may be outside [0, 1]."""
    split: str | None = None

    def load_table(self, data: Any, confidence: Any = None, correct: Any = None, name: str = "the input") -> ScoreTable:
        if (data is None) == (confidence is None) or (confidence is None) != (correct is None):
            raise ConsensusError("pass either scored rows, or both confidence= and correct=")
        if data is None:
            return build_table_from_arrays(confidence, correct, self.allow_any_range)
        column = dict(self.column or {})
        if self.labels is not None:  # The `correct` mapping then refers to the labels file.
            column.pop("correct", None)
        name, rows, locations, file_names = self._read_rows(data, name, self.split)
        _validate_records(rows, locations)
        score_table = name_models_by_file(
            build_table_from_rows(name, rows, locations, column, self.scores, self.allow_any_range), file_names
        )
        return score_table if self.labels is None else self._join_labels(score_table)

    def _read_rows(self, data: Any, name: str, split: str | None) -> tuple[str, list[RowMapping], list[str], list[str]]:
        """Return the input name, the rows, their source locations, and their file names (for a directory)."""
        if not isinstance(data, str | Path):
            rows = to_row_dicts(data)
            return name, rows, [f"row {number}" for number in range(1, len(rows) + 1)], []
        column = self.column or {}
        numeric_headers = ["confidence", column.get("confidence", "confidence"), "logit_0", *self.scores]
        known_headers = [*TABLE_FIELDS, "answer", *column.values(), *numeric_headers]
        source = RowReader(data, known_headers, self.encoding, numeric_headers, split)
        rows, locations, file_names, truncated_lines = [], [], [], []
        for file, row in source:
            location, line = f"{file or source.name} line {row.line}", row.cells.get("unread_line")
            if not row.error:
                parsed_rows = [row.cells]
            elif isinstance(line, str) and line.startswith(_RECORD_PREFIX[: len(line)]):
                truncated_lines.append((location, row.error))
                parsed_rows = _recover_appended_record(line)
            else:
                raise ConsensusError(f"{location}: {row.error}")
            rows += parsed_rows
            locations += [location] * len(parsed_rows)
            file_names += [file] * len(parsed_rows)
        if truncated_lines and not (rows and all(map(is_scored, rows))):
            raise ConsensusError(": ".join(truncated_lines[0]))
        if truncated_lines:
            logger.warning(
                f"skipped {len(truncated_lines):,} records that were cut off; the first is at {truncated_lines[0][0]}"
            )
        # No reply was delivered or withheld, so counting these as abstentions would lower the coverage.
        selected_mask = [row.get("error") != ABANDONED_STREAM for row in rows]
        if abandoned_count := selected_mask.count(False):
            logger.info(f"{abandoned_count:,} streams were abandoned by their clients, and are left out")
            rows = list(compress(rows, selected_mask))
            locations, file_names = (list(compress(items, selected_mask)) for items in (locations, file_names))
        if not rows:
            raise ConsensusError(f"{source.name} has no rows")
        return source.name, rows, locations, file_names

    def _join_labels(self, score_table: ScoreTable) -> ScoreTable:
        if score_table.ids is None:
            raise ConsensusError(f"labels are joined by id, so each row of {score_table.name} must have an id")
        name, rows, locations, _ = self._read_rows(self.labels, "the labels", ALL_SPLITS)
        # The review queue escapes ids with a leading apostrophe.
        labels = read_labels_by_id(name, rows, locations, self.column or {})
        labels = {row_id.removeprefix("'"): label for row_id, label in labels.items()} | labels
        joined_labels = np.array([labels.get(row_id, np.nan) for row_id in score_table.ids])
        label_count = int(np.count_nonzero(~np.isnan(joined_labels)))
        answers: dict[str, Any] = {}
        for index in np.flatnonzero(~np.isnan(joined_labels) & ~score_table.failed).tolist():
            row_id, answer = score_table.ids[index], score_table.rows[index].get("answer")
            if answers.setdefault(row_id, answer) != answer:
                raise ConsensusError(
                    f"labels are joined by id, but in {score_table.name} the id {truncate_text(row_id)} has different "
                    "answers; give each row its own id, or a correct column"
                )
        if not label_count:
            raise ConsensusError(f"{name} has no non-blank label whose id is in {score_table.name}")
        logger.info(
            f"{label_count:,} of the {len(score_table):,} rows of {score_table.name} take their label from {name}"
        )
        return dataclasses.replace(
            score_table, correct=np.where(np.isnan(joined_labels), score_table.correct, joined_labels)
        )


def _validate_records(rows: Sequence[RowMapping], locations: Sequence[str]) -> None:
    for row, location in zip(rows, locations, strict=True):
        try:
            _ = is_scored(row) and deserialize_record(row)
        except RowError as error:
            raise ConsensusError(f"{location}: {error}") from None


def _recover_appended_record(line: str) -> list[dict[str, Any]]:
    """Recover the complete record, if any, that was appended to a truncated one on the same line."""
    for start in islice(re.finditer(_RECORD_PREFIX, line), 1, 100):
        with suppress(ValueError):
            if is_scored(row := decode(line[start.start() :])):
                return [row]
    return []
