"""Fast tests that let most texts skip a regular expression, which is ten times slower."""

from collections.abc import Iterable

_LOWERCASE_OR_SPACE = bytes(byte if bytes([byte]).isalnum() else ord(" ") for byte in range(256)).lower()


def has_keyword(text: str, keywords: frozenset[str]) -> bool:
    """Return whether a run of ASCII letters and digits in `text` is among the lowercase `keywords`, in any case."""
    return not keywords.isdisjoint(text.encode("ascii", "replace").translate(_LOWERCASE_OR_SPACE).decode().split())


def has_substring(text: str, substrings: Iterable[str]) -> bool:
    """Return whether `text` contains one of the lowercase `substrings`, in any case."""
    return any(map(text.lower().__contains__, substrings))
