"""CoCoA as published, with similarity from a cross-encoder."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

from consensus.core.records import Record
from consensus.scores.evidence import Requirement
from consensus.scores.model_provider import ModelProvider
from consensus.scores.registry import method
from consensus.semantics.answers import get_comparable_answer, get_comparable_samples
from consensus.semantics.llm_queries import ScoreResults

_cocoa_method = method(
    Requirement.SAMPLES,
    Requirement.ANSWER_LOGPROBS,
    asks=True,
    about_answer=True,
    on_request=True,
    priority=49,
    source="Vashurin et al. 2025, as in LM-Polygraph",
)


@_cocoa_method
def cocoa_msp(models: ModelProvider, records: Sequence[Record]) -> ScoreResults:
    """As `cocoa`, but with cross-encoder similarity, averaged over both directions."""
    return _compute_cocoa(models, records, sum)


@_cocoa_method
def cocoa_ppl(models: ModelProvider, records: Sequence[Record]) -> ScoreResults:
    """As `cocoa_msp`, but with the mean negative log-probability per token."""
    return _compute_cocoa(models, records, fmean)


def _compute_cocoa(
    models: ModelProvider, records: Sequence[Record], aggregate: Callable[[list[float]], float]
) -> ScoreResults:
    def build_symmetric_pairs(record: Record) -> list[tuple[str, str]]:
        answer = get_comparable_answer(record)
        return [pair for sample in get_comparable_samples(record) for pair in ((answer, sample), (sample, answer))]

    pairs = list(map(build_symmetric_pairs, records))
    distinct = list(dict.fromkeys(pair for record_pairs in pairs for pair in record_pairs))
    similarity = dict(zip(distinct, models.compute_similarities(distinct), strict=True))
    return [
        math.exp(aggregate(record.answer_logprobs or [0.0]) * (1 - fmean(map(similarity.__getitem__, record_pairs))))
        for record, record_pairs in zip(records, pairs, strict=True)
    ]
