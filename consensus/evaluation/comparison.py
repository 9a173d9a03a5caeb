"""Computes each method's metrics, the differences between methods, and per-group metrics."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from consensus.core.errors import ConsensusError
from consensus.data.grouping import Period, group_rows
from consensus.data.score_table import ScoreTable, assign_cluster_ids
from consensus.evaluation.cutoff import select_cutoff
from consensus.evaluation.diagnostics import collect_notes, find_confident_errors, find_uncertain_claims
from consensus.evaluation.evaluation import Evaluation
from consensus.evaluation.results import Difference, MethodMetrics, MethodOrigin, SubsetResult
from consensus.evaluation.sample_count_sweep import sweep_sample_counts
from consensus.evaluation.seed_grouping import group_runs_by_seed
from consensus.stats.coarse_bootstrap import merge_close_scores, precompute_resample_weights
from consensus.stats.graded_metrics import compute_graded_metrics
from consensus.stats.metrics import (
    LabeledScores,
    MetricConfig,
    MetricSet,
    compute_calibrated_metrics,
    compute_differences,
    compute_metrics,
)
from consensus.stats.numerics import BoolArray, FloatArray, IntArray, compute_log_softmax

_MAX_ROWS_TO_SORT = 1_000_000
"""Without intervals, row order affects only out-of-fold metrics, and above this size no displayed digit."""


class _ClusteredTable(NamedTuple):
    score_table: ScoreTable
    cluster_ids: IntArray


def compare_methods(
    files: Mapping[str, ScoreTable],
    options: MetricConfig,
    by: Sequence[str] = (),
    period: Period | None = None,
    by_k: bool = False,
) -> Evaluation:
    for score_table in files.values():
        if not _get_labeled_mask(score_table).any():
            raise ConsensusError(
                f"{score_table.name} has no labelled rows; score it with gold answers, add a correct column, "
                "or pass --labels"
            )
    ordered = {
        name: score_table
        if not options.resamples and len(score_table) > _MAX_ROWS_TO_SORT
        else score_table.sort_by_content()
        for name, score_table in files.items()
    }
    comparison = _Comparison(ordered, options, prefixed=len(files) > 1)
    methods = comparison.compute_all_metrics(calibrate=True)
    if by_k:
        comparison.add_metrics_by_k()
    ranked = [name for name in methods if methods[name]["auroc"] is not None and name not in comparison.duplicates]
    best = max(ranked, key=lambda name: methods[name]["auroc"] or 0, default=None)
    differences_from_best = {
        name: comparison.compute_difference(name, best) for name in ranked if best and name != best
    }
    cutoffs = {
        file: select_cutoff(score_table, _select_cutoff_score(file, comparison.origins, methods), options.risk)
        for file, score_table in ordered.items()
        if len(score_table) <= _MAX_ROWS_TO_SORT
    }
    return Evaluation(
        **vars(_summarize_subset(list(ordered.values()), methods)),
        options=options,
        files={name: _summarize_subset([score_table]) for name, score_table in ordered.items()},
        seed_groups=group_runs_by_seed(ordered),
        origins=comparison.origins,
        best=best,
        differences={name: difference for name, difference in differences_from_best.items() if difference},
        groups={column: _evaluate_groups(ordered, column, options, period) for column in by},
        duplicates=comparison.duplicates,
        confident_errors=find_confident_errors(ordered),
        uncertain_claims=find_uncertain_claims(ordered),
        cutoffs={file: cutoff for file, (cutoff, _) in cutoffs.items() if cutoff},
        recommendation="".join(text for _, text in cutoffs.values()) if len(files) == 1 else "",
        notes=collect_notes(ordered, {name: methods[name] for name in methods if name not in comparison.duplicates}),
        difference=comparison.compute_difference,
    )


def _select_cutoff_score(file: str, origins: Mapping[str, MethodOrigin], methods: Mapping[str, MethodMetrics]) -> str:
    aurocs = {origin.score: methods[name]["auroc"] or 0 for name, origin in origins.items() if origin.file == file}
    return "confidence" if "confidence" in aurocs else max(aurocs, key=aurocs.__getitem__)


class _Comparison:
    def __init__(self, files: Mapping[str, ScoreTable], options: MetricConfig, prefixed: bool) -> None:
        self._options, self._files = options, files
        cluster_ids, self._cluster_count = assign_cluster_ids(list(files.values()))
        self._methods: dict[str, tuple[_ClusteredTable, str]] = {}
        self.origins: dict[str, MethodOrigin] = {}
        for (file, score_table), table_cluster_ids in zip(files.items(), cluster_ids, strict=True):
            for score in score_table.scores:
                name = f"{file}: {score}" if prefixed else score
                self._methods[name] = (_ClusteredTable(score_table, table_cluster_ids), score)
                self.origins[name] = MethodOrigin(file, score, score_table.scales.get(score))
        self._metrics: dict[str, MethodMetrics] = {}

    @cached_property
    def duplicates(self) -> dict[str, str]:
        repeats: dict[str, str] = {}
        for name, (file, score) in self._methods.items():
            scores = file.score_table.scores
            for other in scores if score == "confidence" else ():
                if other != score and np.array_equal(scores[other], scores[score], equal_nan=True):
                    repeats.setdefault(name, name.removesuffix(score) + other)
        return repeats

    def compute_all_metrics(self, calibrate: bool) -> dict[str, MethodMetrics]:
        for name, (file, _) in self._methods.items():
            if name not in self.duplicates:
                series = self._build_labeled_scores(name, rows := self._get_scored_mask(name))
                self._metrics[name] = MethodMetrics(
                    self._compute_metric_set(name, rows),
                    missing=int(_get_answered_mask(file.score_table).sum()) - len(series.scores),
                    calibrated=compute_calibrated_metrics(series, self._options) if calibrate else None,
                )
        return {name: self._metrics[self.duplicates.get(name, name)] for name in self._methods}

    def add_metrics_by_k(self) -> None:
        """Fill in `by_k` of the results of `compute_all_metrics`."""
        sweeps = {file: sweep_sample_counts(score_table) for file, score_table in self._files.items()}
        options = self._options
        weights = (
            precompute_resample_weights(self._cluster_count, options.resamples, options.seed)
            if options.resamples
            else []
        )
        for name, (file, score, _) in self.origins.items():
            score_table = self._files[file]
            answered_mask = _get_answered_mask(score_table)
            for count, subsampled_scores in sweeps[file].get(score, {}).items():
                rows = answered_mask & ~np.isnan(subsampled_scores)
                if np.array_equal(
                    subsampled_scores[answered_mask], score_table.scores[score][answered_mask], equal_nan=True
                ):
                    metric_set = self._metrics[name].raw
                else:
                    series = self._build_labeled_scores(name, rows)._replace(scores=subsampled_scores[rows])
                    metric_set = _compute_with_coarse_intervals(series, self._get_quality(name, rows), options, weights)
                self._metrics[name].by_k[count] = MethodMetrics(metric_set, int(answered_mask.sum()) - metric_set.n)

    def compute_difference(self, first: str, second: str) -> Difference | None:
        for name in {first, second} - self._methods.keys():
            raise ConsensusError(f"unknown method {name!r}; expected one of {', '.join(self._methods)}")
        first_table, second_table = self._methods[first][0].score_table, self._methods[second][0].score_table
        rows = {first: self._get_scored_mask(first), second: self._get_scored_mask(second)}
        if first_table is second_table:
            shared = dict.fromkeys(rows, rows[first] & rows[second])
        elif first_table.has_unique_ids and second_table.has_unique_ids:
            ids = {first: first_table.ids or (), second: second_table.ids or ()}
            common = set(compress(ids[first], rows[first])).intersection(compress(ids[second], rows[second]))
            shared = {name: np.array([row_id in common for row_id in ids[name]]) for name in rows}
        else:
            return None
        if not shared[first].any():
            return None
        left, right = (
            self._metrics[self.duplicates.get(name, name)].raw
            if np.array_equal(shared[name], rows[name])
            else self._compute_metric_set(name, shared[name])
            for name in (first, second)
        )
        return Difference(first, second, left.n, compute_differences(left, right))

    def _compute_metric_set(self, name: str, rows: BoolArray) -> MetricSet:
        return _compute_metric_set(self._build_labeled_scores(name, rows), self._get_quality(name, rows), self._options)

    def _get_quality(self, name: str, rows: BoolArray) -> FloatArray | None:
        quality = self._methods[name][0].score_table.quality
        return None if quality is None else quality[rows]

    def _get_scored_mask(self, name: str) -> BoolArray:
        file, score = self._methods[name]
        return _get_answered_mask(file.score_table) & ~np.isnan(file.score_table.scores[score])

    def _build_labeled_scores(self, name: str, rows: BoolArray) -> LabeledScores:
        (score_table, cluster_ids), score = self._methods[name]
        refused_cluster_ids = cluster_ids[_get_labeled_mask(score_table) & score_table.refused]
        series = LabeledScores(
            score_table.scores[score], score_table.correct == 1, cluster_ids, self._cluster_count, refused_cluster_ids
        )
        series = series if rows.all() else series.select_rows(rows)
        distribution = score_table.distribution
        if distribution is None or distribution.score_name != score or (distribution.labels[rows] < 0).any():
            return series
        return series._replace(losses=compute_multiclass_losses(distribution.logits[rows], distribution.labels[rows]))


def _compute_metric_set(
    series: LabeledScores,
    quality: FloatArray | None,
    options: MetricConfig,
    precomputed_weights: Sequence[FloatArray] = (),
) -> MetricSet:
    metric_set = compute_metrics(series, options, precomputed_weights=precomputed_weights)
    if quality is None or not metric_set.n:
        return metric_set
    quality_mask = ~np.isnan(quality)
    graded = compute_graded_metrics(
        series.select_rows(quality_mask), quality[quality_mask], options, precomputed_weights
    )
    return dataclasses.replace(
        metric_set,
        estimates=metric_set.estimates | graded.estimates,
        minority_count=min(metric_set.minority_count, graded.minority_count),
    )


def _compute_with_coarse_intervals(
    series: LabeledScores, quality: FloatArray | None, options: MetricConfig, precomputed_weights: Sequence[FloatArray]
) -> MetricSet:
    """Return the exact metrics, with the sampling errors that they have once nearly equal scores are merged."""
    exact = _compute_metric_set(series, quality, dataclasses.replace(options, resamples=0))
    if not options.resamples:
        return exact
    if quality is not None:
        quality, quality_mask = quality.copy(), ~np.isnan(quality)
        quality[quality_mask] = merge_close_scores(quality[quality_mask], bins=1)
    series = series._replace(scores=merge_close_scores(series.scores, options.bins))
    coarse = _compute_metric_set(series, quality, options, precomputed_weights)
    estimates = {
        name: estimate._replace(value=exact.estimates[name].value) for name, estimate in coarse.estimates.items()
    }
    return dataclasses.replace(coarse, estimates=estimates, curve=exact.curve)


def compute_multiclass_losses(logits: FloatArray, labels: IntArray) -> dict[str, FloatArray]:
    log_probabilities = compute_log_softmax(logits)
    label_log_probabilities = log_probabilities[np.arange(len(labels)), labels]
    brier = np.exp(2 * log_probabilities).sum(axis=1) - 2 * np.exp(label_log_probabilities) + 1
    return {"multiclass_brier": brier, "multiclass_log_loss": -np.maximum(label_log_probabilities, np.log(1e-15))}


def _evaluate_groups(
    files: Mapping[str, ScoreTable], column: str, options: MetricConfig, period: Period | None
) -> dict[str, SubsetResult]:
    """Group the rows of all files jointly, so that they share quantile and period boundaries."""
    starts = np.cumsum([0, *map(len, files.values())])
    groups = {}
    for group, rows in group_rows(
        [v for table in files.values() for v in table.get_column(column)], column, period
    ).rows.items():
        group_tables = {
            name: score_table.select_rows(rows[(rows >= start) & (rows < start + len(score_table))] - start)
            for (name, score_table), start in zip(files.items(), starts, strict=False)
        }
        if group_tables := {
            name: group_table for name, group_table in group_tables.items() if _get_labeled_mask(group_table).any()
        }:
            methods = _Comparison(group_tables, options, prefixed=len(files) > 1).compute_all_metrics(calibrate=False)
            groups[group] = _summarize_subset(list(group_tables.values()), methods)
    return groups


def _summarize_subset(files: Sequence[ScoreTable], methods: dict[str, MethodMetrics] | None = None) -> SubsetResult:
    labeled_masks = [_get_labeled_mask(score_table) for score_table in files]
    n = sum(int(rows.sum()) for rows in labeled_masks)
    votes = [
        row["vote_correct"] for score_table in files for row in score_table.rows if row.get("vote_correct") is not None
    ]
    subset = SubsetResult(
        n=n,
        accuracy=sum(
            int(np.count_nonzero(rows & (table.correct == 1))) for table, rows in zip(files, labeled_masks, strict=True)
        )
        / n,
        refused=sum(int((table.refused & rows).sum()) for table, rows in zip(files, labeled_masks, strict=True)),
        unlabelled=sum(int((~rows & ~table.failed).sum()) for table, rows in zip(files, labeled_masks, strict=True)),
        failed=sum(int(score_table.failed.sum()) for score_table in files),
        vote_accuracy=sum(map(bool, votes)) / len(votes) if votes else None,
    )
    return dataclasses.replace(subset, methods=methods or {})


def _get_labeled_mask(score_table: ScoreTable) -> BoolArray:
    return ~np.isnan(score_table.correct) & ~score_table.failed


def _get_answered_mask(score_table: ScoreTable) -> BoolArray:
    return _get_labeled_mask(score_table) & ~score_table.refused
