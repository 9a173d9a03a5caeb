"""Canonical forms of JSON and code, which are compared structurally rather than as prose."""

import ast
import re
import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import jiter

from consensus.text.normalization import normalize_text, parse_number

_FENCES = ("```", "~~~")
_OPENING_FENCE_PATTERN = re.compile(r"(?:```|~~~)(\w*+)[^\n]*\n")
_JSON_START_PATTERN = re.compile(r"\s*(?:\[\s*)?\{")
_JSON_SCALAR_PATTERN = re.compile(r'("(?:[^"\\]|\\.)*")(\s*:)?|-?\d[\d.eE+-]*|true|false|null|NaN|-?Infinity')
_SQL_PATTERN = re.compile(
    r"(?:SELECT\b.+\bFROM|WITH \w+ AS|INSERT INTO|UPDATE \w+ SET|DELETE FROM|CREATE (?:TABLE|INDEX|VIEW))\b"
    r"|(?i:select\b.+\bfrom\b.+;$|select (?:\* from\b|\w+\())",
    re.DOTALL,
)
_SQL_TOKEN_PATTERN = re.compile(r"--[^\n]*|/\*.*?\*/|('(?:[^']|'')*')|(\w+|[<>!]=|<>|[^\s;`\"])", re.DOTALL)
_CODE_TOKEN_PATTERN = re.compile(
    r"""(?<!\S)(?://|\#\s)[^\n]*|/\*.*?\*/|("(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|\w+|\S)""", re.DOTALL
)
_PYTHON_PATTERN = re.compile(r"(?:def \w+\(|class \w+[:(]|import \w+\n|from [\w.]+ import )")


class _CodeBlock(NamedTuple):
    language: str
    start: int
    end: int


class JsonField(NamedTuple):
    path: tuple[str | int, ...]
    value: Any
    start: int
    end: int

    @property
    def key(self) -> object:
        """Comparison key of the value. The string "12" equals the number 12, but true does not equal 1."""
        text = str(self.value)
        return (
            (self.value,)
            if self.value is None or isinstance(self.value, bool)
            else (parse_number(text), "")
            if parse_number(text) is not None
            else normalize_text(text)
        )

    @property
    def name(self) -> str:
        return _split_identifier(self.path[-1]) if isinstance(self.path[-1], str) else ""

    def __str__(self) -> str:
        """Return the field as "path: value" text that can be compared with prose."""
        names = " ".join(_split_identifier(part) for part in self.path if isinstance(part, str))
        value = (
            ("yes" if self.value else "no")
            if isinstance(self.value, bool)
            else "unknown"
            if self.value is None
            else self.value
        )
        return f"{names}: {value}" if names else str(value)


@lru_cache(maxsize=1 << 12)
def extract_json_fields(text: str) -> tuple[JsonField, ...]:
    """Return each scalar, with its span, of a JSON object or array of objects. Return () for any other text."""
    start, end = (block.start, block.end) if (block := _find_code_block(text)) else (0, len(text))
    if not _JSON_START_PATTERN.match(text, start):
        return ()
    try:
        scalars = list(_iter_scalars(jiter.from_json(text[start:end].encode(), catch_duplicate_keys=True), ()))
    except ValueError:
        return ()
    spans, key = [], None
    for match in _JSON_SCALAR_PATTERN.finditer(text, start, end):
        if match[2]:
            key = match
        else:
            is_keyed = key and not text[key.end() : match.start()].strip()
            spans.append((key.start() if key and is_keyed else match.start(), match.end()))
    return tuple(JsonField(path, value, *span) for (path, value), span in zip(scalars, spans, strict=True))


@lru_cache(maxsize=1 << 14)
def canonicalize_code(text: str) -> str:
    """Return a form of `text` that is invariant to formatting, comments and SQL case, or "" unless it is all code."""
    code_block = _find_code_block(text)
    language, code = (code_block.language, text[code_block.start : code_block.end]) if code_block else ("", text)
    if code_block and "```" in code:
        return ""
    if "sql" in language or _SQL_PATTERN.match(code[:2000]):
        tokens = (string or word.casefold().replace("<>", "!=") for string, word in _SQL_TOKEN_PATTERN.findall(code))
        return " ".join(token for token in tokens if token not in ("", "as", "asc", "inner"))
    if language in ("py", "python") or _PYTHON_PATTERN.match(code):
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.unparse(ast.parse(code))
        except SyntaxError, ValueError, RecursionError, MemoryError:
            pass
    return " ".join(filter(None, _CODE_TOKEN_PATTERN.findall(code))) if code_block else ""


def compare_structured_answers(first: str, second: str) -> bool | None:
    """Return whether two JSON documents or two code snippets are equal, or None for any other pair."""
    if "{" in first and (first_fields := extract_json_fields(first)) and (second_fields := extract_json_fields(second)):
        return {field.path: field.key for field in first_fields} == {field.path: field.key for field in second_fields}
    if (first_code := canonicalize_code(first)) and (second_code := canonicalize_code(second)):
        return first_code == second_code
    return None


def _find_code_block(text: str) -> _CodeBlock | None:
    """Return the language and the span of the content if `text` starts with a fence. The closing fence is optional."""
    if not (opening := _OPENING_FENCE_PATTERN.match(text)):
        return None
    content = text[opening.end() :].rstrip()
    content = content[:-3].rstrip() if content.endswith(_FENCES) else content
    return _CodeBlock(opening[1].casefold(), opening.end(), opening.end() + len(content))


def _iter_scalars(value: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    if not isinstance(value, dict | list):
        yield path, value
        return
    for name, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _iter_scalars(child, (*path, name))


def _split_identifier(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name)
