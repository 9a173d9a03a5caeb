"""Parsing and comparison of numbers with an optional scale, currency or unit."""

import re
import unicodedata
from collections.abc import Iterator
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any, NamedTuple

_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12, "dozen": 12}
_SCALES |= {"lakh": 10**5, "crore": 10**7, "mn": 10**6, "bn": 10**9, "万": 10**4, "亿": 10**8, "億": 10**8}
_SCALE_PATTERN = re.compile("|".join(_SCALES))
_CURRENCY_SCALES = {"k": 10**3, "m": 10**6, "mm": 10**6, "b": 10**9, "t": 10**12}
_CURRENCIES = {
    "USD": "$ US$ dollar buck",
    "EUR": "€ euro",
    "GBP": "£ sterling",
    "JPY": "¥ yen 円",
    "CNY": "RMB yuan 元",
    "INR": "₹ Rs rupee",
    "KRW": "₩",
    "RUB": "₽ ruble rouble",
    "CHF": "franc",
    "CAD": "C$ CA$",
    "AUD": "A$ AU$",
}
_CURRENCY_CODES = {name.casefold(): code for code, names in _CURRENCIES.items() for name in (code, *names.split())}
_MINOR_UNIT_BY_ALIAS = {"cent": "cent", "¢": "cent", "pence": "cent", "penny": "cent"}

_INTEGER = r"(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?:[ '’]\d{3})+|(?:,\d\d)+,\d{3})(?![\d]|,\d)|\d{1,100})"
_FRACTION = r"\d{1,100} ?/ ?[1-9]\d{0,99}|\\frac ?(?:\{ ?-?\d{1,100} ?\}|\d) ?(?:\{ ?[1-9]\d{0,99} ?\}|[1-9])|[¼-¾⅐-⅞]"
_EXPONENT = r"[eE][-+]?\d{1,3}(?!\d)| ?(?:[x×*·]|\\times|\\cdot) ?10 ?\^ ?\{?[-+]?\d{1,3}(?!\d)\}?"
_NUMBER = (
    rf"(?:(?:(?P<whole>\d{{1,100}})(?: |(?=[\\¼-¾⅐-⅞])))??(?P<fraction>{_FRACTION})"
    rf"|(?P<decimal>{_INTEGER}(?:\.\d{{1,100}})?|\.\d{{1,100}})(?P<exponent>{_EXPONENT})?)"
)
_CURRENCY = rf"(?:[A-Z]{{1,2}})?\$|[€£¥₹₩₽]|(?:{'|'.join(_CURRENCIES)}|RMB|Rs\.?)"
_NON_UNIT_WORD = (
    r"(?:or|and|not|to|for|in|of|on|at|by|as|if|so|is|are|was|were|the|an?|from|with|than|more|less|that|which|when"
    r"|because|since|after|before|left|each|all|total|exactly|[ap]\.?m|st|nd|rd|th)\b"
)
_CAPITALIZED_UNIT = r"[a-zµμ]?[A-Z][A-Za-z]{0,2}|Celsius|Fahrenheit|Kelvin|Dollars|Euros"
_UNIT_WORD = rf"(?!{_NON_UNIT_WORD})(?:[a-zµμ]+|{_CAPITALIZED_UNIT})(?:\^?[23²³])?\b"
QUANTITY_PATTERN = re.compile(
    rf"(?<![A-Za-z\d.^_/\\])(?P<sign>(?<![)\]])[-+]|minus |negative )?"
    rf"(?:(?P<money>\\?(?:{_CURRENCY})) ?(?P<late_sign>-)?)?"
    rf"(?P<number>{_NUMBER})(?![\d]|[.,:/]\d)"
    rf"(?P<scale>(?: ?(?i:{'|'.join(_SCALES)})(?![a-z]))*)"
    rf"(?:(?: |-(?=[a-z]{{2}}))?(?P<unit>\\?%|per ?cent\b|[€£$¥¢円元]|° ?[CF]?(?![a-z])"
    rf"|{_UNIT_WORD}(?:(?:/| per | ){_UNIT_WORD}){{0,2}}))?"
    r"(?![A-Za-z\d])"
)
_GROUP_SEPARATOR_TABLE = str.maketrans("", "", ", '’")
_UNIT_LETTERS = frozenset("mgshlLVWKMBkCF")
"""Units and scale suffixes. Any other single letter attached to a number is treated as a variable."""
_LEADING_ZERO_PATTERN = re.compile(r"0\d")
_MAX_RELATIVE_ROUNDING_ERROR = 0.01
_MIN_DECIMALS = 4


