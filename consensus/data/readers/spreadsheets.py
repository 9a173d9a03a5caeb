"""Read rows from the data sheet of an XLSX, XLS or ODS workbook."""

from collections.abc import Collection, Iterator
from typing import IO, Any

from consensus.core.errors import ConsensusError, summarize_error
from consensus.data.cells import normalize_header, parse_text
from consensus.data.readers.cell_formats import format_cells
from consensus.data.readers.delimited import MAX_HEADER_ROWS, RawRow, find_header_row, read_grid_rows

type Grid = list[list[Any]]

MAX_CELLS = 50_000_000


def read_workbook_rows(
    stream: IO[bytes], known_headers: Collection[str], numeric_headers: Collection[str]
) -> Iterator[RawRow]:
    """Read the data sheet. Cells of known columns not in `numeric_headers` are read as their display text."""
    name, grid = _select_sheet(_read_visible_sheets(stream), known_headers)
    header_index, header = find_header_row(grid[:MAX_HEADER_ROWS], known_headers)
    text_columns = [
        column
        for column, cell in enumerate(header)
        if normalize_header(cell) in set(known_headers) - set(numeric_headers)
    ]
    rows = range(header_index + 1, len(grid))
    values = {(row, column): grid[row][column] for row in rows for column in text_columns}
    if values := {cell_index: value for cell_index, value in values.items() if not isinstance(value, str)}:
        for (row, column), text in format_cells(stream, name, values).items():
            if (
                text.casefold() != parse_text(grid[row][column], "a cell").casefold()
            ):  # An unformatted 2 may be an index.
                grid[row][column] = text
    # Workbooks store all numbers as floats.
    lines = ([int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row] for row in grid)
    return read_grid_rows(enumerate(lines, 1), known_headers)


def _read_visible_sheets(stream: IO[bytes]) -> dict[str, Grid]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    sheets = {}
    try:
        workbook = CalamineWorkbook.from_filelike(stream)
        for metadata in workbook.sheets_metadata:
            if metadata.visible == SheetVisibleEnum.Visible and metadata.typ == SheetTypeEnum.WorkSheet:
                sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
                last_row, last_column = sheet.end or (0, 0)
                if (last_row + 1) * (last_column + 1) > MAX_CELLS:
                    raise ConsensusError(f"the sheet {metadata.name} spans more than the limit of {MAX_CELLS:,} cells")
                sheets[metadata.name] = sheet.to_python(skip_empty_area=False)
    except CalamineError as error:
        raise ConsensusError(f"the content is not a workbook ({summarize_error(error)})") from error
    return sheets


def _select_sheet(sheets: dict[str, Grid], known_headers: Collection[str]) -> tuple[str, Grid]:
    """Return the only sheet with a known column, or the first sheet if none has one."""

    def rank_sheet(grid: Grid) -> int:
        """Rank a sheet from 0 to 2. A glossary sheet, which lists the column names vertically, ranks below data."""
        header_index, header = find_header_row(grid[:MAX_HEADER_ROWS], known_headers)
        matched_headers = {normalize_header(cell) for cell in header} & set(known_headers) - {"id"}
        if not matched_headers or not any(map(any, grid[header_index + 1 :])):
            return int(bool(matched_headers))
        is_first = all(sum(cell != "" for cell in row) <= 1 for row in grid[:header_index])
        return 2 if is_first or len(matched_headers) > 1 else 1

    ranks = {name: rank_sheet(grid) for name, grid in sheets.items()}
    best_names = [name for name in sheets if ranks[name] == max(ranks.values())]
    if len(best_names) > 1 and ranks[best_names[0]]:
        raise ConsensusError(
            f"the sheets {', '.join(best_names)} all contain data; save one of them as a separate file"
        )
    return (best_names[0], sheets[best_names[0]]) if best_names else ("", [])
