"""Prediction-rejection ratio for a real-valued answer quality."""

from collections.abc import Sequence

import numpy as np

from consensus.stats.coarse_bootstrap import ThresholdCounter
from consensus.stats.intervals import Estimate, count_minority_clusters, from_resamples, generate_resamples
from consensus.stats.metrics import LabeledScores, MetricConfig, MetricSet
from consensus.stats.numerics import BoolArray, FloatArray
from consensus.stats.ranking_metrics import compute_rejection_ratio


def compute_graded_metrics(
    series: LabeledScores, quality: FloatArray, options: MetricConfig, precomputed_weights: Sequence[FloatArray] = ()
) -> MetricSet:
    """Compute `graded_prr`. `quality` has any range, and higher is better. Binary labels are ignored."""
    if not len(quality) or not np.ptp(quality):
        return MetricSet(len(quality), {"graded_prr": Estimate(np.nan)})
    losses = (quality.max() - quality) / np.ptp(quality)
    by_score, by_quality = (
        ThresholdCounter(keys, losses, series.cluster_ids, series.cluster_count) for keys in (series.scores, quality)
    )

    def compute_ratio(cluster_weights: FloatArray, unseen: FloatArray, is_optimistic: BoolArray) -> FloatArray:
        counts, oracle_counts = by_score.compute_counts(cluster_weights), by_quality.compute_counts(cluster_weights)
        counts.add_unseen_rows(unseen[0], unseen[1], is_optimistic)
        oracle_counts.add_unseen_rows(unseen[0], unseen[1], np.ones_like(is_optimistic))
        return compute_rejection_ratio(counts, oracle_counts, options.max_rejection)

    unit_weights = np.ones((1, series.cluster_count))
    estimate = Estimate(float(compute_ratio(unit_weights, np.zeros((2, 1)), np.ones(1, np.bool_))[0]))
    if options.resamples:
        chunks = generate_resamples(
            series.cluster_ids, series.cluster_count, options.resamples, options.seed, precomputed_weights
        )
        estimate = from_resamples(estimate.value, np.concatenate([compute_ratio(*chunk) for chunk in chunks]))
    return MetricSet(
        len(quality), {"graded_prr": estimate}, minority_count=count_minority_clusters(losses > 0.5, series.cluster_ids)
    )
