"""Render workbook numbers and dates with their cell formats: 71% and 02134 instead of 0.71 and 2134."""

import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import IO, Any
from xml.etree import ElementTree
from zipfile import ZipFile, is_zipfile

type CellIndex = tuple[int, int]
"""Zero-based row and column indices."""

_ODS_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def format_cells(stream: IO[bytes], sheet_name: str, values: dict[CellIndex, Any]) -> dict[CellIndex, str]:
    if not is_zipfile(stream):
        format_codes = _read_xls_formats(stream, sheet_name, values)
    elif "content.xml" in (archive := ZipFile(stream)).namelist():
        texts = dict(_read_ods_texts(archive, sheet_name, values))
        return {cell_index: _disambiguate_text(texts.get(cell_index), value) for cell_index, value in values.items()}
    else:
        format_codes = _read_xlsx_formats(stream, sheet_name, values)
    format_cell = _make_cell_formatter()
    return {
        cell_index: _disambiguate_text(format_cell(value, format_codes.get(cell_index)), value)
        for cell_index, value in values.items()
    }


def _disambiguate_text(text: str | None, value: Any) -> str:
    """Return `text`, or a canonical form of `value` if `text` is empty or a locale-dependent date such as 3/4/21."""
    if isinstance(value, bool):
        return str(value).upper()
    if text and not (isinstance(value, date) and re.match(r"\d\d?([./-])\d\d?\1\d", text)):
        return text
    if isinstance(value, float):  # Spreadsheets store 15 significant digits.
        return format(Decimal(f"{value:.15g}"), "f")
    return str(value).removesuffix(" 00:00:00")


def _make_cell_formatter() -> Callable[[Any, str | None], str | None]:
    import ironcalc
    from openpyxl.utils.datetime import to_excel

    workbook = ironcalc.create("scratch", "en", "UTC")
    style = workbook.get_cell_style(0, 1, 1)

    def format_cell(value: Any, format_code: str | None) -> str | None:
        if not format_code or format_code.casefold() in ("general", "@") or isinstance(value, bool):
            return None
        if isinstance(value, date | datetime | time | timedelta):
            # Strip the locale tag, which ironcalc does not support, and use four-digit years.
            format_code = re.sub(r"(?i)(?<!y)yy(?!y)", "yyyy", re.sub(r"\[\$-[^\]]*\]|;@", "", format_code))
            value = to_excel(value) + 1e-9  # ironcalc truncates seconds instead of rounding them.
        elif fraction_match := re.search(r"\?/(\?+)", format_code):
            integer_part, fractional_part = divmod(
                Fraction(abs(value)).limit_denominator(10 ** len(fraction_match[1]) - 1), 1
            )
            digits = " ".join(str(term) for term in (integer_part, fractional_part) if term) or "0"
            return f"-{digits}" if value < 0 else digits
        workbook.update_cell_with_number(0, 1, 1, value)
        workbook.set_cell_style(0, 1, 1, style | {"num_fmt": format_code})
        text = " ".join(workbook.get_formatted_cell_value(0, 1, 1).split())
        return None if re.fullmatch(r"#[A-Z/0]+!", text) else str(text)

    return format_cell


def _read_xlsx_formats(
    stream: IO[bytes], sheet_name: str, requested_cells: dict[CellIndex, Any]
) -> dict[CellIndex, str]:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # openpyxl warns about features that it cannot write back.
        rows = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)[sheet_name].iter_rows(
            1, max(row for row, _ in requested_cells) + 1, 1, max(column for _, column in requested_cells) + 1
        )
        return {
            (row, column): cell.number_format
            for row, cells in enumerate(rows)
            for column, cell in enumerate(cells)
            if (row, column) in requested_cells
        }


def _read_xls_formats(
    stream: IO[bytes], sheet_name: str, requested_cells: dict[CellIndex, Any]
) -> dict[CellIndex, str]:
    import xlrd

    stream.seek(0)
    workbook = xlrd.open_workbook(file_contents=stream.read(), formatting_info=True, logfile=io.StringIO())
    get_style_index = workbook.sheet_by_name(sheet_name).cell_xf_index
    return {
        cell_index: workbook.format_map[workbook.xf_list[get_style_index(*cell_index)].format_key].format_str
        for cell_index in requested_cells
    }


def _read_ods_texts(
    archive: ZipFile, sheet_name: str, requested_cells: dict[CellIndex, Any]
) -> Iterator[tuple[CellIndex, str]]:
    """Yield the display text that ODS stores with each cell, expanding repeated rows and columns."""

    def expand_repeats(elements: Iterable[ElementTree.Element], axis: str, end: int) -> Iterator[tuple[int, Any]]:
        start = 0
        for element in elements:
            stop = start + int(element.get(f"{_ODS_NAMESPACE}number-{axis}-repeated", 1))
            yield from ((index, element) for index in range(start, min(stop, end)))
            start = stop

    height, width = (max(indices) + 1 for indices in zip(*requested_cells, strict=True))
    tables = ElementTree.fromstring(archive.read("content.xml")).iter(f"{_ODS_NAMESPACE}table")
    table = next(table for table in tables if table.get(f"{_ODS_NAMESPACE}name") == sheet_name)
    for row, cells in expand_repeats(table.iter(f"{_ODS_NAMESPACE}table-row"), "rows", height):
        for column, cell in expand_repeats(cells, "columns", width):
            yield (row, column), " ".join("".join(part.itertext()) for part in cell if part.tag.endswith("}p"))
