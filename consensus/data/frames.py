"""Convert rows to and from pandas and Polars data frames. Both libraries are imported lazily."""

from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any, Literal

from consensus.core.errors import ConsensusError
from consensus.core.records import Record
from consensus.data import serialization
from consensus.data.cells import TableRow

FrameLibrary = Literal["pandas", "polars"]


def to_row_dicts(rows: Any) -> list[Mapping[str, Any]]:
    """Convert strings, dicts, records or a data frame to a list of row mappings."""
    if hasattr(rows, "to_dicts"):
        rows = map(_from_frame_row, rows.to_dicts())
    elif hasattr(rows, "itertuples"):
        rows = map(_from_frame_row, rows.astype(object).where(rows.notna(), None).to_dict("records"))
    elif isinstance(rows, Mapping) and rows and all(hasattr(split, "features") for split in rows.values()):
        raise ConsensusError(f"rows must be one split of a DatasetDict, got all of {', '.join(map(str, rows))}")
    elif isinstance(rows, str | Mapping | Record) or hasattr(rows, "model_dump"):
        rows = [rows]
    return [_to_row_dict(row) for row in rows]


def _from_frame_row(row: Mapping[str, Any]) -> TableRow:
    has_lists = any(isinstance(cell, list) or getattr(cell, "ndim", 0) for cell in row.values())
    return serialization.TypedTableRow(row) if has_lists else TableRow(row)


def _to_row_dict(row: Any) -> Mapping[str, Any]:
    if isinstance(row, Record):
        return row.to_dict()
    if isinstance(row, str):
        return {"question": row}
    if hasattr(row, "model_dump"):  # Such as a DeepEval test case.
        row = row.model_dump()
    if not isinstance(row, Mapping):
        raise ConsensusError(f"a row must be a question string or a dict, got {type(row).__name__}")
    return serialization.restore_record(row if isinstance(row, dict) else dict(row))


def to_frame(records: Any, library: FrameLibrary = "pandas") -> Any:
    """Convert records to a data frame with one row per record.

    Each score gets its own column, such as `confidence_by.agreement`. Every function that accepts records also
    accepts the returned frame.

    Args:
        records: `Record` objects, their dicts, or a data frame of records.
        library: The data frame library, `"pandas"` or `"polars"`.

    Returns:
        A `DataFrame` of `library`, in which `meta` is a JSON string.

    Raises:
        ConsensusError: If `library` is unknown or not installed, or a row has an unsupported type.
    """
    return build_frame(map(serialization.flatten_record, to_row_dicts(records)), library)


def build_frame(rows: Iterable[Mapping[str, Any]], library: FrameLibrary) -> Any:
    if library not in ("pandas", "polars"):
        raise ConsensusError(f"library must be 'pandas' or 'polars', got {library!r}")
    try:
        frame_class = import_module(library).DataFrame
    except ImportError as error:
        raise ConsensusError(f"library={library!r} requires the {library} package; install it") from error
    return (
        frame_class(list(rows))
        if library == "pandas"
        else frame_class(list(rows), infer_schema_length=None, strict=False)
    )
