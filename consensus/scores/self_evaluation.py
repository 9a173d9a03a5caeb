"""Self-evaluation scores, which make one additional, batched model request per record."""

from collections.abc import Sequence
from typing import NamedTuple

from consensus.core.errors import RowError
from consensus.core.records import Record
from consensus.scores.evidence import Requirement
from consensus.scores.model_provider import ModelProvider
from consensus.scores.registry import method
from consensus.semantics.llm_queries import (
    ScoreResults,
    compute_first_label_probability,
    generate_greedy_replies,
    generate_raw_replies,
)
from consensus.text.extraction.answer import extract_answer
from consensus.text.extraction.confidence import parse_confidence
from consensus.text.reasoning_tags import strip_reasoning
from consensus.text.refusals import is_refusal

_LABEL_REQUIREMENTS = (Requirement.MODEL, Requirement.MODEL_LOGPROBS)
_KADAVATH = "Kadavath et al. 2022"


class VerbalizedResult(NamedTuple):
    score: float | None
    reply: str


@method(*_LABEL_REQUIREMENTS, asks=True, about_answer=True, priority=16, source=f"the idea of {_KADAVATH}")
def p_true(models: ModelProvider, records: Sequence[Record]) -> ScoreResults:
    """P(True) normalized against P(False) when the model is asked, with four examples, if the answer is correct."""
    return compute_first_label_probability(models.backend, models.get_template("p_true"), records)


@method(*_LABEL_REQUIREMENTS, asks=True, about_answer=True, on_request=True, priority=15, source=_KADAVATH)
def p_true_kadavath(models: ModelProvider, records: Sequence[Record]) -> ScoreResults:
    """P(A) normalized against P(B) under the paper's zero-shot prompt, "(A) True (B) False"."""
    return compute_first_label_probability(models.backend, models.get_template("p_true_kadavath"), records)


@method(
    *_LABEL_REQUIREMENTS,
    Requirement.SAMPLES,
    asks=True,
    about_answer=True,
    on_request=True,
    priority=15,
    source=_KADAVATH,
)
def p_true_brainstormed(models: ModelProvider, records: Sequence[Record]) -> ScoreResults:
    """As `p_true_kadavath`, under the paper's prompt that first shows five samples."""
    return compute_first_label_probability(models.backend, models.get_template("p_true_brainstormed"), records)


@method(Requirement.MODEL, asks=True, about_answer=True, priority=14, version=3, source="Tian et al. 2023")
def verbalized(models: ModelProvider, records: Sequence[Record]) -> list[VerbalizedResult | RowError]:
    """The probability that the model states for the answer under the paper's two-turn prompt, or null if none."""
    replies = generate_raw_replies(models.backend, models.get_template("verbalized"), records)
    return [
        reply if isinstance(reply, RowError) else VerbalizedResult(_parse_probability(strip_reasoning(reply)), reply)
        for reply in replies
    ]


@method(Requirement.MODEL, asks=True, about_answer=True, priority=10)
def would_answer(models: ModelProvider, records: Sequence[Record]) -> ScoreResults:
    """A baseline: 1 if the model still answers when the prompt allows it to refuse, otherwise 0."""
    replies = generate_greedy_replies(models.backend, models.get_template("would_answer"), records)
    return [reply if isinstance(reply, RowError) else float(not is_refusal(extract_answer(reply))) for reply in replies]


def _parse_probability(reply: str) -> float | None:
    """Parse a stated confidence. The prompt asks for only the probability, so a bare number is accepted too."""
    probability = parse_confidence(reply)
    return parse_confidence(f"Probability: {reply}") if probability is None else probability