class Quantity(NamedTuple):
    number: Fraction
    """The numeric value, already multiplied by `scale`."""
    unit: str = ""
    """A currency code, a percent sign, or the words after the number."""
    scale: int = 1
    resolution: Fraction = Fraction(0)
    """The place value of the last digit in decimal notation, or 0 for a fraction."""


def find_quantities(text: str) -> Iterator[tuple[re.Match[str], Quantity]]:
    return ((match, quantity) for match in QUANTITY_PATTERN.finditer(text) if (quantity := parse_quantity(match)))


def parse_quantity(match: re.Match[str] | None) -> Quantity | None:
    """Parse a `QUANTITY_PATTERN` match. Return None for an identifier such as 007 or a term such as 4x."""
    if not match or _LEADING_ZERO_PATTERN.match(match["decimal"] or ""):
        return None
    number, resolution = _parse_number(match)
    scale, unit = 1, (match["unit"] or "").lstrip("\\")
    for word in _SCALE_PATTERN.findall(match["scale"].casefold()):
        scale *= _SCALES[word]
    first, _, rest = unit.partition(" ")
    is_attached = bool(unit) and match.start("unit") == match.end("number")
    currency = match["money"] or (rest if _parse_currency(rest) else "")
    if first.casefold() in _CURRENCY_SCALES and (currency or (is_attached and first in "kKMB")):
        scale, unit = scale * _CURRENCY_SCALES[first.casefold()], rest
    elif is_attached and first.isalpha() and len(first) == 1 and first.isascii() and first not in _UNIT_LETTERS:
        return None
    unit = (
        _parse_currency(match["money"] or "")
        or _parse_currency(unit)
        or ("%" if unit in ("percent", "per cent") else unit)
    )
    if (match["sign"] or "+") != "+" or match["late_sign"]:
        number = -number
    return (
        Quantity(number, unit, 1, resolution)
        if scale == 1
        else Quantity(number * scale, unit, scale, resolution * scale)
    )


def compare_quantities(first: Quantity, second: Quantity, question: str = "") -> bool | None:
    """Return whether two quantities are equal, or None for equal numbers with unknown, different units.

    A number without a unit takes the unit of the other quantity.
    """
    if not first.unit and second.unit:
        first, second = second, first
    if not second.unit:
        candidates = (
            [first, first._replace(number=first.number / 100, resolution=first.resolution / 100)]
            if first.unit == "%"
            else [first]
        )
        return any(_is_equal(value, second) or _is_equal_in_scale(value, second, question) for value in candidates)
    units = {_singularize_unit(first.unit), _singularize_unit(second.unit)}
    if len(units) == 1 or units in ({"GBP", "pound"}, {"GBP", "pound sterling"}):
        return _is_equal(first, second) or _is_equal_in_scale(first, second, question)
    if "cent" in units and units & _CURRENCIES.keys():
        cents, major_units = (first, second) if first.unit == "cent" else (second, first)
        return cents.number == 100 * major_units.number
    if units <= {*_CURRENCIES, "%", "cent"}:
        return False
    verdict = _compare_with_unit_conversion(first, second)
    return verdict if verdict is not None else None if _is_equal(first, second) else False


def _parse_number(match: re.Match[str]) -> tuple[Fraction, Fraction]:
    """Return the number in `match` and its resolution."""
    if fraction := match["fraction"]:
        parts = re.findall(r"-?\d+", fraction) if "{" in fraction or "/" in fraction else re.findall(r"\d", fraction)
        parts = list(parts[0]) if len(parts) == 1 else parts or unicodedata.normalize("NFKC", fraction).split("⁄")
        return int(match["whole"] or 0) + Fraction(int(parts[0]), int(parts[1])), Fraction(0)
    whole, _, decimals = match["decimal"].translate(_GROUP_SEPARATOR_TABLE).partition(".")
    exponent = int(re.findall(r"[-+]?\d+", match["exponent"])[-1]) if match["exponent"] else 0
    resolution = _get_power_of_ten(exponent - len(decimals))
    return resolution * int(whole + decimals), resolution


