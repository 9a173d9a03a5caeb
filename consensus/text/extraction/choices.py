"""Matching of a reply to a choice of a multiple-choice question."""

import re
from collections.abc import Sequence

from consensus.text.extraction.answer import extract_answer
from consensus.text.markup import strip_markup
from consensus.text.matching.equivalence import is_equal_by_text_or_value
from consensus.text.normalization import normalize_text
from consensus.text.polarity import NEGATION_PATTERN

CHOICE_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"

_LABEL = r"[A-Za-z]|\d\d?|[ivxIVX]{2,4}"
_LEADING_LABEL_PATTERN = re.compile(
    rf"(?:(?i:option|choice|letter|la|选项?) ?)?(?:[(\[]+({_LABEL})[)\]]|({_LABEL})(?:[)\]:,、]|\.(?!\w)|$"
    r"|[^\x00-\u2fff]| [-(]| is\b))"
)
_INLINE_LABEL_PATTERN = re.compile(
    rf"(?:\b(?i:option|choice|letter|choose|pick|select|go with|is(?!n)|be|it's|say)|选择?)\W{{1,3}}({_LABEL})\b(?![-']"
    r"| [a-z]{2})"
    rf"|\b(?i:option|choice) \(?({_LABEL})\b|\(({_LABEL})\)|(?<![\w'])([A-Z])\) "
    r"|\b([A-Z]) is (?:the )?(?:correct|right|best)"
)
_REJECTION_PREFIX_PATTERN = re.compile(rf"(?:{NEGATION_PATTERN.pattern}|rule out|eliminate|than) (?:\w+ )?\(?$")
_REJECTION_SUFFIX_PATTERN = re.compile(r"[^.\n]{0,30}?\b(?:is|are) (?:not|wrong|incorrect)")
_ADDITIONAL_LABEL_PATTERN = re.compile(rf"[)\]]?(?:,| ?/| or| and|, or|, and) ?\(?(?:{_LABEL})(?:[).,]|$| or| and)")


def match_choice(
    answer: str, choices: Sequence[str], labels: Sequence[str] | None = None, label_first: bool = False
) -> int | None:
    """Return the index of the single choice that `answer` selects by text, label or letter, otherwise None."""
    text_match_index = _match_choice_text(answer, choices)
    if text_match_index is not None and not label_first:
        return text_match_index
    text = strip_markup(extract_answer(answer, "choice")).strip("*_\"' ")
    text_match_index = _match_choice_text(text, choices) if text_match_index is None else text_match_index
    label_indices = {letter: index for index, letter in enumerate(CHOICE_LETTERS[: len(choices)])}
    if labels:
        label_indices = ({} if labels[0].isalpha() else label_indices) | {
            label.upper(): index for index, label in enumerate(labels)
        }
    text = _strip_listed_choices(text, choices)
    if (match := _LEADING_LABEL_PATTERN.match(text)) and (label_first or text_match_index is None):
        label = match[1] or match[2]
        if _ADDITIONAL_LABEL_PATTERN.match(text, match.end(match.lastindex or 0)):
            return text_match_index
        if label.upper() in label_indices and not _REJECTION_SUFFIX_PATTERN.match(
            text, match.end(match.lastindex or 0)
        ):
            return label_indices[label.upper()]
    return _match_choice_in_prose(text, choices, label_indices) if text_match_index is None else text_match_index


def _strip_listed_choices(text: str, choices: Sequence[str]) -> str:
    """Remove an enumeration of all `choices` from `text`, so that it does not count as selecting the first."""
    patterns = [
        re.compile(rf"\(?\b{letter}[.):] {re.escape(choice)}", re.IGNORECASE)
        for letter, choice in zip(CHOICE_LETTERS, choices, strict=False)
    ]
    if all(pattern.search(text) for pattern in patterns):
        for pattern in patterns:
            text = pattern.sub("", text, count=1)
    return text


def _match_choice_text(answer: str, choices: Sequence[str]) -> int | None:
    if answer in choices:
        return choices.index(answer)
    indices = [index for index, choice in enumerate(choices) if normalize_text(choice) == normalize_text(answer)]
    if not indices and any(map(str.isdigit, answer)):
        indices = [index for index, choice in enumerate(choices) if is_equal_by_text_or_value("", answer, choice)]
    return indices[0] if indices and answer else None


def _match_choice_in_prose(text: str, choices: Sequence[str], label_indices: dict[str, int]) -> int | None:
    """Return the index of the only choice that is mentioned and not rejected. Labels take precedence over text."""

    def is_not_rejected(match: re.Match[str]) -> bool:
        return not _REJECTION_PREFIX_PATTERN.search(
            text, max(0, match.start() - 24), match.start()
        ) and not _REJECTION_SUFFIX_PATTERN.match(text, match.end())

    indices = set()
    for match in filter(is_not_rejected, _INLINE_LABEL_PATTERN.finditer(text)):
        label = match[match.lastindex or 0]
        if _ADDITIONAL_LABEL_PATTERN.match(text, match.end(match.lastindex or 0)):
            return None
        if label.upper() in label_indices and (not label.islower() or match[3]):
            indices.add(label_indices[label.upper()])
    if not indices:
        patterns = (
            re.compile(rf"(?<![\w.-]){re.escape(choice.rstrip('.'))}(?!\w|[.,]\d)", re.IGNORECASE) for choice in choices
        )
        indices = {
            index
            for index, pattern in enumerate(patterns)
            if len(choices[index]) > 1 and any(map(is_not_rejected, pattern.finditer(text)))
        }
        indices -= {i for i in indices for j in indices if i != j and choices[i].casefold() in choices[j].casefold()}
    return indices.pop() if len(indices) == 1 else None
