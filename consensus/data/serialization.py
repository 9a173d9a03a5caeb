"""Lossless serialization of records to and from flat table rows.

Values that a cell cannot represent are encoded as JSON. `meta.json_cells` lists the user columns encoded this way,
so that the number 7 and the string "7" round-trip with their types.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

from consensus.core.records import FIELDS, decode, encode
from consensus.data.cells import TableRow, is_missing, parse_bool, parse_decimal, parse_structure, parse_text

TEXT_FIELDS = frozenset(
    {"id", "question", "context", "answer", "answer_reply", "verbalized_reply", "vote", "decision", "error"}
)
_BOOL_FIELDS = frozenset({"refused", "correct", "vote_correct"})
_SCORE_FIELDS = ("confidence_by", "entropy")
_LIST_FIELDS = ("choices", "answers", "samples", "clusters", "answer_logprobs")
_META_TEXT_KEYS = ("model", "revision", "assessor", "policy")
_ESCAPED_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n", " ", "'")


class TypedTableRow(TableRow):
    """A row of a table with typed columns, such as Parquet."""


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to prevent formula injection, and to distinguish the empty string from null."""
    return f"'{text}" if not text or text.startswith(_ESCAPED_PREFIXES) else text


def to_csv_row(record: Mapping[str, Any]) -> dict[str, str]:
    json_columns = [name for name, value in record.items() if value is not None and not isinstance(value, str)]
    row = to_parquet_row(record, json_columns)
    return {
        escape_formula(name): row[name] if name in json_columns else escape_formula(row[name])
        for name in row
        if row[name] is not None
    }


def to_parquet_row(record: Mapping[str, Any], json_columns: Collection[str]) -> dict[str, Any]:
    """Encode `meta` and the `json_columns` as JSON. Other columns retain their types."""
    non_null_columns = [name for name in json_columns if record.get(name) is not None]
    user_columns = [name for name in non_null_columns if name not in FIELDS]
    row = {**record, "meta": record["meta"] | {"json_cells": user_columns} if user_columns else record["meta"]}
    return row | {name: encode(row[name]).decode() for name in {*non_null_columns, "meta"}}


def flatten_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten `record` into a data frame row with one column per score."""
    row = {name: value for name, value in record.items() if name not in _SCORE_FIELDS}
    scores = {f"{name}.{key}": value for name in _SCORE_FIELDS for key, value in record.get(name, {}).items()}
    return row | scores | ({"meta": encode(record["meta"]).decode()} if "meta" in record else {})


def restore_record(row: dict[str, Any]) -> dict[str, Any]:
    """Deserialize a record from a CSV, Parquet or data frame row. Rows that are not records are returned unchanged."""
    meta = row.get("meta")
    if (meta is None and "meta.format" not in row) or ("refused" not in row and "confidence_by" not in row):
        return row
    if type(row) is dict and _is_native_record(row):
        return row
    if isinstance(meta, str) and meta.startswith('{"format":') and _is_csv_encoded(row):
        row = {_unescape_cell(name): _unescape_cell(cell) for name, cell in row.items()}
    record = _nest_columns(row)
    meta = _drop_nulls(parse_structure(record.pop("meta", None)))
    if not isinstance(meta, dict) or not isinstance(meta.get("format"), int | float) or meta["format"] % 1:
        return row
    meta["format"] = int(meta["format"])
    if isinstance(meta.get("sampling"), dict):
        meta["sampling"].setdefault("revision", None)
    json_columns = meta.pop("json_cells", ())
    record = {name: _parse_cell(name, cell, json_columns) for name, cell in record.items()}
    fields = {name: value for name, value in record.items() if value is not None or name not in FIELDS}
    return {"entropy": {}, "confidence_by": {}} | fields | {"meta": meta}


def _is_native_record(row: Mapping[str, Any]) -> bool:
    meta = row.get("meta")
    return (
        isinstance(meta, dict)
        and None not in meta.values()
        and isinstance(row.get("confidence_by"), dict)
        and all(isinstance(row.get(name), str | None) for name in TEXT_FIELDS)
    )


def _is_csv_encoded(row: Mapping[str, Any]) -> bool:
    """Return whether `row` has escaped strings and JSON lists, as CSV output does even after conversion by pandas."""
    lists = [cell for name in _LIST_FIELDS if not is_missing(cell := row.get(name))]
    if not lists and isinstance(row, TypedTableRow):
        return False
    try:
        return all(isinstance(cell, str) and decode(cell) is not None for cell in (row.get("confidence_by"), *lists))
    except ValueError:
        return False


def _nest_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    """Rebuild nested objects from dotted columns such as `meta.sampling.k`."""
    record: dict[str, Any] = {}
    for header, cell in row.items():
        name, *path = str(header).split(".")
        if not path or name not in ("meta", *_SCORE_FIELDS) or row.get(name) is not None:
            record[header] = record.get(header, cell)
        elif not is_missing(cell):
            parent = record[name] = record.get(name) or {}
            for key in path[:-1]:
                parent = parent.setdefault(key, {})
            parent[path[-1]] = (
                _parse_literal(cell) if isinstance(cell, str) and path[-1] not in _META_TEXT_KEYS else cell
            )
    return record


def _drop_nulls(value: Any) -> Any:
    """Recursively drop null values, which a columnar format adds for keys that occur only in other rows."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _drop_nulls(part) for key, part in value.items() if not is_missing(part) or key == "revision"}
    if isinstance(value, list):
        return list(map(_drop_nulls, value))
    return value


def _unescape_cell(cell: Any) -> Any:
    return cell.removeprefix("'") if isinstance(cell, str) else cell


def _parse_cell(name: str, cell: Any, json_columns: Collection[str]) -> Any:
    """Parse a cell, accepting the changes that spreadsheets make on save: TRUE, decimal commas and numeric ids."""
    if name not in FIELDS and name not in json_columns:
        return cell
    if is_missing(cell):
        return None
    if name in TEXT_FIELDS:
        return parse_text(cell, name)
    if name in _BOOL_FIELDS:
        return parse_bool(cell, name)
    if name == "confidence":
        return None if math.isnan(number := parse_decimal(cell, name)) else number
    value = _parse_literal(cell) if isinstance(cell, str) else cell
    return value if name in json_columns or name == "confidence_by" else _drop_nulls(value)


def _parse_literal(cell: str) -> Any:
    parsed = parse_structure(f"[{cell}]")
    return parsed[0] if isinstance(parsed, list) and len(parsed) == 1 else cell
