"""Rule-based equivalence of two answers. Only equality of normalized text or of typed values is final."""

import re
import unicodedata
from functools import lru_cache

from consensus.text.normalization import is_blank, normalize_text, parse_number
from consensus.text.structured import canonicalize_code, compare_structured_answers
from consensus.text.tokenization import extract_content_words, strip_accents
from consensus.text.values.parsing import are_values_equal, extract_answer_value, parse_value

_NUMBER_PATTERN = re.compile(r"(?:(?<!\w)-)?\d+(?:\.\d+)?")
_ROMAN_PATTERN = re.compile(r"\b(?=[ivx])(x{0,3})(ix|iv|v?i{0,3})\b")
_ROMAN_UNITS = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
_RATIO_PATTERN = re.compile(r"\d+ ?(?:[:-]|to) ?\d+")
"""A ratio or a game score, where order matters."""
_CONTRASTING_AFFIX_PATTERNS = (
    re.compile(r"(?<=\w{3})(?:ate|ite|ide|ane|ene|yne|anol|ose|ase|ous|ic)$"),
    re.compile(r"^(?:hyper|hypo|endo|exo|inter|intra|micro|macro|homo|hetero|pre|post|i[mn]|ex|mono?|di|tri)(?=\w{4})"),
)
_SEPARATOR_PATTERN = re.compile(r"(?:[,;>→]|\b(?:and|then))\s|\n")
_LETTER_PATTERN = re.compile(r"[^\W\d]")
_MAX_LIST_LENGTH = 400
_SYMBOL_CHARACTERS_PATTERN = re.compile(r"[-.\divx+#<>≤≥≠♯♭]+")
_OPERATOR_PATTERN = re.compile(r"[+#<>≤≥≠♯♭]")


@lru_cache(maxsize=1 << 14)
def compute_answer_key(text: str) -> str:
    """Return a key shared by answers with the same normalized text. An empty key (no answer) matches nothing."""
    if is_blank(text):
        return ""
    if code := canonicalize_code(text):  # Code is case-sensitive but independent of formatting.
        return f"```{code}"
    number = parse_number(text)
    return normalize_text(text) if number is None else str(number)


def check_equivalence_by_rule(question: str, first: str, second: str) -> bool | None:
    """Return whether two answers are equivalent, or None if a model must decide.

    Models often miss differences in numbers, signs and units, so these are decided by rule.
    """
    first_key, second_key = compute_answer_key(first), compute_answer_key(second)
    if first_key == second_key:
        return bool(first_key)
    if not first_key or not second_key:
        return False
    if (verdict := compare_structured_answers(first, second)) is not None:
        return verdict
    if _compare_lists(first, second):
        return True
    if (
        (first_value := extract_answer_value(question, first))
        and (second_value := extract_answer_value(question, second))
        and (verdict := are_values_equal(first_value, second_value, question)) is not None
    ):
        return verdict
    if _has_symbol_mismatch(first_key, second_key) or has_mark_or_ratio_mismatch(first_key, second_key):
        return False
    return None


def is_equal_by_text_or_value(question: str, first: str, second: str) -> bool:
    if compute_answer_key(first) == compute_answer_key(second):
        return bool(compute_answer_key(first))
    if (verdict := compare_structured_answers(first, second)) is not None:
        return verdict
    return bool(
        (first_value := parse_value(first))
        and (second_value := parse_value(second))
        and are_values_equal(first_value, second_value, question)
    )


def propose_difference(first: str, second: str) -> bool:
    """Return whether one answer adds an item to the other's list or changes an affix. Models often miss both."""
    return _compare_lists(first, second) is False or has_contrasting_affix(
        normalize_text(first), normalize_text(second)
    )


def is_list(text: str) -> bool:
    """Return whether `text` consists of short items joined by "and"."""
    return " and " in text and all(len(item.split()) <= 2 for item in _SEPARATOR_PATTERN.split(text))


def is_reordered(first: str, second: str) -> bool:
    """Return whether one text is a list and the other contains all of its items in a different order."""
    if (items := _split_items(second)) and _has_items_out_of_order(first, items):
        return True
    return bool(items := _split_items(first)) and _has_items_out_of_order(second, items)


def _has_items_out_of_order(text: str, items: tuple[str, ...]) -> bool:
    if not set(items) <= set(words := extract_content_words(text)):
        return False
    remaining_words = iter(words)
    return not all(item in remaining_words for item in items)


