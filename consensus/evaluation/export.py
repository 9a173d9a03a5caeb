"""Exports an evaluation as rows, for data frames and for CSV, Markdown and LaTeX tables."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from consensus.core.errors import ConsensusError
from consensus.core.formatting import TextTable
from consensus.data.writers import write_table
from consensus.evaluation.results import (
    EvaluationResult,
    MethodMetrics,
    get_metric_interval,
    get_metric_value,
    resolve_metric,
    validate_metric_name,
)
from consensus.evaluation.seed_statistics import (
    collect_method_runs,
    compute_seed_statistics,
    format_count_range,
    format_seed_statistics,
    list_group_subsets,
)
from consensus.evaluation.tables import format_metric, format_metric_title, rank_methods
from consensus.stats.metrics import MetricSet

type RowIterator = Iterator[dict[str, Any]]

TABLE_SUFFIXES = (".csv", ".md", ".tex")
_HIGHER_IS_BETTER = ("auroc", "auprc", "prr", "graded_prr", "coverage_at_risk")


def iter_metric_rows(evaluation: EvaluationResult) -> RowIterator:
    for name, method_metrics in evaluation.methods.items():
        for calibrated, metric_set in ((False, method_metrics.raw), (True, method_metrics.calibrated)):
            yield from _iter_long_rows(_get_origin_columns(evaluation, name) | {"calibrated": calibrated}, metric_set)


def iter_by_k_rows(evaluation: EvaluationResult) -> RowIterator:
    for name, method_metrics in evaluation.methods.items():
        for count, subsampled_metrics in method_metrics.by_k.items():
            yield from _iter_long_rows(_get_origin_columns(evaluation, name) | {"k": count}, subsampled_metrics.raw)


def iter_group_rows(evaluation: EvaluationResult) -> RowIterator:
    for column, groups in evaluation.groups.items():
        for group, subset in groups.items():
            for name, method_metrics in subset.methods.items():
                yield from _iter_long_rows(
                    _get_origin_columns(evaluation, name) | {"column": column, "group": group}, method_metrics.raw
                )


def iter_curve_rows(evaluation: EvaluationResult) -> RowIterator:
    """Yield curve points. Thresholds are in the score's original range; an inverted score's is an upper bound."""
    for name in rank_methods(evaluation):
        curve, scale = evaluation.methods[name].raw.curve, evaluation.origins[name].scale
        for threshold, coverage, risk in zip(*(part.tolist() for part in curve or ()), strict=True):
            point = {
                "threshold": scale.inverse_transform(threshold) if scale else threshold,
                "coverage": coverage,
                "risk": risk,
            }
            yield _get_origin_columns(evaluation, name) | point


ROW_GENERATORS = {
    "metrics": iter_metric_rows,
    "by_k": iter_by_k_rows,
    "groups": iter_group_rows,
    "curve": iter_curve_rows,
}


def validate_suffix(path: Path, suffixes: Sequence[str]) -> str:
    if (suffix := path.suffix.casefold()) not in suffixes:
        raise ConsensusError(f"{path} must end in {' or '.join(suffixes)}")
    return suffix


def save_curve(evaluation: EvaluationResult, path: Path) -> None:
    validate_suffix(path, (".csv",))
    header = ["file", "method", "threshold", "coverage", "risk"]
    write_table(path, header, (row.values() for row in iter_curve_rows(evaluation)))


def save_table(evaluation: EvaluationResult, path: Path, metrics: Sequence[str] = ()) -> None:
    suffix, table = validate_suffix(path, TABLE_SUFFIXES), _PivotTable(evaluation, metrics)
    if suffix == ".csv":
        write_table(path, *table.to_rows())
    else:
        grid, best = table.to_table()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(grid.to_markdown(best) if suffix == ".md" else grid.to_latex(best), encoding="utf-8")


class _PivotTable:
    """A row for each method, and a column for each seed group and metric."""

    def __init__(self, evaluation: EvaluationResult, metrics: Sequence[str]) -> None:
        self._evaluation = evaluation
        metrics = [validate_metric_name(metric) for metric in metrics] or [evaluation.main_metric]
        self._columns = [(group, metric) for group in evaluation.seed_groups for metric in metrics]
        self._methods: dict[str, dict[str, list[MethodMetrics]]] = {}
        for method_runs in collect_method_runs(evaluation):
            group, score, runs = method_runs
            self._methods.setdefault(score, {})[group] = runs
            for count, subsampled in list(method_runs.select_by_k().items())[:-1]:
                self._methods.setdefault(f"{score} (k = {count})", {})[group] = subsampled.runs

    def to_rows(self) -> tuple[list[str], list[list[Any]]]:
        header = ["method"]
        for group, metric in self._columns:
            has_seeds = len(self._evaluation.seed_groups[group]) > 1
            parts = ("", " std", " seeds", " n") if has_seeds else ("", " low", " high", " n")
            header += [self._format_title(group, metric) + part for part in parts]
        rows = [
            [method, *(item for group, metric in self._columns for item in _get_csv_cells(runs.get(group), metric))]
            for method, runs in self._methods.items()
        ]
        return header, rows

    def to_table(self) -> tuple[TextTable, set[tuple[int, int]]]:
        """Return the table, and the (row, column) of each column's best value."""
        best = set()
        for column, (group, metric) in enumerate(self._columns, 1):
            means = [_get_csv_cells(runs.get(group), metric)[0] for runs in self._methods.values()]
            values = {row: round(mean, 3) for row, mean in enumerate(means) if mean is not None}
            top = (max if metric in _HIGHER_IS_BETTER else min)(values.values(), default=None)
            best |= {(row, column) for row, value in values.items() if value == top and len(values) > 1}
        rows = [
            [method, *(_format_cell(runs.get(group), metric) for group, metric in self._columns)]
            for method, runs in self._methods.items()
        ]
        subsets = [list_group_subsets(self._evaluation, group) for group, _ in self._columns]
        rows.append(["accuracy", *(format_seed_statistics([run.accuracy for run in runs]) for runs in subsets)])
        rows.append(["n", *(format_count_range([run.n for run in runs]) for runs in subsets)])
        if self._evaluation.has_seed_groups:
            rows.append(["seeds", *(str(len(runs)) for runs in subsets)])
        header = [
            "method",
            *(self._format_title(group, format_metric_title(metric)) for group, metric in self._columns),
        ]
        return TextTable(header, rows), best

    def _format_title(self, group: str, metric: str) -> str:
        return f"{group} {metric}" if len(self._evaluation.seed_groups) > 1 else metric


