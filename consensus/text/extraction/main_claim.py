"""Selection and rule-based comparison of the main claim: the part of a reply that answers the question."""

import re
from functools import cached_property, lru_cache

from consensus.text.extraction.claims import Claim, extract_claims
from consensus.text.keywords import has_keyword
from consensus.text.polarity import NEGATION_PATTERN, parse_yes_no
from consensus.text.refusals import is_refusal
from consensus.text.stemming import extract_stems
from consensus.text.structured import canonicalize_code, extract_json_fields
from consensus.text.values.parsing import find_values, is_datetime_question, is_quantity_question, to_partial_datetime
from consensus.text.values.quantities import Quantity

_SINGLE_CLAIM_PATTERN = re.compile(r"[^\n.!?。！？\[(【]{0,300}[.。]?")
_FACTOID_PATTERN = re.compile(r"[?？]|^\W*(?:\w+ ){0,2}(?:wh(?:o|om|ose|at|ich|en|ere)|how|name)\b", re.IGNORECASE)
_OPEN_ENDED_QUESTION_PATTERN = re.compile(
    r"^\W*(?:why|how (?:to|do|does|did|can|could|should|would|is|are)|what (?:are|happened|do you)|describe|explain"
    r"|tell|write"
    r"|summari[sz]e|compare|list|(?:can|could) you)\b|^\W*$",
    re.IGNORECASE,
)
_YES_NO_QUESTION_PATTERN = re.compile(
    r"\W*(?:is|are|was|were|do|does|did|can|could|will|would|should|has|have|may|must)\b(?!.* or )", re.I
)
_CLAUSE_PATTERN = re.compile(r"\b(?:is|are|was|were|be|has|have|had|does|did|can|will)\b|'s\b|(?<!\S)(?:\S++ ){4}|。")
_ENTITY_PATTERN = re.compile(
    r"(?<![\w'’])[$€£]?[A-Z\dÀ-Þ][\w'’.:-]*(?:(?: |,? (?:and|or|&) | (?:of|de|van|von|the) "
    r"|, (?=\d)|(?<=\d),(?=\d))[$€£]?[A-Z\dÀ-Þ][\w'’.:-]*)*"
)
_HEDGE_PATTERN = re.compile(
    r"\b(?:either|could be|might be|may be|maybe|perhaps|possibly)\b[^.]{1,60}\bor\b|\bor (?:maybe|perhaps|possibly)\b",
    re.I,
)
_HEDGE_KEYWORDS = frozenset({"or"})
_NON_ENTITY_STEMS = frozenset(
    stem
    for word in ("The", "A", "It", "That", "This", "He", "She", "They", "According", "Based")
    for stem in extract_stems(word)
)
_NON_VERB_PATTERN = re.compile(r" (?!(?:is|was|are|were|has|had|won|wrote|\w+ed)\b)[a-z]")
_ENTITY_LIST_PATTERN = re.compile(r"\b[A-Z]\w*, (?:\w+ ){0,2}[A-Z]\w*,? and [A-Z]")
_VAGUE_QUANTIFIER_PATTERN = re.compile(
    r"\b(?:a (?:certain|number of|set|specific|limited|few)|some|several|various|varies|depends)\b"
)
_NAME_QUESTION_PATTERN = re.compile(r"\b(?:who(?:m|se)?|where)\b", re.I)
_YEARS_PATTERN = re.compile(r"\d{4}(?: \d{4})*")
_CONJUNCTION_PATTERN = re.compile(r" (?:and|or|&) ")
_CONTRAST_PATTERN = re.compile(
    r"\b(?:(?:al)?though|but|however|unlike|whereas|while|than|instead|former\w*|previous\w*|mistak\w+|often)\b", re.I
)
_MAX_LIST_LENGTH = 400


@lru_cache(maxsize=1 << 12)
def is_factoid_question(question: str) -> bool:
    """Return whether `question` asks for a single fact, so that one claim answers it and the rest are secondary."""
    return bool(_FACTOID_PATTERN.search(question)) and not _OPEN_ENDED_QUESTION_PATTERN.match(question)


