"""Read delimited text and cell grids, detecting the delimiter and skipping title rows and blank rows."""

import csv
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from itertools import count as count_from
from typing import Any, NamedTuple

from consensus.core.errors import ConsensusError
from consensus.data.cells import TableRow, normalize_header

MAX_HEADER_ROWS = 30
"""Number of leading rows that are searched for the header."""
_DELIMITERS = ",;\t|"
_SINGLE_COLUMN_DELIMITER = "\x1f"

MAX_LINE_LENGTH = 128_000_000
"""Maximum number of characters in a line or cell of any file.

A record of the proxy's log may contain a 32 MiB tool result three times: as `content`, `parts` and `context`.
"""

csv.field_size_limit(MAX_LINE_LENGTH)


class RawRow(NamedTuple):
    line: int
    cells: dict[str, Any]
    error: str | None = None


def detect_delimiter(head: Sequence[str], known_headers: Collection[str]) -> tuple[str, bool]:
    """Return the delimiter that yields the best header, and whether that header has a known column."""
    header_by_delimiter = {
        candidate: find_header_row(list(csv.reader(head, delimiter=candidate)), known_headers)
        for candidate in _DELIMITERS
    }
    best_delimiter = max(
        _DELIMITERS,
        key=lambda candidate: (
            _count_known_headers(header_by_delimiter[candidate][1], known_headers),
            len(header_by_delimiter[candidate][1]),
        ),
    )
    header_index, header = header_by_delimiter[best_delimiter]
    preceding_lines = [line.strip() for line in head[:header_index] if line.strip()]
    # A plain text line may be just "Question", or contain "context" between two commas.
    is_plain_text = "".join(header).rstrip().endswith("?") or (
        bool(preceding_lines) and _count_known_headers(header, known_headers) == 1 and best_delimiter != "\t"
    )
    # A single-column file has no delimiter, so a question may contain unquoted commas.
    return best_delimiter if len(header) > 1 else _SINGLE_COLUMN_DELIMITER, _count_known_headers(
        header, known_headers
    ) > 0 and not is_plain_text


def read_delimited_rows(lines: Iterator[str], delimiter: str, known_headers: Collection[str]) -> Iterator[RawRow]:
    return read_grid_rows(_parse_lines(lines, delimiter), known_headers)


def read_grid_rows(grid: Iterable[tuple[int, Sequence[Any]]], known_headers: Collection[str]) -> Iterator[RawRow]:
    """Yield rows from (line number, cells) pairs. Empty cells become None."""
    lines = iter(grid)
    leading_rows = list(islice(lines, MAX_HEADER_ROWS))
    header_index, header = find_header_row([cells for _, cells in leading_rows], known_headers)
    names = _deduplicate_headers(header, known_headers)
    if sum(str(cells[0]).rstrip().endswith("?") for _, cells in leading_rows[:header_index] if cells) > (
        len(names) > 1
    ):
        raise ConsensusError(
            f"the header was detected at line {leading_rows[header_index][0]}, below some questions; "
            "move the header to line 1"
        )
    for line, cells in chain(leading_rows[header_index + 1 :], lines):
        if any(map(_has_content, cells)) and cells != header and list(cells) != ["```"]:
            yield _build_row(line, names, cells)


def _deduplicate_headers(header: Sequence[Any], known_headers: Collection[str]) -> list[str]:
    """Return unique column names. Duplicate unknown headers get a numeric suffix; duplicate known ones are an error."""
    raw_names = [str(cell).strip() for cell in header]
    for key, count in Counter(map(normalize_header, raw_names)).items():
        if count > 1 and key in known_headers:
            raise ConsensusError(f"the header has {count} columns named {key!r}")
    names, used_names, last_suffixes = [], set(raw_names), dict[str, int]()
    for name in raw_names:
        if name and name in last_suffixes:
            last_suffixes[name] = next(
                number for number in count_from(last_suffixes[name] + 1) if f"{name}_{number}" not in used_names
            )
        names.append(f"{name}_{last_suffixes[name]}" if last_suffixes.setdefault(name, 1) > 1 else name)
    return names


def _build_row(line: int, names: Sequence[str], cells: Sequence[Any]) -> RawRow:
    cell_by_name = {
        name or f"column_{position}": cell if cell != "" else None
        for position, (name, cell) in enumerate(zip(names, cells, strict=False), 1)
        if name or _has_content(cell)
    }
    if any(map(_has_content, cells[len(names) :])):
        reason = f"expected {len(names)} cells, got {len(cells)} cells; quote each cell that contains the delimiter"
        return RawRow(line, cell_by_name | {"surplus_cells": list(cells[len(names) :])}, reason)
    return RawRow(
        line, TableRow(dict.fromkeys(filter(None, names)) | cell_by_name if len(cells) < len(names) else cell_by_name)
    )


def _parse_lines(lines: Iterator[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, cells). Quotes that do not enclose a cell are literal, as in: "Emma" was written by whom?"""
    retry_lines, consumed_lines, line_number = deque[str](), list[str](), 1

    def iter_lines() -> Iterator[str]:
        while (line := retry_lines.popleft() if retry_lines else next(lines, None)) is not None:
            consumed_lines.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(iter_lines(), delimiter=delimiter, strict=True, skipinitialspace=True):
                yield line_number, cells
                line_number += len(consumed_lines)
                consumed_lines.clear()
            return
        except csv.Error as error:
            # TSV is often written unquoted. With other delimiters, the end of a multiline cell is ambiguous.
            if len(consumed_lines) > 1 and delimiter != "\t":
                raise ConsensusError(f"line {line_number} opens a quote that is not closed") from error
            yield line_number, consumed_lines[0].rstrip("\r\n").split(delimiter)
            retry_lines.extendleft(reversed(consumed_lines[1:]))
            line_number += 1
            consumed_lines.clear()


def find_header_row(rows: Sequence[Sequence[Any]], known_headers: Collection[str]) -> tuple[int, Sequence[Any]]:
    """Return the index and cells of the first row with the most known headers, or else of the first widest row."""
    ranks = [(_count_known_headers(row, known_headers), sum(map(_has_content, row))) for row in rows]
    if any(known_count for known_count, _ in ranks):
        ranks = [(known_count, min(width, 2)) for known_count, width in ranks]
    header_index = ranks.index(max(ranks)) if ranks else 0
    return header_index, rows[header_index] if rows else []


def _count_known_headers(row: Sequence[Any], known_headers: Collection[str]) -> int:
    return len(
        {normalize_header(cell) for cell in row if isinstance(cell, str) and len(cell) < 200} & set(known_headers)
    )


def _has_content(cell: Any) -> bool:
    return cell is not None and not (isinstance(cell, str) and not cell.strip())
