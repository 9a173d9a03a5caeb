"""Plots of an evaluation. They avoid pyplot, so they need no display and change no global state."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from consensus.data.grouping import MIN_GROUP_SIZE
from consensus.evaluation.evaluation import Evaluation
from consensus.evaluation.results import get_metric_interval
from consensus.evaluation.seed_statistics import rank_method_runs
from consensus.evaluation.tables import iter_group_rows, rank_methods
from consensus.stats.intervals import Interval
from consensus.stats.metrics import MetricSet, RiskCoverageCurve
from consensus.stats.numerics import FloatArray

_COLORS = ("#1f5fbf", "#d9730d", "#1a9473", "#b3478c", "#7a62c9", "#6b7280")
_CURVE_POINTS = 400
_LIGHT_GRAY = "#c3c9d2"
_STYLE: Any = {
    "font.size": 10,
    "text.parse_math": False,  # Group names may contain dollar signs.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _LIGHT_GRAY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#edf0f4",
    "xtick.color": "#4b5563",
    "ytick.color": "#4b5563",
    "legend.frameon": False,
    "svg.hashsalt": "consensus",
    "pdf.fonttype": 42,  # Many publishers reject the default, Type 3 fonts.
}


def use_plot_style() -> AbstractContextManager[None]:
    return matplotlib.rc_context(_STYLE)


def all_figures(evaluation: Evaluation) -> dict[str, Figure]:
    """Plot an evaluation.

    Args:
        evaluation: The result of `evaluate`.

    Returns:
        Matplotlib figures by name: "ranking" (if there are several methods), "risk-coverage", "reliability/METHOD"
            and "by/COLUMN".
    """
    with use_plot_style():
        return dict(_iter_figures(evaluation))


def save_figures(evaluation: Evaluation, folder: str | Path) -> None:
    """Write each figure of `all_figures` as PDF, SVG and PNG.

    Args:
        evaluation: The result of `evaluate`.
        folder: The output directory. It is created if it is missing.

    Raises:
        OSError: A file cannot be written.
    """
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, figure in all_figures(evaluation).items():
        for suffix in ("pdf", "svg", "png"):
            with use_plot_style():
                figure.savefig(Path(folder) / f"{re.sub(r'\W+', '-', name)}.{suffix}", dpi=160)


def _iter_figures(evaluation: Evaluation) -> Iterator[tuple[str, Figure]]:
    names = [name for name in rank_methods(evaluation) if evaluation.methods[name].raw.n]
    if evaluation.best and len(names) > 1:
        yield "ranking", _plot_ranking(list(_iter_ranking_points(evaluation)))
    if names:
        yield "risk-coverage", _plot_risk_coverage(evaluation, names)
    for name in names:
        yield (
            f"reliability/{name}",
            _plot_reliability(evaluation.methods[name].raw, evaluation.methods[name].calibrated),
        )
    for column in evaluation.groups:
        yield f"by/{column}", _plot_groups(evaluation, column)


class _RankingPoint(NamedTuple):
    name: str
    auroc: float
    interval: Interval | None
    is_behind: bool = False


def _iter_ranking_points(evaluation: Evaluation) -> Iterator[_RankingPoint]:
    """Yield each method with its 95% interval or, over seeds, with one standard deviation on each side."""
    if evaluation.has_seed_groups:
        for method_runs in rank_method_runs(evaluation):
            if statistics := method_runs.compute_statistics("auroc"):
                mean, std = statistics.mean, statistics.std or 0
                yield _RankingPoint(f"{method_runs.group}: {method_runs.score}", mean, (mean - std, mean + std))
        return
    for name in rank_methods(evaluation):
        if (auroc := evaluation.methods[name]["auroc"]) is not None:
            interval = get_metric_interval(evaluation.methods[name].raw.estimates["auroc"], "auroc")
            difference = evaluation.differences.get(name)
            yield _RankingPoint(name, auroc, interval, bool(difference and difference.is_clear))


def _plot_ranking(points: list[_RankingPoint]) -> Figure:
    figure = Figure((5, max(3.8, 0.8 + 0.24 * len(points))), layout="constrained")
    axes = figure.subplots()
    for index, point in enumerate(points):
        color = _COLORS[5] if point.is_behind else _COLORS[0]
        axes.hlines(index, *(point.interval or (point.auroc,) * 2), color=color, alpha=0.5, lw=2)
        axes.plot(point.auroc, index, "o", color=color)
    axes.set_yticks(range(len(points)), [_truncate_label(point.name) for point in points])
    axes.set(xlabel="AUROC", ylim=(len(points) - 0.5, -0.5))
    axes.locator_params(axis="x", nbins=5)
    return figure


def _plot_risk_coverage(evaluation: Evaluation, names: list[str]) -> Figure:
    figure = Figure((5, 3.8), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(names):
        coverage, risk = _downsample_curve(evaluation.methods[name].raw.curve)
        if index < 4:
            marker = "o" if len(coverage) < 30 else None
            axes.plot(
                coverage,
                risk,
                color=_COLORS[index],
                marker=marker,
                ms=3,
                lw=1.6,
                label=_truncate_label(name),
                zorder=9 - index,
            )
        else:
            axes.plot(coverage, risk, color=_LIGHT_GRAY, lw=0.7, label="the others" if index == 4 else None)
    axes.axhline(evaluation.options.risk, color=_COLORS[5], ls=":", lw=1)
    axes.set(xlabel="Questions answered", ylabel="Wrong among those", xlim=(0, 1.01), ylim=(0, None))
    _set_percent_axes(axes)
    axes.legend(loc="best", fontsize=9)
    return figure


def _plot_reliability(raw: MetricSet, calibrated: MetricSet | None) -> Figure:
    figure = Figure((5, 3.3), layout="constrained")
    shown = {"Raw": raw} | ({"Calibrated": calibrated} if calibrated else {})
    panels = figure.subplots(2, len(shown), sharex=True, sharey="row", height_ratios=(4, 1), squeeze=False)
    for (title, metric_set), (diagram, counts), color in zip(shown.items(), panels.T, _COLORS[::2], strict=False):
        bins = metric_set.bins
        confidence = [reliability_bin.confidence for reliability_bin in bins]
        diagram.plot([0, 1], [0, 1], color=_LIGHT_GRAY, ls="--", lw=1)
        diagram.vlines(
            confidence,
            *zip(*(reliability_bin.interval for reliability_bin in bins), strict=True),
            color=color,
            alpha=0.35,
            lw=2,
        )
        diagram.plot(
            confidence, [reliability_bin.accuracy for reliability_bin in bins], "o", color=color, ms=4.5, clip_on=False
        )
        diagram.set(xlim=(0, 1), ylim=(0, 1), xticks=(0, 0.5, 1))
        diagram.set_title(f"{title}: ECE {metric_set.estimates['ece'].value:.3f}", fontsize=10, loc="left")
        width = bins[0].high - bins[0].low
        counts.bar(
            [reliability_bin.low + width / 2 for reliability_bin in bins],
            [reliability_bin.n for reliability_bin in bins],
            width * 0.85,
            color=color,
            alpha=0.45,
        )
        counts.set_xlabel("Confidence")
        _set_percent_axes(diagram)
    panels[0, 0].set_ylabel("Right")
    panels[1, 0].set_ylabel("Rows")
    return figure


def _plot_groups(evaluation: Evaluation, column: str) -> Figure:
    rows = list(iter_group_rows(evaluation, column))
    figure = Figure((6, 1.2 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for index, row in enumerate(rows):
        alpha, first = 0.45 if row.raw.n < MIN_GROUP_SIZE else 1, index == 0
        if row.raw.accuracy_interval:
            axes.hlines(index, *row.raw.accuracy_interval, color=_COLORS[0], alpha=alpha / 2, lw=2)
        axes.plot(row.accuracy, index, "o", color=_COLORS[0], alpha=alpha, label="accuracy" if first else None)
        axes.plot(
            row.confidence, index, "D", color=_COLORS[1], ms=5, alpha=alpha, label="mean score" if first else None
        )
    has_multiple_methods = len({row.method for row in rows}) > 1
    axes.set_yticks(
        range(len(rows)),
        [
            _truncate_label(f"{row.group}, {row.method.partition(':')[0]}" if has_multiple_methods else row.group)
            for row in rows
        ],
    )
    axes.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    figure.legend(loc="outside upper right", ncols=2)
    return figure


def _set_percent_axes(axes: Axes) -> None:
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))


def _truncate_label(name: str) -> str:
    return name if len(name) <= 34 else f"{name[:14]}…{name[-19:]}"


def _downsample_curve(curve: RiskCoverageCurve | None) -> tuple[FloatArray, FloatArray]:
    if curve is None:
        return np.zeros(0), np.zeros(0)
    _, coverage, risk = curve
    indices = np.unique(np.searchsorted(coverage, np.linspace(coverage[0], coverage[-1], _CURVE_POINTS)))
    return coverage[indices], risk[indices]