@lru_cache(maxsize=1 << 14)
def _split_items(text: str) -> tuple[str, ...]:
    """Return, for each list item, its last word that is unique in the list. Return () if `text` is not a list."""
    if len(text) > _MAX_LIST_LENGTH or len(parts := _SEPARATOR_PATTERN.split(text)) < 2:
        return ()
    items = [words for part in parts if (words := extract_content_words(part))]
    all_words = [word for words in items for word in words]
    return tuple(next((word for word in reversed(words) if all_words.count(word) == 1), words[-1]) for words in items)


def has_mark_or_ratio_mismatch(first: str, second: str) -> bool:
    """Return whether two normalized texts differ only in meaningful combining marks, or are inverse ratios."""
    if _RATIO_PATTERN.fullmatch(first) and _RATIO_PATTERN.fullmatch(second):
        return re.findall(r"\d+", first)[::-1] == re.findall(r"\d+", second) != re.findall(r"\d+", first)
    return _has_diacritic_mismatch(first, second)


def has_contrasting_affix(first: str, second: str) -> bool:
    """Return whether two normalized texts differ in exactly one affix, as "chloride" and "chlorate" do."""
    first_words, second_words = first.split(), second.split()
    if len(first_words) != len(second_words):
        return False
    changed = [pair for pair in zip(first_words, second_words, strict=True) if pair[0] != pair[1]]
    return len(changed) == 1 and not _find_affix_bases(changed[0][0]).isdisjoint(_find_affix_bases(changed[0][1]))


@lru_cache(maxsize=1 << 14)
def _find_affix_bases(word: str) -> frozenset[tuple[re.Pattern[str], str]]:
    """Return each affix pattern that `word` matches, with the rest of the word."""
    return frozenset([(affix, affix.sub("", word)) for affix in _CONTRASTING_AFFIX_PATTERNS if affix.search(word)])


def _compare_lists(first: str, second: str) -> bool | None:
    """Return True for equal sets of items, False if one list has extra items, and None otherwise."""
    if "," not in first and "," not in second:
        return None
    if not (first_items := _parse_list(first)) or not (second_items := _parse_list(second)):
        return None
    if not re.search(r" and |, .*, ", f"{first}\n{second}"):
        return None
    return (
        True
        if first_items == second_items
        else False
        if (first_items < second_items and " and " in second) or (second_items < first_items and " and " in first)
        else None
    )


@lru_cache(maxsize=1 << 14)
def _parse_list(text: str) -> frozenset[str] | None:
    """Return the normalized items if `text` has several, and each is a few words."""
    if len(text) > _MAX_LIST_LENGTH or len(parts := _SEPARATOR_PATTERN.split(text)) < 2:
        return None
    items = frozenset(normalize_text(part) for part in parts if part.strip())
    are_short = all(item.count(" ") <= 3 and _LETTER_PATTERN.search(item) for item in items)
    return items if are_short and len(items) > 1 else None


def _has_diacritic_mismatch(first: str, second: str) -> bool:
    """Return whether two texts have the same base letters but different vowel, tone or voicing marks."""
    if first.isascii() or second.isascii() or strip_accents(first) == strip_accents(second):
        return False
    return _strip_combining_marks(first) == _strip_combining_marks(second)


def _strip_combining_marks(text: str) -> str:
    return "".join(char for char in unicodedata.normalize("NFD", text) if unicodedata.category(char)[0] != "M")


def _has_symbol_mismatch(first_key: str, second_key: str) -> bool:
    """Return whether two keys differ only in their numbers or operators."""
    if _strip_symbol_characters(first_key) != _strip_symbol_characters(second_key):
        return False
    first_template, first_symbols = _split_symbols(first_key)
    second_template, second_symbols = _split_symbols(second_key)
    return first_template == second_template and first_symbols != second_symbols


@lru_cache(maxsize=1 << 14)
def _strip_symbol_characters(key: str) -> str:
    return _SYMBOL_CHARACTERS_PATTERN.sub("", key)


@lru_cache(maxsize=1 << 14)
def _split_symbols(key: str) -> tuple[str, tuple[list[float], list[str]]]:
    """Return `key` with numbers masked and operators removed, plus both as lists. Roman numerals count as numbers."""
    key = _ROMAN_PATTERN.sub(
        lambda match: str(10 * len(match[1]) + _ROMAN_UNITS.index(match[2])) if match[0] else "", key
    )
    symbols = sorted(map(float, _NUMBER_PATTERN.findall(key))), _OPERATOR_PATTERN.findall(key)
    return _OPERATOR_PATTERN.sub("", _NUMBER_PATTERN.sub("0", key)), symbols
