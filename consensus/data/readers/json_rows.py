"""Read rows from JSON Lines, or from a JSON document in a common table layout."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jiter

from consensus.data.cells import normalize_header, normalize_key
from consensus.data.readers import eval_logs
from consensus.data.readers.delimited import RawRow

_SKIPPED_LINES = ("", "```", "```json", "```jsonl")
"""Lines to skip: blank lines and Markdown code fences."""
_STRUCTURED_FIELDS = ("messages", "context", "choices", "choice_probs", "answer", "answers", "samples", "response")
"""Fields in which a list or dict is the value of one row, and not a column of values."""
_LOG_ROW_KEYS = frozenset({"input", "inputs", "query", "spanid", "spans", "observations"})
"""An object with one of these may be a single row of a log, whose list holds its documents or spans."""


def is_document(lines: Sequence[str], known_headers: Collection[str]) -> bool:
    """Return whether a file that starts with `lines` is a JSON document rather than JSON Lines."""
    first_line, *remaining_lines = [line.strip() for line in lines if line.strip()] or [""]
    return (
        first_line.startswith("[")
        or first_line == "{"
        or (not remaining_lines and _extract_rows(_parse_line(0, first_line).cells, known_headers) is not None)
    )


def read_json_lines(lines: Iterable[str]) -> Iterator[RawRow]:
    return (
        _parse_line(line_number, line)
        for line_number, line in enumerate(lines, 1)
        if line.strip() not in _SKIPPED_LINES
    )


def read_json_document(data: bytes, known_headers: Collection[str]) -> Iterator[RawRow]:
    # Support concatenated pretty-printed objects, as written by jq.
    parts = (
        data.replace(b"\r\n", b"\n").replace(b"\n}\n", b"\n}\0").split(b"\0") if data.lstrip()[:1] == b"{" else [data]
    )
    documents = [jiter.from_json(part) for part in parts if part.strip()]
    document: Any = documents[0] if len(documents) == 1 else documents
    if eval_logs.is_inspect_log(document):
        return eval_logs.read_inspect_samples(document, document.get("samples") or ())
    rows = document if isinstance(document, list) else _extract_rows(document, known_headers)
    return (_to_row(line_number, row) for line_number, row in enumerate([document] if rows is None else rows, 1))


def _extract_rows(document: Mapping[str, Any], known_headers: Collection[str]) -> list[Any] | None:
    """Return the rows of `document` if it is a table, or None if it is a single row."""
    if eval_logs.is_inspect_log(document) or eval_logs.is_lm_eval_summary(document):
        return []
    values = list(document.values())
    known_fields = {
        normalize_header(key): value
        for key, value in document.items()
        if normalize_header(key) in known_headers and key != "id"
    }
    if scalar_values := [value for key, value in known_fields.items() if not _is_structured_field(key)]:
        return _transpose_columns(document) if isinstance(scalar_values[0], list | dict) else None
    if known_fields or not values:
        return None
    if isinstance(document.get("columns"), list) and _is_list_of(document.get("data"), list):  # pandas orient="split".
        return [dict(zip(map(str, document["columns"]), row, strict=False)) for row in document["data"]]
    if _has_uniform_keys(values) and any(
        normalize_header(key) in known_headers for key in values[0]
    ):  # orient="index".
        return [row if "id" in map(normalize_header, row) else {"id": key} | row for key, row in document.items()]
    tables = [value for value in values if isinstance(value, list) and _is_list_of(value[:1], dict)]
    if len(tables) != 1 or "role" in tables[0][0]:
        return None
    has_input_fields = any(normalize_header(key) in known_headers for key in tables[0][0] if key != "id")
    if not has_input_fields and not _LOG_ROW_KEYS.isdisjoint(map(normalize_key, document)):
        return None
    return [row for entry in tables[0] for row in _flatten_squad_entry(entry)]


def _is_structured_field(field: str) -> bool:
    return field in _STRUCTURED_FIELDS or field.endswith(("logprobs", "samples", "contexts", "truths", "options"))


def _transpose_columns(columns: Mapping[str, Any]) -> list[Any] | None:
    """Convert columns to rows. Each column is a list, or a dict keyed by row index as written by pandas."""
    values = list(columns.values())
    if _has_uniform_keys(values):
        return [{name: column[key] for name, column in columns.items()} for key in values[0]]
    if _is_list_of(values, list) and len(set(map(len, values))) == 1:
        return [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]
    return None


def _flatten_squad_entry(entry: Any) -> list[Any]:
    """Flatten a SQuAD article into one row per question. Any other `entry` is a single row."""
    paragraphs: Any = entry.get("paragraphs") if isinstance(entry, dict) else None
    if not _is_list_of(paragraphs, dict) or not all(
        _is_list_of(paragraph.get("qas") or [{}], dict) for paragraph in paragraphs
    ):
        return [entry]
    return [
        {"context": paragraph.get("context")} | question
        for paragraph in paragraphs
        for question in paragraph.get("qas") or ()
    ] or [entry]


def _has_uniform_keys(values: list[Any]) -> bool:
    return _is_list_of(values, dict) and all(value.keys() == values[0].keys() for value in values)


def _is_list_of(values: Any, item_type: type) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, item_type) for value in values)


def _parse_line(line_number: int, line: str) -> RawRow:
    try:
        return _to_row(line_number, jiter.from_json(line.encode()))
    except ValueError as error:
        return RawRow(line_number, {"unread_line": line.strip()}, f"invalid JSON ({str(error).replace('line 1 ', '')})")


def _to_row(line_number: int, value: Any) -> RawRow:
    if isinstance(value, dict):
        return RawRow(line_number, value)
    if isinstance(value, str):
        return RawRow(line_number, {"question": value})
    return RawRow(line_number, {"unread_line": value}, f"a row must be a JSON object, got {type(value).__name__}")
