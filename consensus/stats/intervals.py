"""95% confidence intervals: bootstrap for metrics and their differences, Wilson for proportions."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from consensus.stats.calibration_metrics import CalibrationGaps
from consensus.stats.numerics import BoolArray, FloatArray, IntArray

Interval = tuple[float, float]

_Z_95 = 1.959963984540054
MIN_MINORITY_COUNT = 10
"""Minimum number of questions in the minority class for the sample variance to be reliable."""
_UNSEEN_GEOMETRIC_RATIO = 0.36
_POISSON_LOWER_BOUNDS = (0, 0.0513, 0.3554, 0.8177)
"""One-sided 95% lower bounds on a Poisson mean, for 0, 1, 2 and 3 successes."""
_CHUNK_SIZE = 100_000
"""Elements per chunk of resamples, chosen so that the counts fit in the CPU cache."""


class Estimate(NamedTuple):
    """A point estimate and its simulated sampling errors.

    Attributes:
        value: The point estimate; NaN if undefined.
        errors: Simulated (estimate - true value), of shape (scenario, resample). The interval covers each scenario,
            and the even and odd resamples separately, since they place unseen rows pessimistically and
            optimistically.
        withheld: The reason why no interval is reported, or an empty string.
    """

    value: float
    errors: FloatArray | None = None
    withheld: str = ""

    def interval(self) -> Interval | None:
        """Compute the 95% confidence interval.

        Returns:
            `(low, high)`, or None if it is withheld, there are no resamples, or most resamples are undefined.
        """
        if self.errors is None or self.withheld or math.isnan(self.value):
            return None
        ends = []
        for half in (self.errors[:, ::2], self.errors[:, 1::2]):
            defined = half[:, ~np.isnan(half).any(axis=0)]
            if 2 * defined.shape[1] < half.shape[1]:
                return None
            ends.append(np.quantile(defined, [0.025, 0.975], axis=1))
        return self.value - max(float(np.max(ends)), 0), self.value - min(float(np.min(ends)), 0)

    def subtract_paired(self, other: Estimate, question_count: int) -> Estimate:
        """Compute the paired difference from an estimate with the same resamples.

        Args:
            other: The estimate to subtract.
            question_count: The sample size, for a small-sample correction like Student's t.

        Returns:
            The estimate of `self - other`.
        """
        if self.errors is None or other.errors is None:
            return Estimate(self.value - other.value)
        errors = (self.errors[:, None] - other.errors).reshape(-1, self.errors.shape[1])
        return Estimate(self.value - other.value, errors * (1 + 4 / question_count), self.withheld or other.withheld)

    def subtract_unpaired(self, other: Estimate) -> Estimate:
        """Compute a conservative difference from the extremes of the two intervals.

        Args:
            other: The estimate to subtract.

        Returns:
            The estimate of `self - other`, which is valid without pairing.
        """
        left, right, value = self.interval(), other.interval(), self.value - other.value
        if left is None or right is None:
            return Estimate(value, withheld=self.withheld or other.withheld)
        return from_bounds(value, (left[0] - right[1], left[1] - right[0]))


def from_resamples(value: float, resampled: FloatArray) -> Estimate:
    """Build an estimate with a percentile interval."""
    return Estimate(value, (value - resampled)[None])


def from_gaps(observed: CalibrationGaps, resampled: FloatArray) -> Estimate:
    """Build the estimate of a calibration error, allowing for the upward bias of a norm of noisy gaps.

    The bias is largest where the true gaps are 0, and the plain bootstrap misses it. One scenario therefore sets
    insignificant gaps to 0, and the other linearizes the norm.
    """
    gaps, norm = observed.values[0], observed.norm
    noise = resampled - gaps
    significant_gaps = np.where(np.abs(gaps) > 3 * noise.std(axis=0), gaps, 0)
    step = 1e-6
    scenarios = [
        norm(significant_gaps + noise) - norm(significant_gaps),
        (norm(gaps + step * noise) - norm(gaps)) / step,
    ]
    return Estimate(float(norm(gaps)), np.array(scenarios))


def from_bounds(value: float, bounds: Interval) -> Estimate:
    return Estimate(value, np.broadcast_to(value - np.array(bounds)[:, None], (2, 2)))


class ResampleChunk(NamedTuple):
    """A chunk of bootstrap resamples."""

    weights: FloatArray
    unseen: FloatArray
    is_optimistic: BoolArray
    """Whether each resample places its unseen rows optimistically or pessimistically."""


def generate_resamples(
    cluster_ids: IntArray, cluster_count: int, count: int, seed: int, precomputed_weights: Sequence[FloatArray] = ()
) -> Iterator[ResampleChunk]:
    """Yield cluster-bootstrap resamples. An unseen question has the mean number of rows per cluster."""
    unseen = _sample_unseen_counts(count, seed) * round(len(cluster_ids) / np.count_nonzero(np.bincount(cluster_ids)))
    start = 0
    for weights in precomputed_weights or generate_resample_weights(cluster_count, count, seed):
        indices = np.arange(start, start + len(weights))
        yield ResampleChunk(weights, unseen[:, indices], indices % 2 == 1)
        start += len(weights)


def _sample_unseen_counts(resample_count: int, seed: int) -> FloatArray:
    """Return the numbers of correct and incorrect unseen rows to add, of shape (2, resample).

    The bootstrap cannot draw an unobserved case, such as a confident error when all five errors had low confidence,
    and would give zero-width intervals. The 97.5th percentile is 3 rows, as in the rule of three.
    """
    pairs = -(-resample_count // 2)
    counts = np.floor(np.log((np.arange(pairs) + 0.5) / pairs) / math.log(_UNSEEN_GEOMETRIC_RATIO))
    shuffled: FloatArray = np.random.default_rng([seed, 1]).permuted([counts, counts], axis=1)
    return shuffled.repeat(2, axis=1)[:, :resample_count]


def generate_resample_weights(cluster_count: int, resample_count: int, seed: int) -> Iterator[FloatArray]:
    """Yield draw counts of shape (resample, cluster). They are deterministic, so methods are paired."""
    generator = np.random.default_rng(seed)
    step = max(1, _CHUNK_SIZE // cluster_count)
    for start in range(0, resample_count, step):
        count = min(step, resample_count - start)
        indices = generator.integers(cluster_count, size=(count, cluster_count))
        indices[1:] += np.arange(1, count)[:, None] * cluster_count
        yield (
            np.bincount(indices.ravel(), minlength=count * cluster_count)
            .reshape(count, cluster_count)
            .astype(np.float64)
        )


def compute_wilson_interval(successes: float, row_count: float, z: float = _Z_95) -> Interval:
    """Return the Wilson interval, extended to the Poisson bound within 3 rows of 0 or 1, where it undercovers."""

    def compute_lower_bound(successes: float) -> float:
        half_width = z * math.sqrt(max(successes * (row_count - successes) / row_count, 0) + z**2 / 4)
        poisson_bound = (
            np.interp(successes, range(len(_POISSON_LOWER_BOUNDS)), _POISSON_LOWER_BOUNDS, right=math.inf) / row_count
        )
        return max(min((successes + z**2 / 2 - half_width) / (row_count + z**2), float(poisson_bound)), 0.0)

    return compute_lower_bound(successes), 1 - compute_lower_bound(row_count - successes)


def compute_effective_sample_size(successes: BoolArray, cluster_ids: IntArray) -> float:
    """Return the effective sample size of a proportion whose rows are clustered by question."""
    rows = np.bincount(cluster_ids)
    if rows.max(initial=0) <= 1:
        return len(successes)
    proportion = successes.mean()
    min_size = len(successes) ** 2 / float(rows @ rows)  # At an intraclass correlation of 1.
    sum_of_squares = float(np.sum((np.bincount(cluster_ids, successes) - proportion * rows) ** 2))
    if count_minority_clusters(successes, cluster_ids) < MIN_MINORITY_COUNT or not sum_of_squares:
        return min_size
    return float(
        np.clip(proportion * (1 - proportion) * len(successes) ** 2 / sum_of_squares, min_size, len(successes))
    )


def compute_proportion_interval(successes: BoolArray, cluster_ids: IntArray) -> Interval:
    rows = compute_effective_sample_size(successes, cluster_ids)
    return compute_wilson_interval(float(successes.mean()) * rows, rows)


def count_minority_clusters(successes: BoolArray, cluster_ids: IntArray) -> int:
    """Return the number of questions with a success or the number with a failure, whichever is smaller."""
    return min(int(np.count_nonzero(np.bincount(cluster_ids[rows]))) for rows in (successes, ~successes))
