"""Scores that aggregate an answer's claims. The defaults need every claim to hold: a mean would reward padding."""

from statistics import fmean

from consensus.scores.evidence import Evidence, Requirement
from consensus.scores.registry import method
from consensus.text.extraction.main_claim import is_definite_answer

_EVASION_PENALTY = 0.3
"""The score multiplier for an answer that offers alternatives or only restates the question."""


@method(Requirement.CONTEXT, Requirement.CLAIMS, default=True, about_answer=True, priority=55)
def context_support(evidence: Evidence) -> float:
    """The probability that the context supports every claim of the answer."""
    # The minimum, since the detector is calibrated on the whole answer's least supported token.
    worst = min((sentence.get("by_context", 1.0) for sentence in evidence.sentences), default=1.0)
    return worst * _compute_directness(evidence)


@method(Requirement.PARAGRAPHS, Requirement.CLAIMS, default=True, about_answer=True, priority=46)
def sentence_support(evidence: Evidence) -> float | None:
    """The mean of the claims' confidences."""
    return fmean(sentence["confidence"] for sentence in evidence.sentences) if evidence.sentences else None


@method(Requirement.PARAGRAPHS, Requirement.CLAIMS, default=True, about_answer=True, priority=48)
def weakest_sentence(evidence: Evidence) -> float | None:
    """The least of the claims' confidences."""
    return min((sentence["confidence"] for sentence in evidence.sentences), default=None)


def compute_secondary_support(evidence: Evidence) -> float:
    """Return the probability of the claims that clustering does not cover.

    Samples often omit several true claims at once, so only the lowest sample support counts.
    """
    worst = min((sentence.get("by_samples", 1.0) for sentence in evidence.sentences), default=1.0)
    return float(evidence.compute_cached(context_support) * worst)


def _compute_directness(evidence: Evidence) -> float:
    return (
        1.0
        if len(evidence.main_claim) < 12 or is_definite_answer(evidence.question, evidence.main_claim)
        else _EVASION_PENALTY
    )
