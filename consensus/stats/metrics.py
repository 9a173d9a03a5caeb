"""All metrics of one score on one set of rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from consensus.core.errors import ConsensusError
from consensus.stats.calibration_metrics import Binning, CalibrationGaps, assign_bins
from consensus.stats.calibrators import (
    FOLD_COUNT,
    IsotonicCalibrator,
    PlattCalibrator,
    assign_folds,
    compute_brier_score,
    cross_val_predict,
)
from consensus.stats.coarse_bootstrap import ThresholdCounter
from consensus.stats.intervals import (
    MIN_MINORITY_COUNT,
    Estimate,
    Interval,
    compute_effective_sample_size,
    compute_proportion_interval,
    compute_wilson_interval,
    count_minority_clusters,
    from_bounds,
    from_gaps,
    from_resamples,
    generate_resamples,
)
from consensus.stats.numerics import BoolArray, FloatArray, IntArray
from consensus.stats.ranking_metrics import compute_ranking_metrics, compute_risk_coverage
from consensus.stats.threshold_counts import SortedScores, ThresholdCounts

_MIN_CALIBRATION_QUESTIONS = 4 * FOLD_COUNT
_MAX_CALIBRATION_ROWS = 100_000
_UNPAIRED_METRICS = ("coverage_at_risk", "risk_at_coverage", "log_loss")
"""Metrics that one row can change greatly, and by more for one score; paired resamples understate this."""
_SMALL_SAMPLE_REASON = f"it needs {MIN_MINORITY_COUNT} questions answered right and {MIN_MINORITY_COUNT} answered wrong"
_SPARSE_BINS_REASON = "it hangs on which bins happen to get a few rows"


@dataclass(frozen=True)
class MetricConfig:
    """Parameters of the metrics and their intervals. `consensus.evaluate` documents the fields."""

    bins: int = 10
    resamples: int = 1000
    risk: float = 0.1
    coverage: float = 0.8
    max_rejection: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.bins <= 1000:
            raise ConsensusError(f"bins must be in [1, 1000], got {self.bins}")
        if self.resamples and not 100 <= self.resamples <= 100_000:
            raise ConsensusError(f"resamples must be in [100, 100000], or 0 for no intervals, got {self.resamples}")
        if not 0 <= self.risk <= 1:
            raise ConsensusError(f"risk must be in [0, 1], got {self.risk}")
        for name, value in (("coverage", self.coverage), ("max_rejection", self.max_rejection)):
            if not 0 < value <= 1:
                raise ConsensusError(f"{name} must be in (0, 1], got {value}")


class LabeledScores(NamedTuple):
    """The scores and labels of one method. The rows of a question form a cluster, which is resampled whole."""

    scores: FloatArray
    correct: BoolArray
    cluster_ids: IntArray
    cluster_count: int
    refused_cluster_ids: IntArray
    """Cluster ids of the refused rows, which count only against coverage."""
    losses: Mapping[str, FloatArray] = {}
    """Additional per-row losses to average."""

    def select_rows(self, rows: BoolArray | IntArray) -> LabeledScores:
        losses = {name: loss[rows] for name, loss in self.losses.items()}
        return self._replace(
            scores=self.scores[rows], correct=self.correct[rows], cluster_ids=self.cluster_ids[rows], losses=losses
        )


class ReliabilityBin(NamedTuple):
    low: float
    high: float
    n: int
    confidence: float
    accuracy: float
    interval: Interval
    effective_n: float


class RiskCoverageCurve(NamedTuple):
    """The risk-coverage curve, with one point per unique score in descending order."""

    thresholds: FloatArray
    coverage: FloatArray
    risk: FloatArray


@dataclass(frozen=True)
class MetricSet:
    """The metrics of one score.

    Attributes:
        n: The number of rows.
        estimates: The estimate of each metric, by name.
        bins: The occupied bins of the reliability diagram.
        ece_if_calibrated: The expected ECE of a perfectly calibrated score with the same bin counts.
        curve: The risk-coverage curve; None if ranking metrics were not computed.
        minority_count: The number of questions in the minority class; 0 without resamples.
        accuracy_interval: The 95% interval of the accuracy; None without resamples.
    """

    n: int
    estimates: dict[str, Estimate] = field(default_factory=dict)
    bins: list[ReliabilityBin] = field(default_factory=list)
    ece_if_calibrated: float = float("nan")
    curve: RiskCoverageCurve | None = None
    minority_count: int = 0
    accuracy_interval: Interval | None = None


def compute_metrics(
    series: LabeledScores,
    options: MetricConfig,
    include_ranking: bool = True,
    precomputed_weights: Sequence[FloatArray] = (),
) -> MetricSet:
    n = len(series.scores)
    if not n:
        return MetricSet(0)
    sorted_scores = SortedScores(series.scores, series.correct)
    binning = Binning(sorted_scores, options.bins)

    def compute_from_counts(
        counts: ThresholdCounts, refused_counts: FloatArray
    ) -> tuple[dict[str, FloatArray], dict[str, CalibrationGaps]]:
        scalar_metrics, gaps = binning.compute_metrics(counts)
        if include_ranking:
            total_count = counts.rows.sum(axis=1) + refused_counts
            scalar_metrics = (
                compute_ranking_metrics(counts, total_count, options.risk, options.coverage, options.max_rejection)
                | scalar_metrics
            )
        return scalar_metrics, gaps

    scalar_metrics, gaps = compute_from_counts(
        sorted_scores.counts, np.array([len(series.refused_cluster_ids)], np.float64)
    )
    values = {name: float(value[0]) for name, value in scalar_metrics.items()}
    values |= {name: float(loss.mean()) for name, loss in series.losses.items()}
    estimates = {name: Estimate(value) for name, value in values.items()}
    estimates |= {name: Estimate(float(gap.norm(gap.values)[0])) for name, gap in gaps.items()}

    bins = _build_reliability_bins(series, binning, sorted_scores.counts, options.bins)
    curve = (
        RiskCoverageCurve(
            sorted_scores.values, *compute_risk_coverage(sorted_scores.counts, n + len(series.refused_cluster_ids))
        )
        if include_ranking
        else None
    )
    if not options.resamples:
        return MetricSet(n, estimates, bins, _simulate_calibrated_ece(bins), curve)

    resampled = _bootstrap_metrics(series, sorted_scores, compute_from_counts, options, precomputed_weights)
    estimates |= {name: from_resamples(value, resampled[name]) for name, value in values.items()}
    estimates |= {name: from_gaps(gap, resampled[name]) for name, gap in gaps.items() if name != "mce"}
    estimates["mce"] = from_bounds(estimates["mce"].value, _compute_mce_interval(bins))
    minority_count = count_minority_clusters(series.correct, series.cluster_ids)
    # The losses have no upper bound to assign to an unseen row, and the smooth ECE's bandwidth is itself estimated.
    for name in (*series.losses, "smooth_ece") if minority_count < MIN_MINORITY_COUNT else ():
        estimates[name] = Estimate(estimates[name].value, withheld=_SMALL_SAMPLE_REASON)
    accuracy = compute_proportion_interval(series.correct, series.cluster_ids)
    return MetricSet(n, estimates, bins, _simulate_calibrated_ece(bins), curve, minority_count, accuracy)


def compute_calibrated_metrics(series: LabeledScores, options: MetricConfig) -> MetricSet | None:
    calibrated = calibrate_out_of_fold(series, options.seed)
    if calibrated is None:
        return None
    metric_set = compute_metrics(calibrated, options, include_ranking=False)
    if options.resamples:
        metric_set.estimates["mce"] = Estimate(metric_set.estimates["mce"].value, withheld=_SPARSE_BINS_REASON)
    return metric_set


def _bootstrap_metrics(
    series: LabeledScores,
    sorted_scores: SortedScores,
    compute_from_counts: Callable[
        [ThresholdCounts, FloatArray], tuple[dict[str, FloatArray], dict[str, CalibrationGaps]]
    ],
    options: MetricConfig,
    precomputed_weights: Sequence[FloatArray],
) -> dict[str, FloatArray]:
    sorted_cluster_ids = series.cluster_ids[sorted_scores.order]
    counter = (
        ThresholdCounter(series.scores, ~series.correct, series.cluster_ids, series.cluster_count)
        if precomputed_weights
        else None
    )
    cluster_losses = {
        name: (np.bincount(series.cluster_ids, loss, series.cluster_count), loss.max())
        for name, loss in series.losses.items()
    }
    chunks = []
    for cluster_weights, unseen, is_optimistic in generate_resamples(
        series.cluster_ids, series.cluster_count, options.resamples, options.seed, precomputed_weights
    ):
        counts = (
            counter.compute_counts(cluster_weights)
            if counter
            else sorted_scores.compute_weighted_counts(cluster_weights.take(sorted_cluster_ids, axis=1))
        )
        means = {
            name: (cluster_weights @ loss_sums + unseen[1] * np.where(is_optimistic, 0, max_loss))
            / np.maximum(counts.rows.sum(axis=1) + unseen[1], 1)
            for name, (loss_sums, max_loss) in cluster_losses.items()
        }
        counts.add_unseen_rows(unseen[0], unseen[1], is_optimistic)
        scalar_metrics, gaps = compute_from_counts(counts, cluster_weights[:, series.refused_cluster_ids].sum(axis=1))
        chunks.append(scalar_metrics | means | {name: gap.values for name, gap in gaps.items()})
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def compute_differences(first: MetricSet, second: MetricSet) -> dict[str, Estimate]:
    """Return the metric differences between two scores on the same rows."""

    def subtract_estimates(name: str, left: Estimate, right: Estimate) -> Estimate:
        if name == "mce" and left.errors is not None:
            return Estimate(left.value - right.value, withheld=_SPARSE_BINS_REASON)
        minority_count = min(first.minority_count, second.minority_count)
        return (
            left.subtract_unpaired(right)
            if name in _UNPAIRED_METRICS or minority_count < MIN_MINORITY_COUNT
            else left.subtract_paired(right, minority_count)
        )

    shared = (name for name in first.estimates if name in second.estimates)
    return {name: subtract_estimates(name, first.estimates[name], second.estimates[name]) for name in shared}


def calibrate_out_of_fold(series: LabeledScores, seed: int) -> LabeledScores | None:
    """Return out-of-fold probabilities from Platt or isotonic calibration, whichever has the lower Brier score."""
    if len(series.scores) > _MAX_CALIBRATION_ROWS:
        series = series.select_rows(
            np.random.default_rng(seed).choice(len(series.scores), _MAX_CALIBRATION_ROWS, replace=False)
        )
    scores, correct = series.scores, series.correct
    if len(np.unique(series.cluster_ids)) < _MIN_CALIBRATION_QUESTIONS:
        return None
    folds = assign_folds(series.cluster_ids, seed)

    def predict_out_of_fold(calibrator_class: type[PlattCalibrator | IsotonicCalibrator]) -> FloatArray:
        return cross_val_predict(
            lambda train, test: calibrator_class.fit(scores[train], correct[train]).predict(scores[test]), folds
        )

    probabilities = min(
        predict_out_of_fold(PlattCalibrator),
        predict_out_of_fold(IsotonicCalibrator),
        key=lambda predicted: compute_brier_score(predicted, correct),
    )
    return series._replace(scores=probabilities, losses={})


def _build_reliability_bins(
    series: LabeledScores, binning: Binning, counts: ThresholdCounts, count: int
) -> list[ReliabilityBin]:
    is_repeated = np.bincount(series.cluster_ids).max() > 1
    bins = []
    for index, rows, correct_count, confidence in zip(
        *(array.tolist() for array in (binning.bins, *binning.compute_reliability(counts))), strict=True
    ):
        effective = rows
        if is_repeated:
            bin_mask = assign_bins(series.scores, count) == index
            effective = compute_effective_sample_size(series.correct[bin_mask], series.cluster_ids[bin_mask])
        interval = compute_wilson_interval(correct_count / rows * effective, effective)
        bins.append(
            ReliabilityBin(
                index / count,
                (index + 1) / count,
                int(rows),
                confidence / rows,
                correct_count / rows,
                interval,
                effective,
            )
        )
    return bins[::-1]


def _compute_mce_interval(bins: list[ReliabilityBin]) -> Interval:
    """Return the MCE interval from the per-bin intervals, with a Bonferroni-corrected lower bound."""
    z = NormalDist().inv_cdf(1 - 0.025 / len(bins))
    corrected_intervals = np.array(
        [
            compute_wilson_interval(
                reliability_bin.accuracy * reliability_bin.effective_n, reliability_bin.effective_n, z
            )
            for reliability_bin in bins
        ]
    )
    confidence = np.array([[reliability_bin.confidence] for reliability_bin in bins])
    lower_bound = np.max((corrected_intervals - confidence) * [1, -1])
    return max(float(lower_bound), 0.0), float(
        np.abs([reliability_bin.interval for reliability_bin in bins] - confidence).max()
    )


def _simulate_calibrated_ece(bins: list[ReliabilityBin]) -> float:
    rows, probabilities = (
        np.array([reliability_bin.n for reliability_bin in bins]),
        np.clip([reliability_bin.confidence for reliability_bin in bins], 0, 1),
    )
    correct_counts = np.random.default_rng(0).binomial(rows, probabilities, (200, len(bins)))
    return float(np.abs(correct_counts - rows * probabilities).sum(axis=1).mean() / rows.sum())