@lru_cache(maxsize=1 << 12)
def is_yes_no_question(question: str) -> bool:
    return bool(_YES_NO_QUESTION_PATTERN.match(question))


def has_contrast(text: str) -> bool:
    return bool(_CONTRAST_PATTERN.search(text) or NEGATION_PATTERN.search(text))


def is_single_claim(answer: str) -> bool:
    """Fast check that most short answers pass. False does not imply that `answer` has several claims."""
    return bool(_SINGLE_CLAIM_PATTERN.fullmatch(answer)) and not answer.startswith("{")


def extract_main_claim(question: str, answer: str) -> str:
    if is_single_claim(answer) or is_refusal(answer) or extract_json_fields(answer):
        return answer
    claims = extract_claims(answer)
    if len(claims) > 1 and parse_yes_no(claims[0].text) is not None and len(claims[0].text.split()) < 4:
        # "Yes" may only accept a request ("Do you know who...?"), so the following main claim is included.
        return f"{claims[0].text} {select_main_claims(question, claims[1:])[0].text}"
    main_claims = select_main_claims(question, claims)
    if len(main_claims) > 1:
        return f"{', '.join(claim.text.rstrip('.') for claim in main_claims[:-1])} and {main_claims[-1].text}"[
            :_MAX_LIST_LENGTH
        ]
    return main_claims[0].text if main_claims else answer


def select_main_claims(question: str, claims: tuple[Claim, ...]) -> tuple[Claim, ...]:
    """Return the claim that answers `question`, or all list items if the answer is a list."""
    if len(claims) < 2 or parse_yes_no(claims[0].text) is not None:
        return claims[:1]
    if code_claims := [claim for claim in claims if canonicalize_code(claim.text)]:
        return (code_claims[0],)
    if claims[0].is_list_item and all(claim.is_fragment for claim in claims if claim.is_list_item):
        return tuple(claim for claim in claims if claim.is_list_item)
    question_stems = set(extract_stems(question))
    expects_quantity, expects_datetime = is_quantity_question(question), is_datetime_question(question)

    def compute_relevance(index: int) -> float:
        text = claims[index].text
        has_value = (expects_quantity or expects_datetime) and any(
            (expects_quantity and isinstance(value, Quantity)) or (expects_datetime and to_partial_datetime(value))
            for *_, value in find_values(text)
        )
        # The answer usually comes first, so the first claim gets a bonus.
        has_novel_stems = bool(set(extract_stems(text)) - question_stems)
        return (
            has_novel_stems
            + len(question_stems.intersection(extract_stems(text))) / max(len(question_stems), 1)
            + has_value
            + 0.4 * (index == 0)
        )

    return (claims[max(range(len(claims)), key=compute_relevance)],)


def propose_equivalence(question: str, first: str, second: str) -> bool | None:
    """Return whether two sentences give the same answer by lexical overlap, or None if undecided.

    The result is a proposal that the judge may override.
    """
    if is_yes_no_question(question):
        first_polarity, second_polarity = _infer_polarity(question, first), _infer_polarity(question, second)
        return None if None in (first_polarity, second_polarity) else first_polarity == second_polarity
    if not (_has_clause(first) or _has_clause(second)) or not is_factoid_question(question):
        return None
    left, right = _parse_statement(question, first), _parse_statement(question, second)
    if not (left.has_same_entity(right) or left.contains_answer(right) or right.contains_answer(left)):
        return None
    return None if left.is_negated != right.is_negated or left.is_enumeration or right.is_enumeration else True


def is_definite_answer(question: str, answer: str) -> bool:
    """Return False if `answer` offers alternatives, is vague about a requested number, or only restates `question`."""
    if _is_hedged(answer) and not is_yes_no_question(question) and not re.search(r"\b(?:can|how|options?)\b", question):
        return False
    if _VAGUE_QUANTIFIER_PATTERN.search(answer) and is_quantity_question(question) and not find_values(answer):
        return False
    if is_yes_no_question(question) or " or " in question or not answer.isascii() or not _has_clause(answer):
        return True
    answer_stems, question_stems = set(extract_stems(answer)), set(extract_stems(question))
    return (
        not is_factoid_question(question)
        or not answer_stems <= question_stems
        # An answer that repeats a small part of a long question quotes it, as from a passage in the prompt.
        or 2 * len(answer_stems) < len(question_stems)
        or not answer_stems
        or bool(NEGATION_PATTERN.search(answer))
    )


