"""Parsing and comparison of partially specified dates and times."""

import re
from collections.abc import Iterator
from datetime import date, datetime
from functools import cache, lru_cache
from typing import Any, NamedTuple

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    r"|nov(?:ember)?|dec(?:ember)?)\b\.?"
)
_DAY, _YEAR = r"[0-3]?\d(?:st|nd|rd|th)?\b", r"(?:1\d|20)\d\d\b"
_DATE = (
    rf"{_YEAR}(?P<mark>[-/.])[01]?\d(?P=mark)[0-3]?\d|(?P<local>[0-3]?\d[-/.][0-3]?\d[-/.]{_YEAR})"
    r"|\d{4}年\d\d?月(?:\d\d?[日号])?"
    rf"|{_DAY}(?: of |[ -]){_MONTH}(?:(?: ?,|,? of)?[ -]{_YEAR})?"
    rf"|{_MONTH} (?:the )?{_DAY}(?: ?, ?{_YEAR}| (?:of )?{_YEAR})?"
    rf"|{_MONTH}(?: ?,| of)? {_YEAR}|(?P<foreign>[0-3]?\d(?:\.|er)? (?:de )?[^\W\d]{{3,10}} (?:de )?{_YEAR})"
)
_TIME = (
    r"(?:[01]?\d(?:[:.][0-5]\d)? ?(?P<half>[ap])\.?m\b\.?|(?:[01]?\d|2[0-3]):[0-5]\d(?::[0-5]\d)?|noon\b|midnight\b)"
)
DATETIME_PATTERN = re.compile(rf"(?<![A-Za-z\d:.])(?:(?P<date>{_DATE})|(?P<time>{_TIME}))(?![\d:])", re.IGNORECASE)
_ENGLISH_DATE_PART_PATTERN = re.compile(rf"(?P<year>\d{{4}})|(?P<day>\d+)|\b(?P<month>{_MONTH})", re.IGNORECASE)
_MONTH_ABBREVIATIONS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_OTHER_LANGUAGES = ["fr", "de", "es", "it", "pt", "nl", "ru"]
_BASE_DATETIMES = (datetime(2000, 1, 1), datetime(2004, 3, 2))
"""A component that is absent from the text is filled from the base, so it differs between the two parses."""


class PartialDatetime(NamedTuple):
    interpretations: tuple[dict[str, int], ...]
    """The specified components of each interpretation. Ambiguous text, such as 03/04/2021 or 7:30, has two."""

    @classmethod
    def from_year(cls, year: int) -> PartialDatetime:
        return cls(({"year": year},))

    @property
    def components(self) -> frozenset[str]:
        return frozenset(self.interpretations[0])

    def is_compatible_with(self, other: PartialDatetime) -> bool:
        """Return whether all shared components are equal. Two ambiguous values use the same interpretation."""
        left, right = self.interpretations, other.interpretations
        pairs = zip(left, right, strict=True) if len(left) == len(right) else ((a, b) for a in left for b in right)
        return any(all(a[component] == b[component] for component in a.keys() & b.keys()) for a, b in pairs)


def find_datetimes(text: str) -> Iterator[tuple[re.Match[str], PartialDatetime]]:
    return ((match, value) for match in DATETIME_PATTERN.finditer(text) if (value := parse_datetime(match)))


def parse_datetime(match: re.Match[str] | None) -> PartialDatetime | None:
    if not match:
        return None
    if match["time"]:
        if not (time := _parse_with_base(re.sub(r"(?<=\d)\.(?=\d)", ":", match[0]), _BASE_DATETIMES[0], "en")):
            return None
        is_meridiem_ambiguous = not match["half"] and match[0][0] in "123456789" and 0 < time.hour < 12
        hours = (time.hour, time.hour + 12) if is_meridiem_ambiguous else (time.hour,)
        return PartialDatetime(tuple({"hour": hour, "minute": time.minute, "second": time.second} for hour in hours))
    if components := _parse_unambiguous_date(match):
        return PartialDatetime((components,))
    language = "other" if match["foreign"] else "en" if match[0].isascii() else "zh"
    orders = (
        ["DMY"] if match["foreign"] or "." in (match["local"] or "") else ["DMY", "MDY"] if match["local"] else [""]
    )
    interpretations = []
    for order in orders:
        first, second = (
            _parse_with_base(match[0], base, language, "YMD" if match["mark"] else order) for base in _BASE_DATETIMES
        )
        if first and second:
            components = {
                name: getattr(first, name)
                for name in ("year", "month", "day")
                if getattr(first, name) == getattr(second, name)
            }
            interpretations += [components] * (components not in interpretations)
    return PartialDatetime(tuple(interpretations)) if interpretations and "month" in interpretations[0] else None


def _parse_unambiguous_date(match: re.Match[str]) -> dict[str, int] | None:
    """Parse a valid date in ISO order or with an English month. dateparser takes milliseconds for each date."""
    if match["local"] or match["foreign"] or not match[0].isascii():
        return None
    if match["mark"]:
        components = dict(zip(("year", "month", "day"), map(int, match[0].split(match["mark"])), strict=True))
    else:
        parts = {part.lastgroup: part[0] for part in _ENGLISH_DATE_PART_PATTERN.finditer(match[0])}
        parts["month"] = str(_MONTH_ABBREVIATIONS.index(parts["month"][:3].lower()) + 1)
        components = {name: int(parts[name]) for name in ("year", "month", "day") if name in parts}
    try:
        date(**{"year": _BASE_DATETIMES[0].year, "day": 1} | components)
    except ValueError:
        return None
    return components


@lru_cache(maxsize=1 << 12)
def _parse_with_base(text: str, base: datetime, language: str, order: str = "") -> datetime | None:
    parsed: datetime | None = _get_date_parser(base, language, order).get_date_data(text).date_obj
    return parsed


@cache
def _get_date_parser(base: datetime, language: str, order: str) -> Any:
    from dateparser.date import DateDataParser

    settings: Any = {"RELATIVE_BASE": base, "PARSERS": ["absolute-time"]} | ({"DATE_ORDER": order} if order else {})
    return DateDataParser(_OTHER_LANGUAGES if language == "other" else [language], settings=settings)
