"""Fuzzy word-level search for a gold answer inside an answer."""

import calendar
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from consensus.text.stemming import extract_stems
from consensus.text.tokenization import Words, extract_content_words, is_function_word, is_number, stem_word

_PARENTHETICAL_PATTERN = re.compile(r"\s*\([^()]*\)")
_FULL_NAME_PATTERN = re.compile(r"([A-Z][a-z]+) ([A-Z](?:\.|[a-z]+)) ([A-Z][a-z]+)")
_NAME_WITH_DESCRIPTION_PATTERN = re.compile(r"(?:(?:in|at|on|the) )+((?:[A-Z][\w-]+ )+)[a-z ]+")
_YEAR_PATTERN = re.compile(r"1\d{3}|20\d\d")
_MONTH_STEMS = frozenset(stem_word(month.casefold()) for month in calendar.month_name[1:])
_PHONETIC_SUBSTITUTIONS = {
    "ph": "f",
    "ck|k|q": "c",
    "y|j": "i",
    "z": "s",
    "[ao]e": "e",
    "ou": "o",
    "(?<=.)h": "",
    "re$": "er",
    "e$": "",
    r"(.)\1": r"\1",
}
_PUNCTUATION = "\"'“”‘’*()[],.;:!?"
_UNSEGMENTED_SCRIPT_PATTERN = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")


def list_alternatives(gold: str) -> set[str]:
    """Return `gold`, its text without parentheticals, each operand of an "or", and the name that it describes."""
    base_text = _PARENTHETICAL_PATTERN.sub("", gold)
    name_match = _NAME_WITH_DESCRIPTION_PATTERN.fullmatch(base_text)
    return {gold, base_text, *re.split(r",? or ", base_text), *(name_match.groups() if name_match else ())}


@lru_cache(maxsize=1 << 14)
def list_variants(gold: str) -> frozenset[str]:
    """Return the alternatives of `gold` and, for a full name, the variants with initials or no middle name."""
    variants = list_alternatives(gold)
    if name := _FULL_NAME_PATTERN.fullmatch(_PARENTHETICAL_PATTERN.sub("", gold)):
        first_name, middle_name, last_name = name.groups()
        variants |= {f"{first_name} {last_name}", f"{first_name[0]}. {middle_name[0]}. {last_name}"}
    return frozenset(variants)


def has_mention(question: str, answer: str, gold: str) -> bool:
    """Return whether `answer` contains `gold`, allowing respelling, reordering and distinctive partial matches."""
    question_words, answer_words, gold_words = (
        extract_content_words(question),
        extract_content_words(answer),
        extract_content_words(gold),
    )
    if not gold_words or not answer_words:
        return False
    if find_word_sequence(gold_words, answer_words) is not None:
        return True
    if _has_matching_initials(answer_words, gold):
        return True
    if _UNSEGMENTED_SCRIPT_PATTERN.search(
        gold
    ):  # Each character is a token here, so only an in-order match identifies a name.
        return False
    # Words that appear in the question are not evidence.
    expected = [word for word in gold_words if word not in question_words] or list(gold_words)
    actual = [word for word in answer_words if word not in question_words] or list(answer_words)
    phonetic_keys = set(map(_encode_phonetic, answer_words))
    matched = [word for word in expected if _encode_phonetic(word) in phonetic_keys]
    if len(matched) == len(expected):
        return not _has_swapped_roles(answer, gold)
    gold_keys = {*map(_encode_phonetic, gold_words), *(word[0] for word in gold_words)}
    extra_words = [word for word in actual if _encode_phonetic(word) not in gold_keys]
    if any(is_number(word) and word not in matched for word in expected) and any(map(is_number, extra_words)):
        return False
    if any(map(_YEAR_PATTERN.fullmatch, matched)) and all(is_number(word) or word in _MONTH_STEMS for word in expected):
        return _MONTH_STEMS.isdisjoint(extra_words)
    if not extra_words:
        return _is_distinctive_subset(matched, expected)
    # Matching most of a long gold answer suffices, unless the answer substitutes other words for the rest.
    if _has_word_substitution(answer_words, gold_words) or gold.count(",") > 1:
        return False
    return len(matched) >= 2 and len(matched) >= len(expected) * (0.6 if len(actual) > len(expected) + 1 else 0.75)


class Mention(NamedTuple):
    """The part of an answer that contains all words of a gold answer."""

    text: str
    """The matched words and any words between them, as written in the answer."""
    name: str
    """`text` extended by the capitalized words that follow it."""


