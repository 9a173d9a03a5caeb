"""Parse gold answers from the layouts of common datasets."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from consensus.core.errors import RowError
from consensus.data.cells import parse_list, parse_structure, parse_text
from consensus.text.extraction.choices import CHOICE_LETTERS, match_choice

_MATH_TUPLE_PATTERN = re.compile(r"""(?=.*,)[\[(](?:[^\w'"]|\d|(?<=\\)[a-z]++|\b[a-z]\b)++(?<=[\])])""")
"""Matches an interval, point or vector, which is a single answer rather than a list."""
_STRING_LIST_PATTERN = re.compile(r"""\[\s*['"\]]""")


def parse_gold_answers(
    value: Any, choices: Sequence[str] | None, labels: Sequence[str] | None = None, is_cell: bool = True
) -> list[str] | None:
    """Return the accepted answers: None if `value` is blank (unknown), or an empty list if there is no answer."""
    if isinstance(value, str):
        if not value.strip():
            return None
        is_single_answer = _MATH_TUPLE_PATTERN.fullmatch(value.strip()) or not (
            is_cell or _STRING_LIST_PATTERN.match(value.strip())
        )
        if is_single_answer and not choices:
            return [value.rpartition("####")[2].strip()]
    value = parse_structure(value)
    if isinstance(value, Mapping):
        value = [value]
    if isinstance(value, list) and value and all(isinstance(answer, Mapping) for answer in value):
        return list(dict.fromkeys(text for answer in value for text in _extract_answer_texts(answer)))
    if choices:
        if isinstance(value, list | tuple):
            return [item if item in choices else _resolve_gold_choice(item, choices, labels) for item in value]
        return [_resolve_gold_choice(value, choices, labels)]
    if isinstance(value, str) and "####" in value:  # GSM8K's worked solution.
        return [value.rpartition("####")[2].strip()]
    return parse_list(value, "answers") if is_cell or not isinstance(value, str) else [value.strip()]


def _extract_answer_texts(answer: Mapping[Any, Any]) -> list[str]:
    """Extract TriviaQA's `value` and `aliases`, or SQuAD's `text`."""
    parts = {str(key).casefold(): part for key, part in answer.items()}
    values = [parts[key] for key in ("value", "aliases", "text") if key in parts]
    if not values:
        raise RowError(f"a gold answer object must have the key value, aliases or text, got {list(parts)[:10]}")
    return [text for part in values for text in ([part] if isinstance(part, str) else parse_list(part, "answers"))]


def _resolve_gold_choice(value: Any, choices: Sequence[str], labels: Sequence[str] | None) -> str:
    """Return the choice that the gold answer `value` refers to.

    The dataset's `labels` take precedence. An integer is a zero-based index, as in MMLU. A string may be a choice, a
    letter or an index, provided that all valid interpretations agree.
    """
    text = parse_text(value, "a gold answer").strip()
    if labels and text.upper() in (uppercase_labels := [label.upper() for label in labels]):
        return choices[uppercase_labels.index(text.upper())]
    interpretations = {}
    if text.isdecimal() and int(text) < len(choices):
        interpretations["a zero-based index"] = int(text)
    if isinstance(value, str):
        if len(text) == 1 and text.upper() in CHOICE_LETTERS[: len(choices)]:
            interpretations["a letter"] = CHOICE_LETTERS.index(text.upper())
        if (matched_index := match_choice(text, choices)) is not None:
            interpretations.setdefault("a choice's text", matched_index)
    candidates = {choices[index] for index in interpretations.values()}
    if not candidates:
        raise RowError(f"the gold answer {text!r} is not one of the choices, a choice's letter, or a zero-based index")
    if len(candidates) > 1:
        description = " or as ".join(
            f"{interpretation} ({choices[index]!r})" for interpretation, index in interpretations.items()
        )
        raise RowError(f"the gold answer {text!r} is ambiguous: it parses as {description}; give the text in a list")
    return candidates.pop()
