"""Detection of mentions that an answer negates, hedges or rejects instead of asserting."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise

from consensus.text.polarity import NEGATION_PATTERN
from consensus.text.segmentation import split_sentences

type MentionPredicate = Callable[[str], bool]
"""Predicate that returns whether a text contains the gold answer."""

_EXCLUSION_PATTERN = re.compile(
    rf"{NEGATION_PATTERN.pattern}|(?i:\b(?:rather than|instead of|unlike|(?<!none )other than|except(?: for)?"
    r"|apart from|anything but)\b)"
)
_CLAUSE_PATTERN = re.compile(
    r"[,;:，；()—]\s|[，；()—]|\s(?:but|however|although|though|while|whereas|yet|because|until|who|which|that"
    r"|and(?= \w+ ))\s|而是",
    re.I,
)
_TRAILING_NEGATION_PATTERN = re.compile(
    r"\b(?:is|was|are|were)(?: not|n['’]t) (?:the|it|correct|right)\b|\b(?:is|was) (?:wrong|incorrect)\b"
    r"|\b(?:did not|didn['’]t)\W*$"
)
_DISJUNCTION_PATTERN = re.compile(r",?\s(?:or|and/or)\s|或者?|还是", re.IGNORECASE)
_HEDGE_PATTERN = re.compile(r"\b(?:either|maybe|perhaps|possibly|probably|could|might|else)\b", re.IGNORECASE)
_ALIAS_PATTERN = re.compile(
    r"\b(?:known as|called|referred to|termed?|named?|spel(?:t|led)|aka|also|simply|means?|meaning|translat\w+|more)\b",
    re.I,
)
_REPORTED_BELIEF_PATTERN = re.compile(
    r"(?i)\b(?:(?:many|some|people|often|commonly|widely|mistakenly)\b[^,.;]{0,20}\b(?:think|thought|believed?"
    r"|assumed?|say)|might think|at first)\b"
)
_CONCESSION_PATTERN = re.compile(
    r"(?i)(?:although|though|while|despite|contrary to)\b[^,]*\b(?:credited|attributed|thought|think|believed?"
    r"|assumed?|said|claimed?)\b[^,]*,"
)
_CONTRAST_PATTERN = re.compile(r"\b(?:but|however|actually|in fact)\b", re.IGNORECASE)


def is_asserted(
    question: str, answer: str, gold: str, has_mention: MentionPredicate, has_any_mention: MentionPredicate
) -> bool:
    """Return False if every mention of `gold` is negated, rejected by contrast, or one of several alternatives.

    `has_mention` tests for `gold`, and `has_any_mention` for any of the gold answers.
    """
    mention_sentences = [sentence for sentence in split_sentences(answer) if has_mention(sentence)] or [answer]
    return any(
        not _is_negated(question, sentence, gold, has_mention)
        and not _is_among_alternatives(
            sentence, gold, has_mention, has_any_mention, len(mention_sentences) == 1 and sentence == answer.strip()
        )
        and not _is_rejected_by_contrast(question, sentence, has_mention)
        for sentence in mention_sentences
    )


def _is_negated(question: str, sentence: str, gold: str, has_mention: MentionPredicate) -> bool:
    if NEGATION_PATTERN.search(gold):
        return False
    clauses = [clause for clause in _CLAUSE_PATTERN.split(sentence) if clause and has_mention(clause)] or [sentence]
    # The answer to a negated question may repeat the negation.
    echoes_negation = bool(NEGATION_PATTERN.search(question))

    def is_clause_negated(clause: str) -> bool:
        if negation := _EXCLUSION_PATTERN.search(clause):
            before, after = clause[: negation.start()], clause[negation.end() :]
            if not has_mention(before):
                return has_mention(
                    " ".join(after.split()[: len(gold.split()) + (1 if echoes_negation else 5)])
                ) or not (echoes_negation or has_mention(after))
        suffix = None if echoes_negation else _TRAILING_NEGATION_PATTERN.search(clause)
        return bool(suffix) and len(clause[: suffix.start()].split()) <= len(gold.split()) + 1  # type: ignore[union-attr]

    return all(map(is_clause_negated, clauses))


def _is_among_alternatives(
    sentence: str, gold: str, has_mention: MentionPredicate, has_any_mention: MentionPredicate, is_entire_answer: bool
) -> bool:
    """Detect a disjunction of candidates. An apposition ("Hypertension, or high blood pressure") is not one."""
    parts = _DISJUNCTION_PATTERN.split(re.sub(r"\((?:or|also)\b[^()]*\)", "", sentence))
    if len(parts) < 2 or _DISJUNCTION_PATTERN.search(gold) or _ALIAS_PATTERN.search(sentence):
        return False
    is_hedged = bool(_HEDGE_PATTERN.search(sentence))
    if len(parts) == 2 and not is_hedged and ", or " in sentence and "," not in parts[0]:
        return False
    window_size = len(gold.split()) + 1
    for before, after in pairwise(parts):
        left, right = before.split()[-window_size * (1 + before.count(",")) :], re.split(r"[,;(]", after)[0].split()
        sides = " ".join(left), " ".join(right[: window_size + 1])
        if (
            any(map(has_mention, sides))
            and not all(map(has_any_mention, sides))
            and (
                is_hedged
                or _are_alternatives(
                    left, right, is_entire_answer and len(sentence.split()) <= len(parts) * (window_size + 2)
                )
            )
        ):
            return True
    return False


def _are_alternatives(left: Sequence[str], right: Sequence[str], has_only_alternatives: bool) -> bool:
    """Return True for two names, two numbers, or an answer with no other text. Common nouns are usually synonyms."""
    if not left or not right or right[0].rstrip(".") in ("so", "thereabouts"):
        return False
    right_head = next((word for word in right if word not in ("the", "a", "an", "in", "on", "by")), right[0])
    return has_only_alternatives or all(
        word.lstrip("\"'*$")[:1].isupper() or word.lstrip("$")[:1].isdigit() for word in (left[-1], right_head)
    )


def _is_rejected_by_contrast(question: str, sentence: str, has_mention: MentionPredicate) -> bool:
    """Return whether the mention is the losing side of a comparison in `question`, or a reported misconception."""
    before, separator, after = sentence.partition(" than ")
    if separator and _DISJUNCTION_PATTERN.search(question) and has_mention(after) and not has_mention(before):
        comparative = re.search(r"(\w+er|(?:more|less) \w+)$", before)
        return not comparative or comparative[1] in question
    concession = _CONCESSION_PATTERN.match(sentence)
    if concession and not has_mention(sentence[concession.end() :]):
        return True
    reported_belief = _REPORTED_BELIEF_PATTERN.search(sentence)
    contrast = reported_belief and _CONTRAST_PATTERN.search(sentence, reported_belief.end())
    return bool(contrast) and not has_mention(sentence[contrast.end() :])  # type: ignore[union-attr]