def _get_csv_cells(runs: Sequence[MethodMetrics] | None, metric: str) -> tuple[Any, ...]:
    """Return (value, low, high, n) for one run, and (mean, std, run count, smallest n) for several."""
    if not runs:
        return (None,) * 4
    if len(runs) == 1:
        return *_get_value_and_interval(*resolve_metric(runs[0], metric)), runs[0].raw.n
    statistics = compute_seed_statistics(run[metric] for run in runs)
    return *(statistics or (None, None)), len(runs), min(run.raw.n for run in runs)


def _format_cell(runs: Sequence[MethodMetrics] | None, metric: str) -> str:
    if not runs:
        return "-"
    if len(runs) == 1:
        return format_metric(*resolve_metric(runs[0], metric), with_interval=True)
    return format_seed_statistics([run[metric] for run in runs])


def _get_origin_columns(evaluation: EvaluationResult, name: str) -> dict[str, Any]:
    return {"file": evaluation.origins[name].file, "method": evaluation.origins[name].score}


def _iter_long_rows(keys: dict[str, Any], metric_set: MetricSet | None) -> RowIterator:
    if metric_set:
        for metric in metric_set.estimates:
            value, low, high = _get_value_and_interval(metric_set, metric)
            yield keys | {"metric": metric, "value": value, "low": low, "high": high, "n": metric_set.n}


def _get_value_and_interval(
    metric_set: MetricSet | None, metric: str
) -> tuple[float | None, float | None, float | None]:
    if metric_set is None or (value := get_metric_value(metric_set, metric)) is None:
        return None, None, None
    low, high = get_metric_interval(metric_set.estimates[metric], metric) or (None, None)
    return value, low, high
