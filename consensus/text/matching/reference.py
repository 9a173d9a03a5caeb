"""Lexical matching of an answer against gold answers. With a judge, the results are proposals that it verifies."""

import re
from collections.abc import Sequence
from functools import partial

from consensus.text.matching.equivalence import compute_answer_key, has_contrasting_affix, has_mark_or_ratio_mismatch
from consensus.text.matching.mentions import find_word_sequence, has_mention, list_variants
from consensus.text.matching.negation import is_asserted
from consensus.text.normalization import normalize_text
from consensus.text.polarity import NEGATION_PATTERN, parse_yes_no
from consensus.text.tokenization import split_words
from consensus.text.values.datetimes import PartialDatetime
from consensus.text.values.formulas import Formula
from consensus.text.values.parsing import (
    Value,
    are_values_equal,
    find_values,
    normalize_value_text,
    parse_value,
    to_partial_datetime,
)
from consensus.text.values.quantities import Quantity

_RANGE_PATTERN = re.compile(r"(?<![\d-])(\d+(?:\.\d+)?) ?(?:-|to) ?(\d+(?:\.\d+)?)(?![\d:-])")
_SEASON_PATTERN = re.compile(r"\b(?:spring|summer|autumn|fall|winter)\b", re.IGNORECASE)
_FORMULA_PATTERN = re.compile(r"\\\((.+?)\\\)|\\\[(.+?)\\\]|\$([^$]+)\$|(?:\bis|\bare|\bequals|:) (.+)$")
_GEO_MODIFIERS = (
    "north south east west northern southern eastern western central new upper lower equatorial outer inner"
)
_NOUN_MODIFIERS = "vice deputy ex anti non semi half step grand great-great pseudo sub"
_ENTITY_CHANGING_MODIFIERS = frozenset(f"{_GEO_MODIFIERS} {_NOUN_MODIFIERS}".split())
_NEGATING_PREFIXES = ("non", "un", "in", "im", "il", "ir", "dis")
_DETACHED_NON_PREFIX_PATTERN = re.compile(r"\bnon[- ]", re.IGNORECASE)
_REGION_QUESTION_PATTERN = re.compile(r"\b(?:which|what) (?:\w+ )?(?:country|state|nation|province)\b", re.IGNORECASE)


def is_exact_match(answer: str, golds: Sequence[str]) -> bool:
    return bool(key := compute_answer_key(answer)) and key in map(compute_answer_key, golds)


def match_gold_answers(question: str, answer: str, golds: Sequence[str]) -> bool | None:
    """Return whether `answer` matches any of `golds` by rule alone, or None if undecided."""
    if is_exact_match(answer, golds):
        return True
    verdicts = []
    for gold in golds:
        if verdict := propose_verdict(question, answer, gold, golds):
            return True
        verdicts.append(verdict)
    return False if False in verdicts[:1] or (False in verdicts and parse_value(answer) is None) else None


def propose_verdict(question: str, answer: str, gold: str, golds: Sequence[str]) -> bool | None:
    """Return whether `answer` asserts `gold`, which is one of `golds`, or None if undecided."""
    if len(gold.split()) == 1 and (expected := parse_yes_no(gold)) is not None:
        return None if (actual := parse_yes_no(answer)) is None else actual == expected
    if value := parse_value(gold):
        verdict = _match_embedded_value(question, answer, gold, value)
        if verdict is not None:
            contains_value = partial(_contains_value, question, gold, value)
            return verdict and (
                bool(parse_value(answer))
                or is_asserted(question, answer, gold, contains_value, partial(_has_any_gold, question, golds))
            )
    if find_enclosing_range(answer, gold):
        return True
    normalized_answer, normalized_gold = normalize_text(answer), normalize_text(gold)
    if has_mark_or_ratio_mismatch(normalized_answer, normalized_gold) or has_contrasting_affix(
        normalized_answer, normalized_gold
    ):
        return False
    if _has_negating_prefix(answer, gold) or _has_negating_prefix(gold, answer):
        return False
    mentioned_variants = [variant for variant in list_variants(gold) if has_mention(question, answer, variant)]
    if not mentioned_variants:
        return None
    if (
        NEGATION_PATTERN.search(gold)
        and not NEGATION_PATTERN.search(answer)
        and len(gold.split()) > 2
        and not gold.istitle()
    ):
        return False
    if _is_part_of_other_entity(question, gold, answer):
        return False
    return any(
        not _is_part_of_other_entity(question, answer, variant)
        and is_asserted(
            question, answer, variant, partial(_has_gold, question, variant), partial(_has_any_gold, question, golds)
        )
        for variant in mentioned_variants
    )


def compare_values(question: str, answer: str, gold: str) -> bool | None:
    """Return the final verdict if `answer` and `gold` each consist of a single typed value, otherwise None."""
    actual, expected = parse_value(answer), parse_value(gold)
    return _match_value(question, answer, actual, expected) if actual and expected else None


