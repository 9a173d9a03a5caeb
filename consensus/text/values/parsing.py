"""Parsing and comparison of typed values: quantities, dates and times, and formulas."""

import re
from functools import lru_cache

from consensus.text.keywords import has_keyword
from consensus.text.markup import strip_markup
from consensus.text.normalization import NUMBER_WORDS, replace_number_words
from consensus.text.polarity import NEGATION_PATTERN
from consensus.text.values.datetimes import DATETIME_PATTERN, PartialDatetime, find_datetimes, parse_datetime
from consensus.text.values.formulas import Formula, are_formulas_equal, parse_formula
from consensus.text.values.quantities import (
    QUANTITY_PATTERN,
    Quantity,
    compare_quantities,
    find_quantities,
    parse_quantity,
)

type Value = Quantity | PartialDatetime | Formula

_MAX_LENGTH = 400
_VALUE_SYMBOL_PATTERN = re.compile(r"[\d\\^=<>+/¼-¾⅐-⅞π∞Π]")
_VALUE_WORDS = frozenset({"pi", "noon", "midnight", "half", "quarter", "hundred", "thousand", "dozen"})
_SUBTRACTION_PATTERN = re.compile(r"\b[A-Za-z] ?-")
_VALUE_PREFIX_PATTERN = re.compile(
    r"(?:(?:about|around|approximately|approx\.|roughly|exactly|just|in|on|at|the)\s+|≈ ?|\\approx ?|[a-zA-Z] ?= ?)*",
    re.I,
)
_DENOMINATORS = {"half": 2, "halves": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "eighth": 8, "tenth": 10}
_MAGNITUDE_PATTERN = re.compile("|".join(["hundred", "thousand", "illion", "dozen", *_DENOMINATORS]))
"""Each of `_SUBSTITUTIONS` needs one of these words."""
_SUBSTITUTIONS = (
    (r"\b(?:[Aa]n?|(\d+)) ([a-z]+) and a half\b", lambda match: f"{match[1] or 1}.5 {match[2]}"),
    (r"\b[Hh]alf an? ", lambda _: "0.5 "),
    (r"\b(\d+) and a half\b|^[Hh]alf$", lambda match: f"{match[1]}.5" if match[1] else "1/2"),
    (r"\b[Aa] (?=hundred|thousand|\w+illion|dozen|half$|third$|quarter$)", lambda _: "1 "),
    (rf"\b([1-9])[ -]({'|'.join(_DENOMINATORS)})s?\b", lambda match: f"{match[1]}/{_DENOMINATORS[match[2]]}"),
    (r"\b(\d\d?) hundred(?: and)? (\d\d?)\b", lambda match: str(100 * int(match[1]) + int(match[2]))),
    (
        r"\b(\d{1,3}) thousand,?(?: and)? (?:(\d) hundred|(\d{1,3}))\b",
        lambda match: str(1000 * int(match[1]) + int(match[3] or f"{match[2]}00")),
    ),
)
_QUANTITY_QUESTION_PATTERN = re.compile(
    r"\bhow (?:many|much|old|far|tall|high|long|wide|deep|heavy|fast|big|large)\b|多少|\bcombien\b|\bwie ?viel|\bcuánt"
    r"|\bwhat(?:'s| is| was| are| were)?(?: the| its)?(?: \w+)? (?:value|number|total|sum|price|cost|percentage|share"
    r"|population)\b",
    re.IGNORECASE,
)
_DATETIME_QUESTION_PATTERN = re.compile(r"^\W*when\b|\b(?:what|which) (?:year|date|time)\b", re.IGNORECASE)
_QUALIFIER_PATTERN = re.compile(
    rf"{NEGATION_PATTERN.pattern}|\b(?:no|or|than|least|most|over|under|up to|before|after|until|since|between"
    r"|from|early|late|mid|per|each|every|plus|bce?|century)\b|\d ?[-–] ?\d|[<>≤≥+]",
    re.IGNORECASE,
)


@lru_cache(maxsize=1 << 14)
def parse_value(text: str) -> Value | None:
    """Return the value if `text` consists of a single value, otherwise None."""
    if not _may_contain_value(text):
        return None
    normalized = normalize_value_text(text).strip(" \"'_*").removesuffix(".").removesuffix("。").strip(" \"'_*")
    value_text = normalized[_VALUE_PREFIX_PATTERN.match(normalized).end() :]  # type: ignore[union-attr]
    return (
        parse_datetime(DATETIME_PATTERN.fullmatch(value_text))
        or parse_quantity(QUANTITY_PATTERN.fullmatch(value_text))
        or parse_formula(normalized)
    )


