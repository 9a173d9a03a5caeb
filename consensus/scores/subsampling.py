"""Recompute a record's scores on a subset of its stored samples."""

import math
from collections.abc import Sequence
from statistics import fmean

from consensus.core.records import Record, Sentence
from consensus.core.relations import Relation
from consensus.scores.evidence import Evidence, Requirement, deduplicate_samples
from consensus.scores.registry import Method, get_builtin_methods
from consensus.semantics.answers import get_cluster_text, get_comparable_answer, get_comparable_samples
from consensus.semantics.claims.verification import extract_record_claims

_UNSTORED_REQUIREMENTS = frozenset(
    {
        Requirement.TO_ANSWER,
        Requirement.ALL_PAIRS,
        Requirement.PARAGRAPHS,
        Requirement.SECOND,
        Requirement.SAMPLE_STATES,
    }
)


def supports_subsampling(method: Method) -> bool:
    return (
        Requirement.SAMPLES in method.requirements
        and not method.asks
        and not method.requirements & _UNSTORED_REQUIREMENTS
    )


def has_secondary_claims(sentences: Sequence[Sentence] | None) -> bool:
    """Return whether secondary claims were scored, which rules out subsampling and early stopping.

    Records do not store each sample's support for those claims.
    """
    return any("by_samples" in sentence for sentence in sentences or ())


def compute_running_scores(record: Record, method: str, order: Sequence[int], counts: Sequence[int]) -> list[float]:
    """Return the score on the first `count` samples of `order`, for each count. Count 0 uses `compute_token_score`."""
    return [
        compute_clipped_score(method, build_subsample_evidence(record, order[:count]))
        if count
        else compute_token_score(record)
        for count in counts
        if count <= len(order)
    ]


def compute_token_score(record: Record) -> float:
    """Predict sample agreement from the answer's token probabilities. Return NaN for an answer with several claims.

    The result is the geometric mean of three token scores, which stops more rows early than any single one.
    """
    if not (logprobs := record.answer_logprobs) or record.kind == "long" or len(extract_record_claims(record)) > 1:
        return math.nan
    return math.exp(fmean([sum(logprobs), fmean(logprobs), logprobs[0]]))


def compute_clipped_score(method: str, evidence: Evidence) -> float:
    score = evidence.compute_cached(get_builtin_methods()[method])
    return math.nan if score is None else min(max(float(score), 0.0), 1.0)


def build_subsample_evidence(record: Record, sample_indices: Sequence[int]) -> Evidence:
    """Rebuild a scored record's evidence for `sample_indices` from its stored fields, without a model."""
    all_samples, answer = get_comparable_samples(record), get_comparable_answer(record)
    samples = [all_samples[index] for index in sample_indices]
    texts, text_indices, answer_text_index = deduplicate_samples(
        record, samples, main_claim := get_cluster_text(record, answer)
    )
    evidence = Evidence(
        question=record.question,
        main_claim=main_claim,
        sentences=record.sentences or [],
        answer=answer,
        samples=samples,
        unique_texts=texts,
        text_indices=text_indices,
        answer_text_index=answer_text_index,
        clusters=[record.clusters[index] for index in sample_indices] if record.clusters else [],
        answer_cluster=record.answer_cluster,
        answer_logprobs=record.answer_logprobs or [],
        sample_logprobs=[record.sample_logprobs[index] for index in sample_indices] if record.sample_logprobs else [],
    )
    if record.entailment:
        evidence.from_answer = [Relation(record.entailment[index], 0.0, False) for index in sample_indices]
    return evidence
