"""Stream records to JSON Lines, CSV or Parquet files."""

import csv
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import batched, chain
from pathlib import Path
from typing import Any

import msgspec

from consensus.core.errors import ConsensusError
from consensus.core.records import FIELDS, Record
from consensus.data import serialization

LineFactory = Callable[[], Iterable[bytes]]
"""Returns the records as JSON lines. Tabular writers call it twice, first to infer the columns."""


def get_writer(output: Path) -> Callable[[Path, LineFactory], None]:
    writers = {".jsonl": _write_jsonl, ".ndjson": _write_jsonl, ".csv": _write_csv, ".parquet": _write_parquet}
    if output.suffix.casefold() not in writers:
        raise ConsensusError(f"the output {output} must end in .jsonl, .parquet or .csv")
    return writers[output.suffix.casefold()]


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary file that atomically replaces `path`, with the mode and group of an existing `path`."""
    temporary_path, path_exists = path.with_name(f".{path.name}.draft"), path.exists()
    try:
        if path_exists:
            temporary_path.unlink(missing_ok=True)
            temporary_path.touch(0o600)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if path_exists:
            _copy_permissions(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_permissions(source: Path, target: Path) -> None:
    status = source.stat()
    mode = stat.S_IMODE(status.st_mode)
    if status.st_gid != target.stat().st_gid:
        try:
            os.chown(target, -1, status.st_gid)
        except PermissionError:  # The group bits would apply to another group.
            mode &= ~stat.S_IRWXG
    if mode != stat.S_IMODE(target.stat().st_mode):
        target.chmod(mode)


def write_table(path: Path, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a CSV file, escaping each string against formula injection."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(
            [serialization.escape_formula(cell) if isinstance(cell, str) else cell for cell in row]
            for row in chain([header], rows)
        )


def _write_jsonl(path: Path, iter_lines: LineFactory) -> None:
    with path.open("wb") as file:
        file.writelines(iter_lines())


def _write_csv(path: Path, iter_lines: LineFactory) -> None:
    names = _sort_columns({name: None for line in iter_lines() for name in msgspec.json.decode(line)})
    # Excel requires a byte order mark to detect UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, [serialization.escape_formula(name) for name in names])
        writer.writeheader()
        writer.writerows(serialization.to_csv_row(msgspec.json.decode(line)) for line in iter_lines())


def _write_parquet(path: Path, iter_lines: LineFactory) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    value_types: dict[str, set[Any]] = {}
    for line in iter_lines():
        for name, value in msgspec.json.decode(line).items():
            seen_types = value_types.setdefault(name, set())
            if value is not None and len(seen_types) < 2 and not (name in _SCORE_FIELDS and not value):
                seen_types.add(
                    tuple(value) if name in _SCORE_FIELDS else type(value) if not _exceeds_int64(value) else object
                )
    types = {name: _infer_arrow_type(pa, name, value_types[name]) for name in _sort_columns(value_types)}
    json_columns = [name for name, arrow_type in types.items() if arrow_type is None]
    schema = pa.schema({name: arrow_type or pa.string() for name, arrow_type in types.items()})
    rows = (
        serialization.to_parquet_row(_nullify_empty_scores(msgspec.json.decode(line)), json_columns)
        for line in iter_lines()
    )
    with parquet.ParquetWriter(path, schema) as writer:
        for batch in batched(rows, 4096, strict=False):
            writer.write_table(pa.Table.from_pylist(batch, schema))


_SCORE_FIELDS = ("entropy", "confidence_by")


def _infer_arrow_type(pa: Any, name: str, value_types: set[Any]) -> Any:
    """Return the column's Arrow type, or None if its values must be encoded as JSON to be lossless."""
    string_list, float_list = pa.list_(pa.string()), pa.list_(pa.float64())
    fixed_types = dict.fromkeys(("choices", "answers", "samples", "second_samples", "sample_replies"), string_list) | {
        **dict.fromkeys(("answer_logprobs", "choice_probs", "entailment"), float_list),
        "sample_logprobs": pa.list_(float_list),
        "clusters": pa.list_(pa.int64()),
        "confidence": pa.float64(),
        "correct": pa.bool_(),
    }
    if name in fixed_types:
        return fixed_types[name]
    if len(value_types) > 1:
        return None
    value_type = next(iter(value_types), str)
    if isinstance(value_type, tuple):
        return pa.struct(dict.fromkeys(value_type, pa.float64()))
    return {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}.get(value_type)


def _exceeds_int64(value: Any) -> bool:
    return isinstance(value, int) and abs(value) >= 2**63


def _nullify_empty_scores(record: dict[str, Any]) -> dict[str, Any]:
    return record | {name: None for name in _SCORE_FIELDS if not record[name]}


def _sort_columns(names: Iterable[str]) -> list[str]:
    """Sort `Record` fields in declaration order, followed by the user's columns."""
    record_fields = Record.__struct_fields__
    return sorted(names, key=lambda name: record_fields.index(name) if name in FIELDS else len(record_fields))
