"""Recomputes sampling-based scores from the first k samples of each record."""

from collections.abc import Sequence
from functools import cache
from itertools import batched

import numpy as np

from consensus.core.errors import ConsensusError
from consensus.core.records import Record
from consensus.data.record_parser import deserialize_record
from consensus.data.score_table import ScoreTable
from consensus.evaluation.prefix_scores import VECTORIZED_METHODS, PrefixScorer
from consensus.scores.evidence import Evidence, Requirement
from consensus.scores.registry import get_builtin_methods
from consensus.scores.subsampling import (
    build_subsample_evidence,
    compute_clipped_score,
    has_secondary_claims,
    supports_subsampling,
)
from consensus.stats.numerics import FloatArray

_SAMPLE_COUNTS = (2, 3, 4, 5, 7, 10, 15, 20, 30, 50, 100, 200, 500)
_BATCH_SIZE = 512
_DECIMALS = 12
"""Equal scores must tie, although the order of summation changes their last bits."""


def sweep_sample_counts(score_table: ScoreTable) -> dict[str, dict[int, FloatArray]]:
    """Return each method's scores for each k. A method scores the same rows at every k, so that only k differs."""
    rows = score_table.rows if score_table.has_records else ()
    sample_counts = np.array([len(row.get("samples") or ()) for row in rows], np.intp)
    methods = [
        name
        for name in score_table.scores
        if name in get_builtin_methods() and supports_subsampling(get_builtin_methods()[name])
    ]
    if not methods or not sample_counts.any():
        raise ConsensusError(f"--by-k requires records with samples and a score from them; {score_table.name} has none")
    max_count = int(np.bincount(sample_counts)[1:].argmax()) + 1
    counts = [*(count for count in _SAMPLE_COUNTS if count < max_count), max_count]
    scores = np.full((len(counts), len(methods), len(score_table)), np.nan)
    selected_mask = (sample_counts >= max_count) & ~score_table.refused & ~score_table.failed
    for sample_count in np.unique(sample_counts[selected_mask]).tolist():
        row_indices = np.flatnonzero(selected_mask & (sample_counts == sample_count)).tolist()
        for indices in batched(row_indices, _BATCH_SIZE, strict=False):
            records = [deserialize_record(rows[index]) for index in indices]
            scores[:, :, indices] = _recompute_scores(records, methods, counts)
    return {name: dict(zip(counts, scores[:, index], strict=True)) for index, name in enumerate(methods)}


def _recompute_scores(records: Sequence[Record], methods: Sequence[str], counts: Sequence[int]) -> FloatArray:
    """Return the scores of `records`, which have equally many samples, with shape (count, method, record).

    A score is NaN if its stored value cannot be reproduced from all samples, as with another version of the score.
    """
    sample_count = len(records[0].samples or ())

    @cache
    def build_evidence(count: int) -> list[Evidence]:
        return [build_subsample_evidence(record, range(count)) for record in records]

    @cache
    def build_scorer(indices: tuple[int, ...]) -> PrefixScorer:
        return PrefixScorer([build_evidence(sample_count)[index] for index in indices])

    def compute_scores(method: str, indices: tuple[int, ...], count: int) -> FloatArray:
        if method not in VECTORIZED_METHODS:
            return np.array([compute_clipped_score(method, build_evidence(count)[index]) for index in indices])
        with np.errstate(invalid="ignore"):
            return np.clip(VECTORIZED_METHODS[method](build_scorer(indices), count), 0, 1).round(_DECIMALS)

    scores = np.full((len(counts), len(methods), len(records)), np.nan)
    for method_index, method in enumerate(methods):
        if indices := _find_rescorable_records(records, method):
            stored = np.array([records[index].confidence_by[method] for index in indices])
            is_reproducible = np.abs(compute_scores(method, indices, sample_count) - stored) <= 1e-9
            values = [stored if count == sample_count else compute_scores(method, indices, count) for count in counts]
            scores[:, method_index, indices] = np.where(is_reproducible, values, np.nan)
    return scores


def _find_rescorable_records(records: Sequence[Record], method: str) -> tuple[int, ...]:
    """Return the indices of the records that store both the score and its inputs."""
    requirements = get_builtin_methods()[method].requirements
    needs_claims, needs_entailment = Requirement.CLAIMS in requirements, Requirement.FROM_ANSWER in requirements
    return tuple(
        index
        for index, record in enumerate(records)
        if record.confidence_by.get(method) is not None
        and not (needs_claims and has_secondary_claims(record.sentences))
        and not (needs_entailment and not record.entailment)
    )