def find_mention(answer: str, gold: str) -> Mention | None:
    """Return the shortest word sequence in `answer` that contains every word of `gold`, or None."""
    gold_words, tokens = extract_content_words(gold), answer.split()
    expected = set(map(_encode_phonetic, gold_words))
    last_index: dict[str, int] = {}
    spans = []
    for index, token in enumerate(tokens):
        phonetic_keys = expected.intersection(map(_encode_phonetic, extract_content_words(token)))
        last_index |= dict.fromkeys(phonetic_keys, index)
        if phonetic_keys and len(last_index) == len(expected):
            spans.append((min(last_index.values()), index + 1))
    if not spans:
        return None
    start, end = min(spans, key=lambda span: span[1] - span[0])
    name_end, is_bare_name = end, answer.istitle()
    while (
        name_end < len(tokens)
        and tokens[name_end][0].isupper()
        and (is_bare_name or tokens[name_end - 1][-1].isalpha())
    ):
        name_end += 1
    return Mention(*(" ".join(tokens[start:stop]).strip(_PUNCTUATION) for stop in (end, name_end)))


def has_other_name(answer: str, known_text: str) -> bool:
    """Return whether `answer` contains a capitalized word that is absent from `known_text`."""
    capitalized = " ".join(token for token in answer.split() if token[0].isupper())
    return not set(extract_stems(known_text)).issuperset(
        word for word in extract_stems(capitalized) if not is_function_word(word)
    )


def is_partial_answer(question: str, answer: str, gold: str) -> bool:
    """Return whether `answer` has a proper subset of the words of `gold`, ignoring words of `question`."""
    question_words, actual, expected = (
        set(map(_encode_phonetic, extract_content_words(text))) for text in (question, answer, gold)
    )
    return actual - question_words < expected - question_words


def _has_matching_initials(answer_words: Words, gold: str) -> bool:
    """Return whether `gold` is a name such as "B. R. Ambedkar" whose initials `answer_words` expands."""
    name = re.fullmatch(r"((?:[A-Z]\. ?)+)(\w+)", gold)
    initials, last_name = (re.findall(r"\w", name[1].lower()), extract_content_words(name[2])) if name else ([], ())
    end = find_word_sequence(last_name, answer_words) if last_name else None
    return end is not None and [word[0] for word in answer_words[max(0, end - len(initials)) : end]] == initials


def _has_swapped_roles(answer: str, gold: str) -> bool:
    """Detect a reordering such as "Spain beat Italy" for "Italy beat Spain". Lists and names may be in any order."""
    answer_words, gold_words = extract_content_words(answer), extract_content_words(gold)
    is_list = re.search(r"[,;&/]|\b(?:and|or|of)\b", f"{answer} {gold}")
    return len(gold_words) > 2 and sorted(answer_words) == sorted(gold_words) and not is_list and not gold.istitle()


def _has_word_substitution(answer_words: Words, gold_words: Words) -> bool:
    """Return whether the two sequences have equal length and differ in at most two positions."""
    return (
        len(answer_words) == len(gold_words) and sum(a != b for a, b in zip(answer_words, gold_words, strict=True)) <= 2
    )


def _is_distinctive_subset(matched: Sequence[str], expected: Sequence[str]) -> bool:
    """Return whether `matched` identifies the gold answer, as a surname or year does but not a first name."""
    numbers = [word for word in expected if is_number(word)]
    if numbers:
        return max(numbers, key=len) in matched
    return bool(matched) and (expected[-1] in matched or (len(matched) >= 2 and 2 * len(matched) >= len(expected)))


def find_word_sequence(gold_words: Words, answer_words: Words) -> int | None:
    """Return the start index of `gold_words` in `answer_words`, or None.

    Word boundaries may differ ("steam ship" and "steamship") unless `gold_words` contains a number.
    """
    target = "".join(gold_words)
    has_numbers = any(map(is_number, gold_words))
    for start in range(len(answer_words)):
        joined, end = "", start
        while end < len(answer_words) and len(joined) < len(target) and target.startswith(joined):
            joined, end = joined + answer_words[end], end + 1
        if joined == target and (not has_numbers or answer_words[start:end] == gold_words):
            return start
    return None


@lru_cache(maxsize=1 << 14)
def _encode_phonetic(word: str) -> str:
    """Return a key shared by spelling variants of a long word. Edit distance would conflate Iceland and Ireland."""
    if len(word) < 5 or is_number(word):
        return word
    for pattern, replacement in _PHONETIC_SUBSTITUTIONS.items():
        word = re.sub(pattern, replacement, word)
    return word
