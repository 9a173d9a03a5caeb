"""Calibration metrics: ECE, MCE, smooth ECE, Brier score and log loss."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from consensus.stats.numerics import FloatArray, IntArray
from consensus.stats.threshold_counts import SortedScores, ThresholdCounts

_GRID_SIZE = 128
"""Grid size of the smooth ECE. Cells hold exact residual sums, so it limits only the minimum bandwidth."""
_LOG_LOSS_EPSILON = 1e-15


class CalibrationGaps(NamedTuple):
    """Accuracy minus confidence, of shape (resample, bin), and the norm that reduces it to a calibration error."""

    values: FloatArray
    norm: Callable[[FloatArray], FloatArray]


def compute_l1_norm(gaps: FloatArray) -> FloatArray:
    total: FloatArray = np.abs(gaps).sum(axis=-1)
    return total


def compute_max_norm(gaps: FloatArray) -> FloatArray:
    largest: FloatArray = np.abs(gaps).max(axis=-1)
    return largest


def assign_bins(values: FloatArray, bins: int) -> IntArray:
    """Return indices of [low, high) bins; the last is closed. The tolerance puts float32 0.7 in [0.7, 0.8)."""
    return np.minimum((values * bins + bins * 6e-8).astype(np.intp), bins - 1)


class Binning:
    """All binnings of one score. Counts are summed once, over the common refinement of the bin edges."""

    def __init__(self, sorted_scores: SortedScores, bins: int) -> None:
        self._values = values = sorted_scores.values
        rows = sorted_scores.counts.rows[0]
        # Tied scores are assigned by their middle rank, so a tie is never split across bins.
        middle_ranks = rows.cumsum() - rows / 2
        equal_count = np.searchsorted(middle_ranks, np.arange(bins) * (rows.sum() / bins))
        starts = [
            _find_bin_starts(values, bins),
            np.unique(equal_count[equal_count < len(values)]),
            _find_bin_starts(values, _GRID_SIZE),
        ]
        self._cells = np.unique(np.concatenate(starts))
        self._equal_width_starts, self._equal_count_starts, self._grid_starts = (
            np.searchsorted(self._cells, bin_starts) for bin_starts in starts
        )
        self.bins = assign_bins(values[starts[0]], bins)
        self._brier, self._brier_error_term = (1 - values) ** 2, 2 * values - 1
        self._log_loss = -np.log(np.maximum(values, _LOG_LOSS_EPSILON))
        self._log_loss_error_term = -np.log(np.maximum(1 - values, _LOG_LOSS_EPSILON)) - self._log_loss
        self._grid_cells = assign_bins(values[starts[2]], _GRID_SIZE)
        size, correct_counts, confidence = self._sum_cells(sorted_scores.counts)
        self._kernel = self._fit_kernel(
            np.add.reduceat(correct_counts - confidence, self._grid_starts, axis=1) / size.sum()
        )

    def compute_metrics(self, counts: ThresholdCounts) -> tuple[dict[str, FloatArray], dict[str, CalibrationGaps]]:
        """Return the proper scoring rules, and the gaps of each calibration error."""
        size, correct_counts, confidence = self._sum_cells(counts)
        total = np.maximum(size.sum(axis=1, keepdims=True), 1)

        def sum_gaps(starts: IntArray) -> FloatArray:
            return np.add.reduceat(correct_counts - confidence, starts, axis=1)

        losses = {
            "brier": (counts.rows @ self._brier + counts.errors @ self._brier_error_term) / total[:, 0],
            "log_loss": (counts.rows @ self._log_loss + counts.errors @ self._log_loss_error_term) / total[:, 0],
        }
        with np.errstate(invalid="ignore"):  # A bin may be empty in a resample.
            per_row = sum_gaps(self._equal_width_starts) / np.add.reduceat(size, self._equal_width_starts, axis=1)
        return losses, {
            "ece": CalibrationGaps(sum_gaps(self._equal_width_starts) / total, compute_l1_norm),
            "ece_equal_count": CalibrationGaps(sum_gaps(self._equal_count_starts) / total, compute_l1_norm),
            "smooth_ece": CalibrationGaps((sum_gaps(self._grid_starts) / total) @ self._kernel, compute_l1_norm),
            "mce": CalibrationGaps(np.nan_to_num(per_row), compute_max_norm),
        }

    def compute_reliability(self, counts: ThresholdCounts) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the row count, correct count and confidence sum of each occupied equal-width bin."""
        size, correct_counts, confidence = (
            np.add.reduceat(sums[0], self._equal_width_starts) for sums in self._sum_cells(counts)
        )
        return size, correct_counts, confidence

    def _sum_cells(self, counts: ThresholdCounts) -> tuple[FloatArray, FloatArray, FloatArray]:
        size = np.add.reduceat(counts.rows, self._cells, axis=1)
        error_counts = np.add.reduceat(counts.errors, self._cells, axis=1)
        return size, size - error_counts, np.add.reduceat(counts.rows * self._values, self._cells, axis=1)

    def _fit_kernel(self, gaps: FloatArray) -> FloatArray:
        """Return the kernel whose bandwidth equals the smoothed error, as in relplot."""
        basis = _build_cosine_basis()[self._grid_cells]
        spectrum = gaps[0] @ basis
        low, high = 1 / _GRID_SIZE, 1.0
        for _ in range(14):
            middle = (low + high) / 2
            smoothed = _build_cosine_basis() @ (spectrum * _compute_gaussian_spectrum(middle))
            low, high = (middle, high) if compute_l1_norm(smoothed) > middle else (low, middle)
        kernel: FloatArray = (basis * _compute_gaussian_spectrum(high)) @ _build_cosine_basis().T
        return kernel


def _find_bin_starts(descending: FloatArray, bins: int) -> IntArray:
    """Return the start index of each occupied equal-width bin, by binary search."""
    lower_edges = (np.arange(1, bins) - bins * 6e-8) / bins
    starts = np.unique([0, *(len(descending) - np.searchsorted(descending[::-1], lower_edges))])
    occupied_starts: IntArray = starts[starts < len(descending)]
    return occupied_starts


@cache
def _build_cosine_basis() -> FloatArray:
    """Return the orthonormal (cell, frequency) basis that diagonalizes a Gaussian kernel reflected at 0 and 1."""
    basis = np.cos(np.pi * np.outer(np.arange(_GRID_SIZE) + 0.5, np.arange(_GRID_SIZE)) / _GRID_SIZE)
    normalized: FloatArray = basis / np.linalg.norm(basis, axis=0)
    return normalized


def _compute_gaussian_spectrum(bandwidth: float) -> FloatArray:
    return np.exp(-0.5 * (np.pi * bandwidth * np.arange(_GRID_SIZE)) ** 2)