def find_value(question: str, answer: str, gold: str) -> str | None:
    """Return the text of the value in `answer` that matches the value of `gold`, or None."""
    text, expected = normalize_value_text(answer), parse_value(gold)
    spans = find_values(answer) if expected else ()
    return next(
        (text[a:b] for a, b, value in spans if expected and _match_value(question, answer, value, expected)), None
    )


def _has_negating_prefix(text: str, other: str) -> bool:
    """Return whether `text` differs from `other` only by a negating prefix, such as "un" or "non", on one word."""
    words, other_words = split_words(_DETACHED_NON_PREFIX_PATTERN.sub("non", text)), split_words(other)
    changed = (
        [(a, b) for a, b in zip(words, other_words, strict=True) if a != b] if len(words) == len(other_words) else []
    )
    return (
        len(changed) == 1
        and len(changed[0][1]) > 3
        and changed[0][0] in (prefix + changed[0][1] for prefix in _NEGATING_PREFIXES)
    )


def _has_gold(question: str, gold: str, text: str) -> bool:
    return has_mention(question, text, gold)


def _contains_value(question: str, gold: str, value: Value, text: str) -> bool:
    return bool(_match_embedded_value(question, text, gold, value))


def _has_any_gold(question: str, golds: Sequence[str], text: str) -> bool:
    return any(has_mention(question, text, variant) for gold in golds for variant in list_variants(gold))


def _match_embedded_value(question: str, answer: str, gold: str, expected: Value) -> bool | None:
    """Return whether `answer` is or contains the `expected` value, or None if it has no comparable value."""
    if actual := parse_value(answer):
        return _match_value(question, answer, actual, expected)
    if isinstance(expected, Formula):
        formulas = [parse_value(match[match.lastindex or 0]) for match in _FORMULA_PATTERN.finditer(answer[-500:])]
        verdicts = [_match_value(question, answer, value, expected) for value in formulas[-1:] if value]
        if not verdicts and re.fullmatch(r"[-\d., ]+", expected.latex):  # A list of numbers, in any phrasing.
            numbers = [{v.number for *_, v in find_values(text) if isinstance(v, Quantity)} for text in (gold, answer)]
            return numbers[0] <= numbers[1]
    else:
        text = normalize_value_text(answer)
        verdicts = [
            _match_value(question, text[max(0, start - 12) : end], value, expected)
            for start, end, value in find_values(answer)
        ]
        if isinstance(expected, PartialDatetime):
            verdicts = [
                v for v, (*_, value) in zip(verdicts, find_values(answer), strict=True) if to_partial_datetime(value)
            ]
    return True if True in verdicts else None if None in verdicts or not verdicts else False


def _match_value(question: str, answer: str, actual: Value, expected: Value) -> bool | None:
    """Compare two values, allowing a full date to match its year, and a partial date with a year to match a date."""
    verdict = are_values_equal(actual, expected, question)
    if verdict is not None:
        return verdict
    actual_datetime, expected_datetime = to_partial_datetime(actual), to_partial_datetime(expected)
    if actual_datetime and expected_datetime and actual_datetime.components & expected_datetime.components:
        return actual_datetime.components >= expected_datetime.components or (
            "year" in actual_datetime.components and not _SEASON_PATTERN.search(answer)
        )
    return None


def _is_part_of_other_entity(question: str, answer: str, gold: str) -> bool:
    """Return whether `gold` occurs only inside another entity's name, as "Virginia" does in "West Virginia"."""
    gold_words, answer_words = split_words(gold), split_words(answer)
    question_words, has_one_extra_word = split_words(question), len(answer_words) == len(gold_words) + 1
    has_occurrence = False
    while (start := find_word_sequence(gold_words, answer_words)) is not None:
        before, after = (
            answer_words[start - 1] if start else "",
            answer_words[start + len(gold_words) : start + len(gold_words) + 1],
        )
        gold_prefix = re.escape(gold_words[0][:3])
        name_match = re.search(rf"\b{before.title()}[ -](?i:{gold_prefix})", answer) if before.isalpha() else None
        is_prefixed = (
            before in _ENTITY_CHANGING_MODIFIERS
            and before not in question_words
            and (
                name_match
                or (
                    (has_one_extra_word or before in _NOUN_MODIFIERS.split())
                    and not before.endswith("ern")
                    and re.search(rf"{before}[ -]{gold_prefix}", answer)
                )
            )
        )
        if not is_prefixed and not (after == ("city",) and _REGION_QUESTION_PATTERN.search(question)):
            return False
        has_occurrence, answer_words = True, answer_words[start + len(gold_words) :]
    return has_occurrence


def find_enclosing_range(answer: str, gold: str) -> tuple[str, str] | None:
    """Return the bounds of a range in `gold`, such as "10-12 years", if it contains the number in `answer`."""
    match = _RANGE_PATTERN.search(normalize_text(gold))
    numbers = [value.number for *_, value in find_values(answer) if isinstance(value, Quantity)] if match else []
    return (
        (match[1], match[2])
        if match and len(numbers) == 1 and float(match[1]) <= numbers[0] <= float(match[2])
        else None
    )
