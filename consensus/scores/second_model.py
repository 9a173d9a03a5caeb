"""Scores that use a second model's samples.

A consistently wrong model appears confident, but another model rarely makes the same error.
"""

from statistics import fmean

from consensus.core.records import Sentence
from consensus.scores.claim_support import context_support
from consensus.scores.evidence import Evidence, Requirement
from consensus.scores.registry import method
from consensus.scores.support import compute_main_support, compute_word_overlaps
from consensus.scores.token_probability import normalised_probability


@method(
    Requirement.SECOND,
    Requirement.SAMPLES,
    Requirement.FROM_ANSWER,
    Requirement.CLAIMS,
    default=True,
    about_answer=True,
    priority=72,
)
def joint_support(evidence: Evidence) -> float:
    """As `weighted_support`, but each claim's support is averaged over the two models."""
    return evidence.compute_cached(compute_joint_main_support) * _compute_joint_secondary_support(evidence)


@method(Requirement.SECOND, Requirement.CLAIMS, default=True, about_answer=True, priority=58)
def second_support(evidence: Evidence) -> float:
    """The support for every claim of the answer from the second model's samples."""
    worst = min((sentence.get("by_second", 1.0) for sentence in evidence.sentences), default=1.0)
    return float(
        evidence.compute_cached(compute_second_main_support) * worst * evidence.compute_cached(context_support)
    )


def compute_second_main_support(evidence: Evidence) -> float:
    if not evidence.second or not _has_main_claim(evidence):
        return 1.0
    entailment = fmean(relation.entailment for relation in evidence.second.from_answer)
    return float(entailment ** (1 / 3) * evidence.second.compute_cached(compute_word_overlaps)[0] ** (2 / 3))


def compute_joint_main_support(evidence: Evidence) -> float:
    first_support = (
        evidence.compute_cached(compute_main_support)
        if evidence.choice_probability is None
        else evidence.choice_probability
    )
    if not _has_main_claim(evidence):
        return first_support
    if evidence.answer_logprobs and evidence.choice_probability is None:
        first_support = first_support**0.75 * normalised_probability(evidence) ** 0.25
    # A weak second model gives uniformly low support, which lowers all scores but preserves their ranking.
    return float(first_support + evidence.compute_cached(compute_second_main_support)) / 2


def compute_joint_claim_support(sentence: Sentence) -> float:
    """Return a claim's mean support over the models that scored it, or 1 if neither did."""
    return fmean(
        [value for value in (sentence.get("by_samples"), sentence.get("by_second")) if value is not None] or [1]
    )


def _compute_joint_secondary_support(evidence: Evidence) -> float:
    return float(
        evidence.compute_cached(context_support)
        * min(map(compute_joint_claim_support, evidence.sentences), default=1.0)
    )


def _has_main_claim(evidence: Evidence) -> bool:
    return not evidence.sentences or not all("by_second" in sentence for sentence in evidence.sentences)
