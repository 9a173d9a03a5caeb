"""Scores based on the model's token probabilities."""

import math
from statistics import fmean

from consensus.scores.evidence import Evidence, Requirement
from consensus.scores.registry import method
from consensus.text.extraction.entity import find_entity_start


@method(Requirement.ANSWER_LOGPROBS, about_answer=True, priority=26)
def sequence_probability(evidence: Evidence) -> float:
    """The product of the probabilities of the answer's tokens."""
    return math.exp(sum(evidence.answer_logprobs))


@method(Requirement.ANSWER_LOGPROBS, about_answer=True, priority=24, source="Farquhar et al. 2024")
def normalised_probability(evidence: Evidence) -> float:
    """The geometric mean of the probabilities of the answer's tokens."""
    return math.exp(fmean(evidence.answer_logprobs))


@method(Requirement.ANSWER_LOGPROBS, about_answer=True, priority=22, source="Manakul et al. 2023")
def min_token_probability(evidence: Evidence) -> float:
    """The probability of the answer's least likely token."""
    return math.exp(min(evidence.answer_logprobs))


@method(Requirement.ANSWER_LOGPROBS, about_answer=True, priority=20)
def first_token_probability(evidence: Evidence) -> float:
    """The probability of the answer's first token."""
    return math.exp(evidence.answer_logprobs[0])


@method(Requirement.ANSWER_LOGPROBS, about_answer=True, priority=21, version=3)
def entity_token_probability(evidence: Evidence) -> float | None:
    """The probability of the first token of the answer entity (a name, number or word), after any introduction."""
    token_index = evidence.entity_token
    prefix = evidence.answer[: find_entity_start(evidence.question, evidence.answer)]
    if token_index is None and len(evidence.answer_logprobs) > 1 and any(map(str.isalnum, prefix)):
        return None  # Log-probabilities without their tokens cannot be aligned to the text.
    return math.exp(evidence.answer_logprobs[token_index or 0])


@method(Requirement.SAMPLE_LOGPROBS)
def naive_entropy(evidence: Evidence) -> float | None:
    """The entropy over token sequences, estimated as the samples' mean negative log-probability per token."""
    means = [fmean(logprobs) for logprobs in evidence.sample_logprobs if logprobs]
    return math.exp(fmean(means)) if means else None


@method(Requirement.CHOICE_PROBS, default=True, about_answer=True, priority=70)
def choice_probability(evidence: Evidence) -> float | None:
    """The probability of the answer's letter, normalized over the choice letters."""
    return evidence.choice_probability
