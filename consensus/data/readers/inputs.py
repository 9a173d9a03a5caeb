"""Open the input of a scoring or grading job."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from consensus.core.config import Settings
from consensus.data.columns import FIELD_ALIASES, INPUT_FIELDS
from consensus.data.readers.delimited import RawRow
from consensus.data.readers.files import RowReader
from consensus.data.readers.row_groups import RowGrouper, is_grouping_enabled


class _GroupingReader(RowReader):
    _grouper: RowGrouper | None = None

    def __iter__(self) -> Iterator[tuple[str, RawRow]]:
        self._grouper = self._grouper or RowGrouper(super().__iter__, self.name)
        return iter(self._grouper)


def open_input(path: str | Path, settings: Settings) -> RowReader:
    mapped_headers = (settings.column or {}).values()
    known_headers = [
        *INPUT_FIELDS,
        *chain(*FIELD_ALIASES.values()),
        "confidence",
        *mapped_headers,
        *(header.partition(".")[0] for header in mapped_headers),
    ]
    reader_class = _GroupingReader if is_grouping_enabled(settings) else RowReader
    return reader_class(path, known_headers, settings.encoding, ["confidence"], settings.split)
