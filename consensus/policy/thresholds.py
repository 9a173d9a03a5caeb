"""Threshold selection. Each rule returns a threshold, or None to abstain on every row."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import bdtr

from consensus.stats.numerics import BoolArray, FloatArray, IntArray
from consensus.stats.threshold_counts import SortedScores

_MAX_STARTS = 6
"""The maximum number of starting points of the fixed-sequence test, among which delta is split."""
_CANDIDATE_SPACING = 0.01
"""The spacing of candidates, as a fraction of the rows. A finer grid only adds tests that can end a sequence."""


class LabeledSample(NamedTuple):
    scores: FloatArray
    correct: BoolArray
    min_thresholds: FloatArray | None = None
    """If labels were subsampled, a row counts only for thresholds between this and its score."""

    def sum_answered(self, thresholds: FloatArray, values: FloatArray | BoolArray) -> FloatArray:
        """Return, for each threshold, the sum of `values` over the answered rows that count for it."""
        totals = _sum_at_or_above(thresholds, self.scores, values)
        if self.min_thresholds is None:
            return totals
        return totals - _sum_at_or_above(np.nextafter(thresholds, np.inf), self.min_thresholds, values)

    def count_answered(self, thresholds: FloatArray) -> tuple[IntArray, IntArray]:
        """Return the number of answered rows and of errors at each threshold."""
        masks = (np.ones(len(self.scores), np.bool_), ~self.correct)
        row_counts, error_counts = (self.sum_answered(thresholds, mask).astype(np.intp) for mask in masks)
        return row_counts, error_counts


def certify_threshold(
    scores: FloatArray,
    correct: BoolArray,
    max_risk: float,
    delta: float,
    extra_samples: Sequence[LabeledSample] = (),
    min_thresholds: FloatArray | None = None,
    file_scores: FloatArray | None = None,
) -> float | None:
    """Return the lowest threshold with risk at most `max_risk`, with probability 1 - `delta` (Learn-then-Test).

    Candidates are tested in descending order with the exact binomial test. Delta is split among a few starting
    points, and a candidate that passes transfers its significance level to the next (the fallback procedure). The
    candidates and their levels depend only on the scores, never on the labels.

    A candidate must also pass on each of `extra_samples`, so the result holds if any one sample has independent
    rows. `min_thresholds` is as in `LabeledSample`. `file_scores` are the scores of the labeled and unlabeled rows
    from which the last sample was selected.
    """
    if len(scores) < compute_min_labels(max_risk, delta):
        return None
    values, answered_counts, _ = _compute_cumulative_counts(scores, correct)
    starts = _select_start_indices(answered_counts, max_risk, delta)
    steps = np.searchsorted(
        answered_counts,
        np.arange(answered_counts[starts[0]], answered_counts[-1], max(1, _CANDIDATE_SPACING * answered_counts[-1])),
    )
    candidates = np.unique([*starts, *steps, len(answered_counts) - 1])
    start_alphas = np.bincount(np.searchsorted(candidates, starts), minlength=len(candidates)) * (delta / len(starts))
    samples = [LabeledSample(scores, correct, min_thresholds), *extra_samples]
    limits = np.full(len(candidates), max_risk)
    if file_scores is not None:
        limits = (limits - _estimate_selection_bias(values[candidates], samples[-1], file_scores)).clip(0)
    row_counts, error_counts = np.stack([sample.count_answered(values[candidates]) for sample in samples], axis=1)
    p_values = bdtr(error_counts, row_counts, limits).max(axis=0)
    threshold, alpha = None, 0.0
    for candidate, start_alpha, p_value in zip(candidates, start_alphas, p_values, strict=True):
        alpha += start_alpha
        if alpha and p_value <= alpha:
            threshold = float(values[candidate])
        else:
            alpha = 0.0
    return threshold


def compute_min_labels(max_risk: float, delta: float) -> int:
    """Return the smallest sample size that passes the binomial test with zero errors."""
    return math.ceil(math.log(delta) / math.log1p(-max_risk))


def estimate_required_labels(
    scores: FloatArray,
    correct: BoolArray,
    max_risk: float,
    delta: float,
    extra_samples: Sequence[LabeledSample] = (),
    min_thresholds: FloatArray | None = None,
) -> int | None:
    """Estimate how many labels from this distribution would certify a threshold; None if no number would."""
    if not len(scores):
        return compute_min_labels(max_risk, delta)
    values, answered_counts, errors = _compute_cumulative_counts(scores, correct)
    # The error rate of fewer than 20 rows is too noisy to extrapolate.
    reliable_mask = answered_counts >= min(20, len(scores))
    samples = [LabeledSample(scores, correct, min_thresholds), *extra_samples]
    answered_counts, errors = np.stack([sample.count_answered(values[reliable_mask]) for sample in samples], axis=1)
    if not errors.any():
        return max(compute_min_labels(max_risk, delta), len(scores) + 1)
    for scale in np.geomspace(1.1, 1000, 80):
        p_values = bdtr(np.ceil(errors * scale), np.ceil(answered_counts * scale).astype(int), max_risk).max(axis=0)
        if (p_values <= delta / _MAX_STARTS).any():
            return int(float(f"{len(scores) * scale:.2g}"))
    return None


def select_min_cost_threshold(
    scores: FloatArray, correct: BoolArray, error_cost: float, deferral_cost: float
) -> float | None:
    if not len(scores):
        return None
    values, answered_counts, errors = _compute_cumulative_counts(scores, correct)
    savings = answered_counts * deferral_cost - errors * error_cost
    return float(values[savings.argmax()]) if savings.max() > 0 else None


def select_coverage_threshold(scores: FloatArray, coverage: float, total_count: int) -> float | None:
    """Return the highest threshold that answers `coverage` of `total_count` rows, or else every scored row."""
    target_count = min(math.ceil(coverage * total_count - 1e-9), len(scores))
    return float(np.sort(scores)[-target_count]) if target_count else None


def _compute_cumulative_counts(scores: FloatArray, correct: BoolArray) -> tuple[FloatArray, IntArray, IntArray]:
    sorted_scores = SortedScores(scores, correct)
    rows, error_counts = sorted_scores.counts
    return sorted_scores.values, rows[0].cumsum().astype(np.intp), error_counts[0].cumsum().astype(np.intp)


def _sum_at_or_above(thresholds: FloatArray, scores: FloatArray, values: FloatArray | BoolArray) -> FloatArray:
    """Return, for each threshold, the sum of `values` over the rows with at least that score."""
    order = np.argsort(scores)
    totals: FloatArray = np.append(values[order][::-1].cumsum()[::-1], 0.0)[np.searchsorted(scores[order], thresholds)]
    return totals


def _estimate_selection_bias(thresholds: FloatArray, sample: LabeledSample, file_scores: FloatArray) -> FloatArray:
    """Return, per threshold, the excess of the file's risk over the sample's that their scores explain.

    The result is at least 0. Score-dependent labeling that is too weak to detect can still bias the risk by a
    standard error.
    """
    sorted_scores = SortedScores(sample.scores, sample.correct)
    row_counts, error_counts = (counts[0] for counts in sorted_scores.counts)
    error_rates = isotonic_regression(error_counts / row_counts, weights=row_counts).x

    def compute_mean_error_rate(rows: LabeledSample) -> FloatArray:
        predictions = np.interp(rows.scores, sorted_scores.values[::-1], error_rates[::-1])
        return rows.sum_answered(thresholds, predictions) / rows.count_answered(thresholds)[0].clip(1)

    file_rows = LabeledSample(file_scores, np.ones(len(file_scores), np.bool_))
    return (compute_mean_error_rate(file_rows) - compute_mean_error_rate(sample)).clip(0)


def _select_start_indices(answered_counts: IntArray, max_risk: float, delta: float) -> IntArray:
    """Return threshold indices, log-spaced from the smallest row count that can pass to all rows."""
    min_rows = compute_min_labels(max_risk, delta / _MAX_STARTS)
    count = min(_MAX_STARTS, 1 + math.floor(3 * math.log2(max(answered_counts[-1] / min_rows, 1))))
    sizes: FloatArray = np.geomspace(min(min_rows, answered_counts[-1]), answered_counts[-1], count + 1)[:-1]
    return np.searchsorted(answered_counts, sizes - 1e-6)