@lru_cache(maxsize=1 << 12)
def find_values(text: str) -> tuple[tuple[int, int, Value], ...]:
    """Return each date, time and quantity with its span in `normalize_value_text(text)`."""
    normalized = normalize_value_text(text)
    datetimes = [(*match.span(), value) for match, value in find_datetimes(normalized)]
    masked_characters = list(normalized)
    for start, end, _ in datetimes:
        masked_characters[start:end] = "·" * (end - start)
    quantities = [(*match.span(), quantity) for match, quantity in find_quantities("".join(masked_characters))]
    return tuple(sorted([*datetimes, *quantities], key=lambda match: match[0]))


@lru_cache(maxsize=1 << 12)
def is_quantity_question(question: str) -> bool:
    return bool(_QUANTITY_QUESTION_PATTERN.search(question))


@lru_cache(maxsize=1 << 12)
def is_datetime_question(question: str) -> bool:
    return bool(_DATETIME_QUESTION_PATTERN.search(question))


def extract_answer_value(question: str, text: str) -> Value | None:
    """Return the value of `text` or, if `question` asks for a value, the only new and unqualified one in it."""
    return (parse_value(text) or _find_requested_value(question, text)) if _may_contain_value(text) else None


@lru_cache(maxsize=1 << 12)
def _find_requested_value(question: str, text: str) -> Value | None:
    expects_quantity = is_quantity_question(question)
    if not (expects_quantity or is_datetime_question(question)):
        return None
    if {qualifier.casefold() for qualifier in _QUALIFIER_PATTERN.findall(text)} - set(question.casefold().split()):
        return None
    question_values = [value for *_, value in find_values(question)]
    novel_values = [
        value
        for *_, value in find_values(text)
        if not any(_is_repeated_value(value, other) for other in question_values)
    ]
    if len(novel_values) != 1:
        return None
    if expects_quantity:
        return novel_values[0] if isinstance(novel_values[0], Quantity) else None
    return to_partial_datetime(novel_values[0])


def are_values_equal(first: Value, second: Value, question: str = "") -> bool | None:
    """Return whether two values are equal, or None if undecided, as for a date and its year."""
    if isinstance(first, PartialDatetime) or isinstance(second, PartialDatetime):
        first_datetime, second_datetime = to_partial_datetime(first), to_partial_datetime(second)
        if not first_datetime or not second_datetime or not first_datetime.components & second_datetime.components:
            return None
        return first_datetime.is_compatible_with(second_datetime) and (
            first_datetime.components == second_datetime.components or None
        )
    if isinstance(first, Quantity) and isinstance(second, Quantity):
        verdict = compare_quantities(first, second, question)
        return (
            None
            if verdict and first.unit != second.unit and {first.unit, second.unit} & {"BC", "BCE", "bc"}
            else verdict
        )
    return are_formulas_equal(_to_formula(first), _to_formula(second))


def to_partial_datetime(value: Value) -> PartialDatetime | None:
    """Convert `value` to a partial datetime, or return None. An integer in [1000, 2200) is treated as a year."""
    if isinstance(value, Quantity) and value.resolution == 1 and 1000 <= value.number < 2200 and value.scale == 1:
        return PartialDatetime.from_year(int(value.number))
    return value if isinstance(value, PartialDatetime) else None


@lru_cache(maxsize=1 << 14)
def _may_contain_value(text: str) -> bool:
    if len(text) > _MAX_LENGTH:
        return False
    normalized = normalize_value_text(text)
    return bool(
        _VALUE_SYMBOL_PATTERN.search(normalized)
        or has_keyword(normalized, _VALUE_WORDS)
        or "illion" in normalized
        or ("-" in normalized and _SUBTRACTION_PATTERN.search(normalized))
    )


def _to_formula(value: Quantity | Formula) -> Formula:
    if isinstance(value, Formula):
        return value
    number = value.number / 100 if value.unit == "%" else value.number
    return Formula(
        f"{float(number):.15f}"
        if 0 < value.resolution < 1e-4 and abs(number) < 1e15
        else rf"\frac{{{number.numerator}}}{{{number.denominator}}}"
    )


def _is_repeated_value(value: Value, other: Value) -> bool:
    return (
        value.number == other.number if isinstance(value, Quantity) and isinstance(other, Quantity) else value == other
    )


@lru_cache(maxsize=1 << 14)
def normalize_value_text(text: str) -> str:
    """Strip markup and convert number words and phrases to digits."""
    result = strip_markup(text)
    if has_keyword(result, NUMBER_WORDS):
        starts_with_number = replace_number_words(result[:12].lower())[:1].isdigit()
        result = replace_number_words(result[:1].lower() + result[1:] if starts_with_number else result)
    if _MAGNITUDE_PATTERN.search(result.lower()):
        for pattern, replacement in _SUBSTITUTIONS:
            result = re.sub(pattern, replacement, result)
    return result
