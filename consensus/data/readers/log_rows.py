"""Convert any row to input fields. Its headers decide which adapters run, so a plain row costs one cache lookup."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from consensus.core.config import Settings
from consensus.core.errors import RowError
from consensus.core.records import is_scored
from consensus.data.adapters import object_cells, row_layouts
from consensus.data.adapters.chat import expect_schema
from consensus.data.cells import index_cells, is_missing, normalize_key, resolve_path
from consensus.data.columns import RESPONSE_COLUMN
from consensus.data.readers.chat_logs import LOG_COLUMNS, unpack_log

_RESPONSE_BODY_HEADERS = frozenset({"object", "done", "custom_id"})
"""A row with one of these may be a response body, to which the request's fields were added."""
_OBJECT_FIELDS = (
    ("question", ["question"], object_cells.convert_question),
    ("second_samples", ["secondsamples"], object_cells.convert_samples),
    ("answer", ["answer"], object_cells.convert_answer),
    ("samples", ["samples"], object_cells.convert_samples),
    ("context", ["context", "contexts", "retrievedcontext", "retrievedcontexts"], object_cells.convert_context),
)
_NOT_FOUND = object()


class _RowPlan(NamedTuple):
    is_log: bool
    convert_layout: row_layouts.RowConverter | None
    renamed_headers: Mapping[str, str]
    """Maps a header such as `Response` to the name under which it is read."""
    cell_converters: Mapping[str, object_cells.CellConverter]


class RowFlattener:
    def __init__(self, settings: Settings) -> None:
        self._column = tuple((settings.column or {}).items())
        self._paths = [header for _, header in self._column if "." in header]
        self._has_answer_is = settings.answer_is is not None

    def __call__(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """Flatten a logged row and add a cell for each dotted path. An unusable reply is stored as a `RowError`."""
        if is_scored(row):
            return row
        plan = _plan_row(tuple(row), self._column, self._has_answer_is)
        flat_row: dict[str, Any] = {}
        try:
            changes = self._convert_cells(row, plan)
            if not (changes or plan.is_log or plan.convert_layout):
                return row
            flat_row = _copy_row(row)
            flat_row |= changes
            for header, name in plan.renamed_headers.items():
                flat_row[name] = flat_row.pop(header)
            with expect_schema("a logged request and response"):
                if plan.convert_layout:
                    _set_fields(flat_row, plan.convert_layout(index_cells(row)))
                unpack_log(flat_row)
        except RowError as error:
            flat_row = flat_row or _copy_row(row)
            answer_header = dict(self._column).get("answer", "answer")
            if normalize_key(answer_header) == RESPONSE_COLUMN or is_missing(flat_row.get(answer_header)):
                if not (is_missing(response := flat_row.get(RESPONSE_COLUMN)) or isinstance(response, RowError)):
                    flat_row.setdefault("completion", response)
                flat_row[RESPONSE_COLUMN] = error
            if plan.convert_layout or "request" in flat_row:  # The row fails, and not the file for lack of a question.
                flat_row.setdefault("messages", None)
        return flat_row

    def _convert_cells(self, row: Mapping[str, Any], plan: _RowPlan) -> dict[str, Any]:
        changes = {}
        for path in self._paths:
            if path not in row and (value := resolve_path(row, path.split("."), _NOT_FOUND)) is not _NOT_FOUND:
                changes[path] = value
        for header, convert in plan.cell_converters.items():
            cell = changes.get(header, row.get(header))
            if (converted := convert(cell)) is not cell:
                changes[header] = converted
        return changes


@lru_cache(maxsize=256)
def _plan_row(headers: tuple[str, ...], column: tuple[tuple[str, str], ...], has_answer_is: bool) -> _RowPlan:
    header_by_field, header_by_key = dict(column), {normalize_key(header): header for header in headers}
    cell_converters = {}
    for field, keys, convert in _OBJECT_FIELDS:
        if mapped_header := header_by_field.get(field):
            cell_converters[header_by_key.get(normalize_key(mapped_header), mapped_header)] = convert
        else:
            cell_converters |= {header_by_key[key]: convert for key in keys if key in header_by_key}
    log_columns = LOG_COLUMNS & header_by_key.keys()
    return _RowPlan(
        bool(log_columns) or not _RESPONSE_BODY_HEADERS.isdisjoint(headers),
        row_layouts.find_converter(
            header_by_key,
            is_question_mapped=bool(header_by_field.keys() & {"question", "messages"}),
            is_answer_resolved=has_answer_is or bool(header_by_field.keys() & {"answer", "answers"}),
        ),
        {header_by_key[name]: name for name in log_columns if name not in headers},
        {header: convert for header, convert in cell_converters.items() if normalize_key(header) != RESPONSE_COLUMN},
    )


def _copy_row(row: Mapping[str, Any]) -> dict[str, Any]:
    return type(row)(row) if isinstance(row, dict) else dict(row)


def _set_fields(row: dict[str, Any], fields: Mapping[str, Any]) -> None:
    """Set each field under the header that the row has for it. An `answer` that became the response is removed."""
    header_by_key = {normalize_key(header): header for header in row}
    row |= {header_by_key.get(name, name): value for name, value in fields.items()}
    if fields.get("answer", _NOT_FOUND) is None:
        del row[header_by_key["answer"]]
