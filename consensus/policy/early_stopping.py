"""Early stopping: ends sampling once more samples are unlikely to change the decision.

After each round, `StoppingBounds` gives the likely range of the final score, given the partial score; before any
sample, that is a token-probability score. Sampling stops when the range excludes the threshold. The bounds are
fitted without labels and independently of the threshold, so the procedure defines an ordinary score
(`compute_bounded_scores`), whose threshold is certified in the usual way.
"""

from collections.abc import Sequence

import msgspec
import numpy as np

from consensus.core.records import is_stopped_before_sampling
from consensus.data.record_parser import deserialize_record
from consensus.data.score_table import RowMapping, ScoreTable
from consensus.scores.subsampling import compute_running_scores, has_secondary_claims
from consensus.stats.numerics import BoolArray, FloatArray


class StoppingBounds(msgspec.Struct, frozen=True):
    samples: int
    so_far: list[float]
    low: list[float]
    expected: list[float]
    high: list[float]

    def interpolate_bounds(self, scores: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        low, expected, high = (np.interp(scores, self.so_far, line) for line in (self.low, self.expected, self.high))
        return low, expected, high

    def should_stop(self, scores: FloatArray, threshold: FloatArray | float) -> BoolArray:
        low, _, high = self.interpolate_bounds(scores)
        return (low >= threshold) | (high < threshold)


def compute_bounded_scores(
    round_bounds: Sequence[StoppingBounds], rows: Sequence[RowMapping], method: str, scores: FloatArray
) -> FloatArray:
    """Return scores that reach a threshold exactly when the stopping rule would answer, at any sample count."""
    sample_counts = np.array(
        [
            len(row.get("samples") or ()) or (0 if is_stopped_before_sampling(row.get("meta", {})) else -1)
            for row in rows
        ]
    )
    sample_counts[[has_secondary_claims(row.get("sentences")) for row in rows]] = -1
    partial = compute_partial_scores(rows, method, [bounds.samples for bounds in round_bounds])
    for bounds in round_bounds:
        scores = np.where(
            sample_counts == bounds.samples,
            bounds.interpolate_bounds(scores if bounds.samples else partial[0])[1],
            scores,
        )
    return _clip_to_bounds(round_bounds, partial, scores)


def simulate_early_stopping(
    round_bounds: Sequence[StoppingBounds], score_table: ScoreTable, method: str, threshold: float | None
) -> FloatArray:
    """Return the `compute_bounded_scores` that fully sampled rows would have had with early stopping."""
    partial = compute_partial_scores(score_table.rows, method, [bounds.samples for bounds in round_bounds])
    final_scores = score_table.scores[method].copy()
    stopped = np.zeros(len(final_scores), np.bool_)
    for bounds in round_bounds:
        partial_scores = partial[bounds.samples]
        partial[bounds.samples] = np.where(stopped, np.nan, partial_scores)
        stops = ~stopped & bounds.should_stop(partial_scores, np.inf if threshold is None else threshold)
        final_scores[stops], stopped = bounds.interpolate_bounds(partial_scores[stops])[1], stopped | stops
    return np.where(score_table.refused, np.nan, _clip_to_bounds(round_bounds, partial, final_scores))


def _clip_to_bounds(
    round_bounds: Sequence[StoppingBounds], partial: dict[int, FloatArray], final_scores: FloatArray
) -> FloatArray:
    """Clip the final scores to each round's bounds. Earlier rounds take precedence."""
    for bounds in reversed(round_bounds):
        low, _, high = bounds.interpolate_bounds(partial[bounds.samples])
        final_scores = np.where(np.isnan(low), final_scores, np.clip(final_scores, low, high))
    return final_scores


def compute_partial_scores(rows: Sequence[RowMapping], method: str, counts: Sequence[int]) -> dict[int, FloatArray]:
    """Return each row's score on its first `count` samples, by count; NaN if it has fewer."""
    scores = np.full((len(rows), len(counts)), np.nan)
    for index, row in enumerate(rows):
        sample_indices = range(len(row.get("samples") or ()))
        if row.get("refused") or not (sample_indices or is_stopped_before_sampling(row.get("meta", {}))):
            continue
        is_replayed = row["confidence_by"].get(method) is not None and not has_secondary_claims(row.get("sentences"))
        row_counts = counts if is_replayed else [count for count in counts if not count]
        row_scores = (
            compute_running_scores(deserialize_record(row), method, sample_indices, row_counts) if row_counts else []
        )
        scores[index, : len(row_scores)] = row_scores
    return dict(zip(counts, scores.T, strict=True))
