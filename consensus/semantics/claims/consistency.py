"""Estimate the probability of each claim from its support in the samples."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import compress
from statistics import fmean
from typing import NamedTuple

from consensus.core.relations import Relation
from consensus.semantics.claims.grounding import SupportCoroutine, to_statement
from consensus.semantics.claims.retrieval import build_premise, get_sentence_index
from consensus.semantics.judge import Judge
from consensus.text.extraction.claims import Claim, extract_claims
from consensus.text.refusals import is_refusal
from consensus.text.stemming import extract_stems
from consensus.text.structured import canonicalize_code, extract_json_fields

_SUPPORT_SCALE = 0.09
"""Maps a mean support of about 0.25 to probability 0.5, since a true claim rarely appears in every sample."""
_UNMENTIONED_PROBABILITY = 0.45
"""The probability of a secondary claim that no sample supports or contradicts."""
_MIN_INITIAL_SAMPLES, _INITIAL_SAMPLE_FRACTION = 4, 0.4
"""The minimum count and the fraction of the samples that NLI classifies for each claim in the first round."""
_MAX_SUPPORT_SPREAD = 0.7


class _Overlap(NamedTuple):
    sample: str
    fraction: float
    """The fraction of the claim's words that occur in the sample."""
    needs_nli: bool
    """Whether NLI could change the support that `fraction` implies."""


def compute_sample_support(
    question: str, claims: Sequence[Claim], samples: Sequence[str], judge: Judge, are_secondary: bool
) -> SupportCoroutine[list[float]]:
    """Return each claim's probability. A sample's support combines word overlap with NLI probabilities."""
    question_stems = set(extract_stems(question))
    proposed = [sample for sample in dict.fromkeys(samples) if claims and is_refusal(sample)]
    refusals = set(compress(proposed, judge.detect_refusals([(question, sample) for sample in proposed])))
    # Cached, since samples are often duplicates.
    get_overlap = cache(
        lambda claim, sample: _compute_overlap(claim, sample, question_stems, judge, sample in refusals)
    )
    overlaps = [[get_overlap(claim, sample) for sample in samples] for claim in claims]
    classified: list[dict[_Overlap, Relation]] = [{} for _ in claims]
    for select_samples in (_select_initial_samples, _select_remaining_samples):
        selected = [
            (index, overlap)
            for index, claim_overlaps in enumerate(overlaps)
            for overlap in select_samples(claim_overlaps, classified[index])
        ]
        pairs = [
            (
                build_premise(get_sentence_index((overlap.sample,)).retrieve_evidence(claims[index], question)),
                to_statement(claims[index]),
            )
            for index, overlap in selected
        ]
        for (index, overlap), relation in zip(selected, (yield pairs) if pairs else (), strict=True):
            classified[index][overlap] = relation
    return [
        _compute_claim_probability(claim_overlaps, relations, are_secondary)
        for claim_overlaps, relations in zip(overlaps, classified, strict=True)
    ]


def _compute_overlap(claim: Claim, sample: str, question_stems: set[str], judge: Judge, is_refused: bool) -> _Overlap:
    code = canonicalize_code(claim.text)
    if code or is_refused:
        return _Overlap(
            sample, float(bool(code) and any(code == canonicalize_code(c.text) for c in extract_claims(sample))), False
        )
    words = set(extract_stems(claim.text)) - question_stems or set(extract_stems(claim.text))
    is_repeated = any(claim.text == sample_claim.text for sample_claim in extract_claims(sample))
    overlap_fraction = len(words & get_sentence_index((sample,)).stems[0]) / len(words) if words else float(is_repeated)
    # NLI cannot change the result if the sample shares no word with the claim or contains it verbatim.
    return _Overlap(sample, overlap_fraction, judge.tells_entailment and overlap_fraction > 0 and not is_repeated)


def _select_initial_samples(overlaps: Sequence[_Overlap], _: object) -> list[_Overlap]:
    """Subsample by overlap rank with quadratic spacing: mostly the closest samples, but also typical ones."""
    ranked = sorted((overlap for overlap in overlaps if overlap.needs_nli), key=lambda overlap: -overlap.fraction)
    count = max(_MIN_INITIAL_SAMPLES, round(len(ranked) * _INITIAL_SAMPLE_FRACTION))
    if len(set(ranked)) <= count:
        return ranked
    return [ranked[max(step, step**2 * len(ranked) // count**2)] for step in range(count)]


def _select_remaining_samples(overlaps: Sequence[_Overlap], classified: Mapping[_Overlap, Relation]) -> list[_Overlap]:
    """Return the unclassified samples if the classified ones disagree, since extrapolation is then unreliable."""
    supports = [_compute_support(overlap.fraction, relation) for overlap, relation in classified.items()]
    has_disagreement = bool(supports) and max(supports) - min(supports) > _MAX_SUPPORT_SPREAD
    return (
        [overlap for overlap in overlaps if overlap.needs_nli and overlap not in classified] if has_disagreement else []
    )


def _compute_claim_probability(
    overlaps: Sequence[_Overlap], classified: Mapping[_Overlap, Relation], are_secondary: bool
) -> float:
    """Return the claim's probability, extrapolating from the classified samples to the unclassified ones."""
    supports = {overlap: _compute_support(overlap.fraction, relation) for overlap, relation in classified.items()}
    contradictions = {overlap: overlap.fraction * relation.contradiction for overlap, relation in classified.items()}
    if unclassified := {overlap for overlap in overlaps if overlap.needs_nli} - classified.keys():
        entailment_ratio = sum(supports.values()) / sum(overlap.fraction**0.5 for overlap in classified)
        contradiction = fmean(relation.contradiction for relation in classified.values())
        supports |= {overlap: min(entailment_ratio * overlap.fraction**0.5, 1.0) for overlap in unclassified}
        contradictions |= {overlap: overlap.fraction * contradiction for overlap in unclassified}
    support = fmean(supports.get(overlap, overlap.fraction) for overlap in overlaps)
    probability = support**2 / (support**2 + _SUPPORT_SCALE * (1 - support))
    mean_contradiction = fmean(contradictions.get(overlap, 0.0) for overlap in overlaps)
    return probability + (1 - probability) * _UNMENTIONED_PROBABILITY * (1 - mean_contradiction) * are_secondary


def compute_field_agreement(answer: str, samples: Sequence[str]) -> list[float]:
    """Return, for each field of a JSON answer, the fraction of the samples that have the same value."""
    others = [{field.path: field.key for field in extract_json_fields(sample)} for sample in samples]
    return [fmean(other.get(field.path) == field.key for other in others) for field in extract_json_fields(answer)]


def _compute_support(overlap_fraction: float, relation: Relation) -> float:
    # Most pairs are classified as neutral, so the signal is entailment relative to contradiction.
    entailment_ratio = relation.entailment / (relation.entailment + relation.contradiction or 1)
    return max(math.sqrt(entailment_ratio * overlap_fraction), relation.entailment)