@lru_cache(maxsize=1 << 14)
def _has_clause(text: str) -> bool:
    return bool(_CLAUSE_PATTERN.search(text))


def _is_hedged(text: str) -> bool:
    return has_keyword(text, _HEDGE_KEYWORDS) and bool(_HEDGE_PATTERN.search(text))


class _Statement:
    """An answer to a factoid question. Each of its properties is computed once, for all the pairs that it is in."""

    def __init__(self, question: str, text: str) -> None:
        self.question, self.text = question, text
        self.stems, self.question_stems = frozenset(extract_stems(text)), extract_stems(question)
        self.novel_stems = self.stems.difference(self.question_stems)

    @cached_property
    def is_negated(self) -> bool:
        return bool(NEGATION_PATTERN.search(self.text))

    @cached_property
    def is_enumeration(self) -> bool:
        """Whether the text offers alternatives or lists several names."""
        return _is_hedged(self.text) or (" and " in self.text and bool(_ENTITY_LIST_PATTERN.search(self.text)))

    def has_same_entity(self, other: _Statement) -> bool:
        for left in self.entities:
            for right in other.entities:
                # A surname matches the full name, but one name does not match a conjunction of two.
                is_subset = (left <= right or right <= left) and "and" not in left ^ right
                if is_subset or (left <= other.stems and right <= self.stems and left & right):
                    return True
        return False

    def contains_answer(self, other: _Statement) -> bool:
        """Return whether the text has all novel stems of `other`, with no contrast and no competing entity."""
        answer_stems = other.novel_stems
        if not answer_stems or not answer_stems <= self.stems or _CONTRAST_PATTERN.search(self.text):
            return False
        subject = set(extract_stems(_extract_subject(self.text))) - _NON_ENTITY_STEMS
        if subject and subject.isdisjoint(answer_stems.union(self.question_stems)):
            return False
        return not any(
            _CONJUNCTION_PATTERN.search(name) and answer_stems.intersection(extract_stems(name))
            for name in _ENTITY_PATTERN.findall(self.text)
        )

    @cached_property
    def entities(self) -> list[frozenset[str]]:
        """The stems of the first name or number that is absent from the question, or else all novel stems.

        A sentence-initial capital does not prove that a word is a name, so the next entity is then also a candidate.
        """
        question, text, entities = self.question, self.text, []
        for match in _ENTITY_PATTERN.finditer(text):
            is_first_word = not match.start() and " " not in match[0]
            if is_first_word and _NON_VERB_PATTERN.match(text, match.end()):
                continue
            words = frozenset(extract_stems(match[0])).difference(self.question_stems, _NON_ENTITY_STEMS)
            # Ignore years if the question asks for a name.
            if not words or (_YEARS_PATTERN.fullmatch(" ".join(words)) and _NAME_QUESTION_PATTERN.search(question)):
                continue
            entities.append(words | {"and"} if _CONJUNCTION_PATTERN.search(match[0]) else words)
            if not is_first_word or _extract_subject(text):
                break
        return entities or ([self.novel_stems] if 0 < len(self.novel_stems) < 4 else [])


_parse_statement = lru_cache(maxsize=1 << 12)(_Statement)


def _extract_subject(text: str) -> str:
    """Return the entity at the start of `text` if a verb follows it, or an empty string."""
    match = _ENTITY_PATTERN.match(text)
    return (
        match[0]
        if match and text.startswith(" ", match.end()) and not _NON_VERB_PATTERN.match(text, match.end())
        else ""
    )


def _infer_polarity(question: str, text: str) -> bool | None:
    if (polarity := parse_yes_no(text)) is not None:
        return polarity
    question_stems = set(extract_stems(question))
    return (
        not NEGATION_PATTERN.search(text)
        if question_stems
        and question_stems <= set(extract_stems(text))
        and not set(extract_stems(text)) - question_stems
        else None
    )
