"""Convert machine-written and manually entered cell values to typed values."""

import ast
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, Literal

import jiter

from consensus.core.errors import UNPAIRED_SURROGATE_MESSAGE, RowError, truncate_text
from consensus.core.records import encode

# Includes Excel's localized spellings of TRUE and FALSE.
_TRUE_STRINGS = (
    "true t yes y correct right pass passed ✓ ✔ ✅ wahr vrai verdadero verdadeiro vero waar sant prawda истина"
)
_FALSE_STRINGS = "false f no n incorrect wrong fail failed ✗ ✘ ❌ falsch faux falso onwaar falskt fałsz ложь"
_BOOL_BY_STRING = dict.fromkeys(("1", "ja", "oui", "sí", *_TRUE_STRINGS.split()), True)
_BOOL_BY_STRING |= dict.fromkeys(("0", "nein", "nee", "non", *_FALSE_STRINGS.split()), False)
_NULL_STRINGS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")
STRING_LITERAL_PATTERN = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMPY_SYNTAX_PATTERN = re.compile(r",\s*dtype=[\w']+|\b(?:array|np\.\w+)(?=\()")
_MISSING_COMMA_PATTERN = re.compile(r"(?<=[\w.'\])}])\s+(?=[\w.'\[({]|-[\w.])")
_LIST_DELIMITERS = ("\n", "|", ";")
_GROUPED_NUMBER_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}([,.])\d{3}(?:\1\d{3})*(?:(?!\1)[,.]\d+)?\s?%?")
"""A number whose first comma or point could be a thousands separator."""
_SPACED_NUMBER_PATTERN = re.compile(r"[+-]?\d{1,3}(?: \d{3})+(?:[,.]\d+)?")

type DecimalMark = Literal[".", ","]


class AmbiguousNumberError(RowError):
    """A number such as 1,200, whose separator may be a decimal mark or a thousands separator."""


class TableRow(dict[str, Any]):
    """A tabular row, in which a string may encode a list. Strings in JSON rows are taken literally."""


def normalize_header(header: object) -> str:
    """Normalize case, whitespace and separators, so that `Gold Answers ` equals `gold_answers`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", str(header)).strip().casefold())


@lru_cache(maxsize=4096)
def normalize_key(header: object) -> str:
    """Drop case and separators, so that `traceId` equals `trace_id`."""
    return normalize_header(header).replace("_", "").replace(".", "")


def normalize_keyword(value: object) -> str:
    """Normalize a role or a type name that may have been typed by a person, such as ` User.`."""
    return unicodedata.normalize("NFKC", str(value)).strip(" .").casefold()


def index_cells(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the cells of `row` by their `normalize_key` header."""
    return dict(zip(map(normalize_key, row), row.values(), strict=True))


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def parse_text(value: Any, field: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping | list | tuple) or value is None:
        raise RowError(f"{field} must be text, got {_format_value(value)}")
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def parse_bool(value: Any, field: str) -> bool | None:
    """Parse a binary label such as 1/0, true/false or yes/no. Return None for a blank."""
    text = "" if is_missing(value) else str(value).strip().casefold()
    if text in _BOOL_BY_STRING or text in _NULL_STRINGS:
        return _BOOL_BY_STRING.get(text)
    if (symbol := text.removesuffix("\ufe0f")) in _BOOL_BY_STRING:
        return _BOOL_BY_STRING[symbol]
    with suppress(RowError):
        if (number := parse_decimal(text, field)) in (0, 1):
            return number == 1
    raise RowError(f"{field} must be 1/0, true/false, yes/no or pass/fail, got {_format_value(value)}")


def parse_float(value: Any, field: str, decimal_mark: DecimalMark | None = None) -> float:
    """Parse a number with an optional decimal comma, thousands separators or percent sign. Return NaN for a blank.

    `decimal_mark` is the column's decimal mark. Without it, a value such as 1,200 raises `AmbiguousNumberError`.
    """
    if not isinstance(value, str) or ("," not in value and value.count(".") < 2 and decimal_mark != ","):
        return parse_decimal(value, field)
    text = _normalize_number(value)
    if not (grouped := _GROUPED_NUMBER_PATTERN.fullmatch(text)):
        return parse_decimal(value, field)
    separator = grouped[1]
    decimal_mark = _get_decimal_mark(text) or decimal_mark
    if decimal_mark is None or (decimal_mark == "," and "," not in text and text.count(".") == 1):
        raise AmbiguousNumberError(
            f"{field} is {_format_value(value)}, in which {separator!r} may be a thousands separator or a decimal "
            f"mark; write {text.replace(separator, '')} or {text.replace(separator, '.')}, with decimal points "
            "throughout"
        )
    return parse_decimal(text if separator == decimal_mark else text.replace(separator, ""), field)