@cache
def _get_power_of_ten(exponent: int) -> Fraction:
    return Fraction(10) ** exponent


def _is_equal(first: Quantity, second: Quantity) -> bool:
    """Compare exactly, except that a fraction equals its rounding to `_MIN_DECIMALS` or more places."""
    if first.resolution and second.resolution:
        return first.number == second.number
    resolution = max(first.resolution, second.resolution)
    is_rounded = resolution * 10**_MIN_DECIMALS <= min(1, abs(first.number) * 10)
    return abs(first.number - second.number) <= (resolution / 2 if is_rounded else 0)


def _is_equal_in_scale(first: Quantity, second: Quantity, question: str) -> bool:
    """Compare in the scale that `question` requests: "in millions" makes 7.2 equal to 7.2 million."""
    unscaled, scaled = (first, second) if first.scale <= second.scale else (second, first)
    if unscaled.scale != 1 or scaled.scale == 1 or unscaled.number * scaled.scale != scaled.number:
        return False
    question_scales = re.findall(rf"\b(?:in|many) (?:\S{{1,3}} ?)?({'|'.join(_SCALES)})", question.casefold())
    return scaled.scale in map(_SCALES.get, question_scales)


@lru_cache(maxsize=1 << 12)
def _parse_currency(name: str) -> str:
    name = name.casefold().lstrip("\\").removeprefix("us ").rstrip(".")
    first_word = name.partition(" ")[0]
    return next(
        (
            table[key]
            for table in (_CURRENCY_CODES, _MINOR_UNIT_BY_ALIAS)
            for key in (first_word, first_word.removesuffix("s"))
            if key in table
        ),
        "",
    )


@lru_cache(maxsize=1 << 12)
def _singularize_unit(unit: str) -> str:
    return re.sub(r"(?<=[a-z]{2})s\b", "", unit)


def _compare_with_unit_conversion(first: Quantity, second: Quantity) -> bool | None:
    """Compare to the stated precision after unit conversion. Return None unless both units are recognized."""
    first_unit, second_unit = _parse_unit(first.unit), _parse_unit(second.unit)
    if first_unit is None or second_unit is None:
        return None
    if first_unit.dimensionality != second_unit.dimensionality:
        return False
    if first_unit == second_unit:
        return _is_equal(first, second)

    def is_close(quantity: Quantity, unit: Any, other: Quantity, other_unit: Any) -> bool:
        magnitude, resolution = abs(float(other.number)), float(other.resolution)
        error = abs(_get_registry().convert(float(quantity.number), unit, other_unit) - float(other.number))
        return bool(error <= min(resolution / 2, _MAX_RELATIVE_ROUNDING_ERROR * magnitude) + 1e-9 * magnitude)

    try:
        return is_close(first, first_unit, second, second_unit) or is_close(second, second_unit, first, first_unit)
    except ArithmeticError, TypeError:  # Float overflow, or an offset (temperature) unit inside a compound unit.
        return False


@lru_cache(maxsize=1 << 12)
def _parse_unit(words: str) -> Any:
    """Parse a unit one name at a time, because pint's parser evaluates expressions. Trailing words are ignored."""
    words = re.sub(r"^(?:degrees? |° ?)(?=[CFcfKk])", "", words)
    aliases = {"C": "degC", "F": "degF", "°": "degree", "kph": "kilometer_per_hour", "hrs": "hour", "yrs": "year"}
    unit = None
    for part in re.split(r"/| per ", words):
        match = re.match(r"(?:(square|sq|cubic) )?([^\W\d²³]+|°)\^?([23²³])?", part)
        name = match and aliases.get(match[2], match[2].lower() if len(match[2]) > 3 else match[2])
        parsed = _get_registry().parse_unit_name(name) if name else ()
        # Long names must spell out the prefix: pint parses "cats" as centi-atmospheres.
        matches = [
            prefix + base for prefix, base, _ in parsed if len(name or "") < 4 or (name or "").startswith(prefix)
        ]
        if not match or not matches:
            return None
        power = {"square": 2, "sq": 2, "cubic": 3, "2": 2, "3": 3, "²": 2, "³": 3}.get(match[1] or match[3], 1)
        factor = _get_registry().Unit(matches[0]) ** power
        unit = factor if unit is None else unit / factor
    return unit


@cache
def _get_registry() -> Any:
    import pint

    return pint.UnitRegistry()
