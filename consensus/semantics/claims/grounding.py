"""A claim's support from a context, and the check for a judge that has no trained detector."""

import re
from collections.abc import Generator, Sequence
from itertools import islice
from typing import NamedTuple

from consensus.core.records import Citation
from consensus.core.relations import Relation
from consensus.semantics.claims.retrieval import Excerpt, SentenceIndex, build_premise
from consensus.semantics.judge import Judge
from consensus.text.extraction.claims import Claim
from consensus.text.polarity import NEGATION_PATTERN
from consensus.text.stemming import extract_stems
from consensus.text.tokenization import is_number

type SupportCoroutine[T] = Generator[list[tuple[str, str]], list[Relation], T]
"""Checks one answer. It yields the (premise, claim) pairs that it needs, and is sent their relations."""

_NAME_PATTERN = re.compile(r"(?<=[\w,] )[A-Z][\w'-]+")
_MISSING_ENTITY_PENALTY = 0.2


class ClaimSupport(NamedTuple):
    claim: Claim
    probability: float
    is_contradicted: bool
    """If the claim is unsupported, whether the context contradicts it rather than omits it."""
    spans: list[list[int]]
    """The unsupported characters, which only a detector finds."""


def compute_claim_support(
    question: str, claims: Sequence[Claim], source: SentenceIndex, judge: Judge
) -> SupportCoroutine[list[ClaimSupport]]:
    """Check each claim by word overlap with its evidence and, if the judge supports it, by entailment."""
    is_short = len(claims) == 1 and claims[0].is_fragment
    evidence = [source.retrieve_evidence(claim, question, claim.is_fragment) for claim in claims]
    pairs = {
        index: (build_premise(excerpts), judge.format_claim(question, claim.text) if is_short else to_statement(claim))
        for index, (claim, excerpts) in enumerate(zip(claims, evidence, strict=True))
        if excerpts and judge.tells_entailment
    }
    relations = dict(zip(pairs, (yield list(pairs.values())) if pairs else (), strict=True))
    supports = []
    for index, (claim, excerpts) in enumerate(zip(claims, evidence, strict=True)):
        probability, contradiction = _compute_word_support(question, claim, excerpts, source), 0.0
        if relation := relations.get(index):
            # NLI often finds a true sentence neutral. But a name that occurs in the context need not be the answer.
            contradiction = relation.contradiction
            probability = max(relation.entailment, 0.0 if is_short else probability * (1 - contradiction))
        supports.append(ClaimSupport(claim, probability, contradiction > 0.5, []))
    return supports


def cite_evidence(support: ClaimSupport, question: str, answer: str, source: SentenceIndex) -> Citation:
    """Return the claim's verdict, with the sentence of the context that is closest to it and to its spans."""
    is_supported = support.probability >= 0.5
    citation = Citation(
        verdict="supported" if is_supported else "contradicted" if support.is_contradicted else "not mentioned"
    )
    claim, unsupported = support.claim, extract_stems(" ".join(answer[start:end] for start, end in support.spans))
    ranked = source.iter_evidence(claim, question, claim.is_fragment)
    if excerpts := list(ranked if unsupported else islice(ranked, 1)):
        is_negated = bool(NEGATION_PATTERN.search(support.claim.text))

        def rank_excerpt(excerpt: Excerpt) -> tuple[bool, int]:
            """A sentence that negates the spans is the evidence, even if another has more of their words."""
            overlap = len(excerpt.stems.intersection(unsupported))
            return overlap > 0 and bool(NEGATION_PATTERN.search(excerpt.text)) != is_negated, overlap

        passage, start, end, text, _ = max(excerpts, key=rank_excerpt)
        citation |= {"passage": passage, "start": start, "end": end, "text": text}
    return citation


def to_statement(claim: Claim) -> str:
    return f"{claim.antecedent} {claim.text}" if claim.is_fragment and claim.antecedent else claim.text


def _compute_word_support(question: str, claim: Claim, excerpts: Sequence[Excerpt], source: SentenceIndex) -> float:
    """Return the fraction of the claim's words in its evidence's passages, reduced if a name or a number is missing."""
    words = set(extract_stems(claim.text))
    # One shared word does not make a passage relevant.
    passages = [source.stems[item.passage] for item in excerpts if len(item.stems & words) >= min(2, len(words))]
    if not passages or not words:
        return 0.0
    missing = words.difference(extract_stems(question), *passages)
    names = extract_stems(" ".join(_NAME_PATTERN.findall(claim.text)))
    lacks_entity = any(is_number(word) or word in names for word in missing)
    return (1 - len(missing) / len(words)) * (_MISSING_ENTITY_PENALTY if lacks_entity else 1)
