"""Group rows by a column: categories by value, numbers by quantile, and dates by day, week or month."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import Any, Literal, NamedTuple

import numpy as np

from consensus.core.errors import ConsensusError, RowError
from consensus.data.cells import AmbiguousNumberError, is_missing, make_column_parser, parse_text
from consensus.stats.numerics import IntArray

Period = Literal["day", "week", "month"]

MISSING_GROUP = "(blank)"
MIN_GROUP_SIZE = 30
"""Groups with fewer rows are flagged, because their metrics have high variance."""
MAX_GROUPS = 500
_MAX_DISCRETE_VALUES = 10
_QUANTILE_COUNT = 4
_MONTH_NAME_DATE_FORMATS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_NUMERIC_DATE_PATTERN = re.compile(r"(\d{1,4})[./-](\d{1,2})[./-](\d{1,4})(?:[ ,T].*)?")


class Grouping(NamedTuple):
    rows: dict[str, IntArray]
    """Row indices of each group, in display order."""
    is_temporal: bool = False


def to_group_name(value: Any) -> str:
    """Return a group name that is independent of file format: 3 = 3.0 = "3", true = "TRUE", and NFC = NFD."""
    name = (
        ""
        if is_missing(value)
        else str(value)
        if isinstance(value, list | dict)
        else parse_text(value, "group").strip()
    )
    return (
        name.casefold() if name.casefold() in ("true", "false") else unicodedata.normalize("NFC", name) or MISSING_GROUP
    )


def group_by_name(names: Sequence[str], column: str | None = None) -> dict[str, IntArray]:
    """Return the row indices of each name. If `column` is set, raise an error for more than `MAX_GROUPS` groups."""
    indices_by_name: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        indices_by_name.setdefault(name, []).append(index)
    if column and len(indices_by_name) > MAX_GROUPS:
        raise ConsensusError(
            f"the column {column!r} has {len(indices_by_name):,} different values; the limit is {MAX_GROUPS}"
        )
    return {name: np.array(indices_by_name[name]) for name in sorted(indices_by_name, key=_get_natural_sort_key)}


def group_rows(values: Sequence[Any], column: str, period: Period | None = None) -> Grouping:
    names = [to_group_name(value) for value in values]
    distinct = sorted(set(names) - {MISSING_GROUP})
    if dates := _parse_dates(distinct, column):
        span_days = (max(dates.values()) - min(dates.values())).days
        labels = {
            name: _format_period(day, period or ("month" if span_days > 90 else "week")) for name, day in dates.items()
        }
        return Grouping(group_by_name([labels.get(name, name) for name in names], column), is_temporal=True)
    if len(distinct) > _MAX_DISCRETE_VALUES:
        parse = make_column_parser(values)
        try:
            return Grouping(_group_by_quantile(np.array([parse(value, column) for value in values])))
        except AmbiguousNumberError as error:
            raise ConsensusError(str(error)) from None
        except RowError:
            pass  # The column is categorical.
    return Grouping(group_by_name(names, column))


def _group_by_quantile(numbers: np.ndarray[Any, Any]) -> dict[str, IntArray]:
    valid_mask = ~np.isnan(numbers)
    edges = np.quantile(numbers[valid_mask], np.arange(1, _QUANTILE_COUNT) / _QUANTILE_COUNT, method="lower")
    bins = [
        np.flatnonzero(valid_mask & (np.searchsorted(edges, numbers) == bin_index))
        for bin_index in range(_QUANTILE_COUNT)
    ]
    groups = {f"{numbers[rows].min():.6g} to {numbers[rows].max():.6g}": rows for rows in bins if len(rows)}
    return groups if valid_mask.all() else groups | {MISSING_GROUP: np.flatnonzero(~valid_mask)}


def _parse_dates(names: Sequence[str], column: str) -> dict[str, date]:
    """Parse `names` as dates, or return {} if any is not a date. The day/month order is inferred from all names."""
    for date_format in _MONTH_NAME_DATE_FORMATS:
        with suppress(ValueError):
            return {name: datetime.strptime(re.sub(r"[\s,.-]+", " ", name), date_format).date() for name in names}
    if not all(_NUMERIC_DATE_PATTERN.fullmatch(name) for name in names):
        return {}
    with suppress(ValueError):
        return {name: datetime.fromisoformat(name).date() for name in names}
    parts = {name: re.split(r"\D", name)[:3] for name in names}
    candidates = []
    for year, month, day in ((0, 1, 2), (2, 1, 0), (2, 0, 1)):
        with suppress(ValueError):
            if all(len(part[year]) == 4 for part in parts.values()):
                candidates.append({name: date(int(p[year]), int(p[month]), int(p[day])) for name, p in parts.items()})
    if len(candidates) == 2 and candidates[0] != candidates[1] and "." not in names[0][:3]:
        raise ConsensusError(
            f"dates in {column!r} such as {names[0]} may have the day or the month first; write 2027-01-31"
        )
    return candidates[0] if candidates else {}


def _format_period(day: date, period: Period) -> str:
    return day.strftime({"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}[period])


def _get_natural_sort_key(name: str) -> tuple[bool, list[Any]]:
    """Return a natural sort key, which orders 2 before 10 and `MISSING` last."""
    return name == MISSING_GROUP, [
        int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d{1,18})", name))
    ]
