"""A bootstrap for many scores on the same rows, whose cost per resample barely depends on the row count.

The resample weights are drawn once, and nearly equal scores are merged, so that each metric sums over few thresholds.
"""

import math

import numpy as np

from consensus.stats.calibration_metrics import assign_bins
from consensus.stats.intervals import generate_resample_weights
from consensus.stats.numerics import BoolArray, FloatArray, IntArray, compute_logit
from consensus.stats.threshold_counts import ThresholdCounts

_MIN_QUANTILE_COUNT = 1024
_BLOCK_SIZE = 32


def precompute_resample_weights(cluster_count: int, resample_count: int, seed: int) -> list[FloatArray]:
    """Return the weights of `generate_resample_weights` as uint8, in column-major blocks of resamples."""
    chunks = generate_resample_weights(cluster_count, resample_count, seed)
    weights = np.concatenate([chunk.astype(np.uint8) for chunk in chunks])
    return [np.asfortranarray(weights[start : start + _BLOCK_SIZE]) for start in range(0, resample_count, _BLOCK_SIZE)]


def merge_close_scores(scores: FloatArray, bins: int) -> FloatArray:
    """Replace each score with the mean of its quantile, which must be much narrower than a metric's interval.

    No merge crosses one of the `bins` of the ECE, or an integer logit, which bounds the change in log loss.
    """
    values, inverse, counts = np.unique(scores, return_inverse=True, return_counts=True)
    quantile_count = max(_MIN_QUANTILE_COUNT, 4 * math.isqrt(len(scores)))
    if len(values) <= quantile_count:
        return scores
    quantiles = (counts.cumsum() - counts / 2) * quantile_count // len(scores)
    keys = np.array([quantiles, assign_bins(values, bins), np.floor(compute_logit(values, 1e-15, 1e-15))])
    labels = np.concatenate([[0], np.diff(keys).any(axis=0).cumsum()])[inverse]
    merged_scores: FloatArray = (np.bincount(labels, scores) / np.bincount(labels))[labels]
    return merged_scores


class ThresholdCounter:
    """Sums rows and their `losses` by descending score, as a sparse product with the cluster weights."""

    def __init__(
        self, scores: FloatArray, losses: FloatArray | BoolArray, cluster_ids: IntArray, cluster_count: int
    ) -> None:
        from scipy.sparse import csc_array  # Imported lazily, since a plain evaluation does not need it.

        thresholds, indices = np.unique(-scores, return_inverse=True)
        entries = np.concatenate([np.ones(len(losses), np.float32), losses])  # Exact for Boolean losses.
        coordinates = (np.concatenate([indices, indices + len(thresholds)]), np.tile(cluster_ids, 2))
        self._matrix = csc_array((entries, coordinates), shape=(2 * len(thresholds), cluster_count))
        self._matrix.eliminate_zeros()

    def compute_counts(self, cluster_weights: FloatArray) -> ThresholdCounts:
        """Return the counts under `cluster_weights`, of shape (resample, cluster)."""
        sums = self._matrix @ cluster_weights.T
        return ThresholdCounts(*(part.T.astype(np.float64, order="C") for part in np.split(sums, 2)))