def _infer_decimal_mark(values: Iterable[Any]) -> DecimalMark | None:
    """Return the decimal mark of the unambiguous numbers in `values`, or None if they use both marks or neither."""
    marks = {_get_decimal_mark(_normalize_number(value)) for value in values if isinstance(value, str)} - {None}
    return marks.pop() if len(marks) == 1 else None


def _get_decimal_mark(text: str) -> DecimalMark | None:
    last_index = max(text.rfind(","), text.rfind("."))
    if last_index < 0:
        return None
    is_comma = text[last_index] == ","
    if text.count(text[last_index]) > 1:  # Only a thousands separator repeats.
        return "." if is_comma else ","
    if text.count(",") + text.count(".") == 1 and _GROUPED_NUMBER_PATTERN.fullmatch(text):
        return None
    return "," if is_comma else "."


def _normalize_number(value: Any) -> str:
    text = unicodedata.normalize("NFKC", str(value)).strip().replace("−", "-")
    return text.replace(" ", "") if " " in text and _SPACED_NUMBER_PATTERN.fullmatch(text) else text


def parse_decimal(value: Any, field: str) -> float:
    """Parse a number without thousands separators, in which a comma is the decimal mark. Return NaN for a blank."""
    if isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1000):
        return float(value)
    text = "" if value is None else _normalize_number(value).replace(",", ".")
    if text.casefold() in _NULL_STRINGS:
        return math.nan
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise RowError(f"{field} must be a number, got {_format_value(value)}") from None


def make_column_parser(values: Sequence[Any]) -> Callable[[Any, str], float]:
    """Return `parse_float` bound to the decimal mark inferred from `values`."""
    has_comma = any(isinstance(value, str) and "," in value for value in values)
    return partial(parse_float, decimal_mark=_infer_decimal_mark(values)) if has_comma else parse_float


def parse_structure(value: Any) -> Any:
    """Parse a list or dict serialized as JSON or as a Python or NumPy repr. Return other values unchanged."""
    if hasattr(value, "tolist"):
        return value.tolist()
    text = value.strip() if isinstance(value, str) else ""
    if text[:1] + text[-1:] not in ("[]", "{}") and not text.startswith("array(["):
        return value
    try:
        return jiter.from_json(text.encode())
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            structure = ast.literal_eval(_to_python_literal(text))
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        return value
    try:
        encode(structure)
    except UnicodeEncodeError:
        raise RowError(UNPAIRED_SURROGATE_MESSAGE) from None
    except TypeError, RecursionError:
        return value
    return structure if isinstance(structure, list | dict) else value


def resolve_path(value: Any, keys: Iterable[str], default: Any = None) -> Any:
    """Return the item of `value` at a path of keys and list indices, parsing serialized structures along it."""
    for key in keys:
        try:
            value = value if type(value) is dict else parse_structure(value)
            value = value[int(key)] if isinstance(value, list) else value[key]
        except LookupError, TypeError, ValueError:
            return default
    return value


def _to_python_literal(text: str) -> str:
    """Convert a NumPy repr to a Python literal. NumPy omits commas, so adjacent strings would be concatenated."""
    segments = re.split(f"({STRING_LITERAL_PATTERN})", text)
    masked_text = "".join(f"'{index}'" if index % 2 else segment for index, segment in enumerate(segments))
    masked_text = _MISSING_COMMA_PATTERN.sub(
        ", ", re.sub(r"\bnan\b", "None", _NUMPY_SYNTAX_PATTERN.sub("", masked_text))
    )
    return re.sub(r"'(\d+)'", lambda match: segments[int(match[1])], masked_text)


def parse_list(value: Any, field: str, split_commas: bool = False) -> list[str]:
    """Parse a list of strings from a sequence, or from a cell delimited by newlines, pipes or semicolons.

    Commas delimit only inside square brackets or if `split_commas` is true: "Paris, France" is one gold answer.
    """
    value = parse_structure(value)
    if isinstance(value, list | tuple):
        if ... in value:
            raise RowError(f"{field} is a truncated list (it contains ...); save the table as JSON Lines")
        return [item if type(item) is str else parse_text(item, f"each of {field}") for item in value]
    text = parse_text(value, field).strip()
    is_bracketed = text.startswith("[") and text.endswith("]") and "," in text
    text = text[1:-1] if is_bracketed else text
    delimiters = (*_LIST_DELIMITERS, ", ", ",") if split_commas or is_bracketed else _LIST_DELIMITERS
    delimiter = next((candidate for candidate in delimiters if candidate in text), "\n")
    return [item.strip() for item in text.split(delimiter) if item.strip()]


def _format_value(value: Any) -> str:
    return truncate_text(repr(value), 40)
