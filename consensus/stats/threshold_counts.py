"""Counts by unique score. The scores are sorted once; every metric, curve and resample is a sum over these counts."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from consensus.stats.numerics import BoolArray, FloatArray, IntArray


class ThresholdCounts(NamedTuple):
    """Row and error counts of shape (resample, threshold), by descending score. They are invariant to row order."""

    rows: FloatArray
    errors: FloatArray

    def compute_cumulative_counts(self) -> tuple[FloatArray, FloatArray]:
        return self.rows.cumsum(axis=1), self.errors.cumsum(axis=1)

    def add_unseen_rows(self, correct_counts: FloatArray, error_counts: FloatArray, is_optimistic: BoolArray) -> None:
        """Add correct rows at the highest score and errors at the lowest if optimistic; else the reverse."""
        resamples, top = np.arange(len(is_optimistic)), np.where(is_optimistic, 0, -1)
        self.rows[resamples, top] += correct_counts
        self.rows[resamples, -1 - top] += error_counts
        self.errors[resamples, -1 - top] += error_counts


class SortedScores:
    def __init__(self, scores: FloatArray, correct: BoolArray) -> None:
        self._scores, self._correct = scores, correct
        # Non-negative floats sort like their bit patterns. Packing the label into the lowest bit avoids an argsort.
        keys = (scores + 0.0).view(np.uint64) << np.uint64(1)
        keys |= ~correct
        keys.sort()
        error_counts = (keys[::-1] & np.uint64(1)).astype(np.float64)
        keys >>= np.uint64(1)
        ordered = keys.view(np.float64)[::-1]
        self._starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
        self.values: FloatArray = ordered[self._starts]
        rows = np.diff(self._starts, append=len(scores)).astype(np.float64)
        self.counts = ThresholdCounts(rows[None], self._sum_ties(error_counts[None]))

    @cached_property
    def order(self) -> IntArray:
        """Row indices by descending score."""
        return np.argsort(-self._scores)

    def compute_weighted_counts(self, weights: FloatArray) -> ThresholdCounts:
        """Return the counts under (resample, row) `weights`, whose columns follow `order`."""
        return ThresholdCounts(self._sum_ties(weights), self._sum_ties(weights * self._is_error))

    @cached_property
    def _is_error(self) -> FloatArray:
        return (~self._correct[self.order]).astype(np.float64)

    def _sum_ties(self, weights: FloatArray) -> FloatArray:
        return weights if len(self._starts) == weights.shape[1] else np.add.reduceat(weights, self._starts, axis=1)
