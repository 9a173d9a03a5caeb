"""Formats an evaluation as text and tables, for the terminal, notebooks and the HTML report."""

import textwrap
from collections.abc import Iterator
from html import escape
from typing import NamedTuple

from consensus.core.errors import truncate_text
from consensus.core.formatting import TextTable, strip_control_characters
from consensus.data.grouping import MIN_GROUP_SIZE
from consensus.evaluation.cutoff import Cutoff
from consensus.evaluation.results import (
    CALIBRATED_PREFIX,
    METRICS,
    EvaluationResult,
    MethodMetrics,
    get_metric_interval,
    get_metric_value,
)
from consensus.evaluation.seed_statistics import (
    format_count_range,
    format_seed_statistics,
    list_group_subsets,
    rank_method_runs,
)
from consensus.stats.metrics import MetricSet

_TEXT_WIDTH = 110
_METRIC_TITLES = {name: name.upper() for name in ("auroc", "auprc", "prr", "aurc", "augrc", "ece", "mce")} | {
    "graded_prr": "graded PRR",
    "brier": "Brier",
}


def format_metric_title(metric: str) -> str:
    name = metric.removeprefix(CALIBRATED_PREFIX)
    return "calibrated " * (name != metric) + _METRIC_TITLES.get(name, name)


def format_headline(evaluation: EvaluationResult) -> str:
    def format_counts(group: str) -> str:
        runs = list_group_subsets(evaluation, group)
        name = f"{group}: " if len(evaluation.files) > 1 else ""
        seeds = f"{len(runs)} seeds of " if len(runs) > 1 else ""
        accuracy = format_seed_statistics([run.accuracy for run in runs], ".1%")
        vote_accuracies = [run.vote_accuracy for run in runs]
        vote = "" if None in vote_accuracies else f" (by vote {format_seed_statistics(vote_accuracies, '.1%')})"
        others = {
            "refused by the model": [run.refused for run in runs],
            "more have no label": [run.unlabelled for run in runs],
            "failed": [run.failed for run in runs],
        }
        rest = "".join(f"; {format_count_range(counts)} {what}" for what, counts in others.items() if any(counts))
        row_count = format_count_range([run.n for run in runs])
        return f"{name}{seeds}{row_count} labelled rows, accuracy {accuracy}{vote}{rest}."

    return " ".join(map(format_counts, evaluation.seed_groups))


def format_conclusion(evaluation: EvaluationResult) -> str:
    best = evaluation.best
    if best is None:
        return "No method can be ranked, since the labels are all the same."
    if evaluation.has_seed_groups:
        return _format_seed_conclusion(evaluation)
    method_metrics = evaluation.methods[best]
    interval = method_metrics.raw.estimates["auroc"].interval()
    is_only_method = len(rank_methods(evaluation)) == 1
    if interval and interval[0] <= 0.5:
        auroc = format_metric(method_metrics.raw, "auroc", with_interval=True)
        subject, owner = (best, "its") if is_only_method else ("any method", "the best")
        return f"These rows cannot show that {subject} ranks the answers better than chance: {owner} AUROC is {auroc}."
    indistinguishable = [
        name for name in rank_methods(evaluation) if (d := evaluation.differences.get(name)) and not d.is_clear
    ]
    sentence = f"{best} has AUROC" if is_only_method else f"{best} ranks best, with AUROC"
    sentence += f" {method_metrics['auroc']:.3f}"
    if interval and indistinguishable:
        named = (
            indistinguishable
            if len(indistinguishable) <= 3
            else [*indistinguishable[:2], f"{len(indistinguishable) - 2} others"]
        )
        listed = " or ".join(filter(None, (", ".join(named[:-1]), named[-1])))
        sentence += f", but these rows cannot tell it from {listed}"
    elif interval and not is_only_method and len(evaluation.differences) == len(rank_methods(evaluation)) - 1:
        sentence += ", clearly ahead of the others"
    coverage, risk = method_metrics["coverage_at_risk"], evaluation.options.risk
    if not coverage:
        return f"{sentence}. No threshold on it keeps the wrong answers within {_format_percent(risk)} on these rows."
    return (
        f"{sentence}. On these rows it can answer {_format_percent(coverage)} with at most {_format_percent(risk)} of "
        "those wrong."
    )


def _format_seed_conclusion(evaluation: EvaluationResult) -> str:
    best_by_group: dict[str, str] = {}
    for group, score, runs in rank_method_runs(evaluation):
        auroc = format_seed_statistics([run["auroc"] for run in runs])
        best_by_group.setdefault(group, f"{score} for {group} ({auroc})")
    return f"The highest mean AUROC is that of {'; '.join(best_by_group.values())}."


def rank_methods(evaluation: EvaluationResult) -> list[str]:
    names = [name for name in evaluation.methods if name not in evaluation.duplicates]
    return sorted(names, key=lambda name: -(evaluation.methods[name]["auroc"] or 0))


def build_summary_table(evaluation: EvaluationResult) -> TextTable:
    if evaluation.has_seed_groups:
        return _build_seed_table(evaluation)
    header = ["method", "n", "AUROC", "against the best", "AURC", f"cover@{_format_percent(evaluation.options.risk)}"]
    header += ["ECE", "ECE cal.", "Brier", "Brier cal.", *["graded PRR"] * evaluation.is_graded]
    rows = []
    for name in rank_methods(evaluation):
        method_metrics = evaluation.methods[name]
        coverage = method_metrics["coverage_at_risk"]
        row = [
            _format_method_name(evaluation, name),
            f"{method_metrics.raw.n:,}",
            format_metric(method_metrics.raw, "auroc", True),
            _format_difference(evaluation, name),
        ]
        row += [format_metric(method_metrics.raw, "aurc"), "-" if coverage is None else _format_percent(coverage)]
        row += [
            format_metric(m, metric)
            for metric in ("ece", "brier")
            for m in (method_metrics.raw, method_metrics.calibrated)
        ]
        rows.append(row + [format_metric(method_metrics.raw, "graded_prr", True)] * evaluation.is_graded)
    if len(rows) == 1:
        return TextTable([*header[:3], *header[4:]], [[*rows[0][:3], *rows[0][4:]]])
    return TextTable(header, rows)


def _build_seed_table(evaluation: EvaluationResult) -> TextTable:
    metric_by_title = {"AUROC": "auroc", "AURC": "aurc", "ECE": "ece", "ECE cal.": "calibrated_ece", "Brier": "brier"}
    metric_by_title |= {"graded PRR": "graded_prr"} if evaluation.is_graded else {}
    rows = [
        [group, score, *(format_seed_statistics([run[metric] for run in runs]) for metric in metric_by_title.values())]
        for group, score, runs in rank_method_runs(evaluation)
    ]
    return TextTable(["runs", "method", *metric_by_title], rows)


def format_legend(evaluation: EvaluationResult) -> str:
    if evaluation.has_seed_groups:
        return 'Values are the mean ± the standard deviation over seeds. "cal." is after cross-fitted calibration.'
    method_metrics = evaluation.methods[evaluation.best or rank_methods(evaluation)[0]]
    parts = ["* gives confidence."] if evaluation.duplicates else []
    if evaluation.options.resamples:
        parts.append(
            "Brackets are 95% intervals" + ("; ~ marks a gap that may be chance." if evaluation.differences else ".")
        )
    risk = _format_percent(evaluation.options.risk)
    parts.append(f'cover@{risk} is the share answered at {risk} risk. "cal." is after cross-fitted calibration.')
    if method_metrics.raw.n:
        parts.append(
            "On this many rows a perfectly calibrated score has an ECE near "
            f"{method_metrics.raw.ece_if_calibrated:.3f}."
        )
    return " ".join(parts)


def build_full_table(method_metrics: MethodMetrics) -> TextTable:
    metrics = [*METRICS, *(name for name in method_metrics.raw.estimates if name not in METRICS)]
    rows = [
        [
            metric,
            format_metric(method_metrics.raw, metric, True),
            format_metric(method_metrics.calibrated, metric, True),
        ]
        for metric in metrics
    ]
    return TextTable(["metric", "raw", "calibrated"], rows)


def format_withheld_reasons(method_metrics: MethodMetrics) -> str:
    """Return the reasons why metrics in the full table have no interval."""
    parts = {"": method_metrics.raw, "calibrated ": method_metrics.calibrated}
    return " ".join(
        f"The {kind}{metric} has no interval: {estimate.withheld}."
        for kind, metric_set in parts.items()
        for metric, estimate in (metric_set.estimates.items() if metric_set else ())
        if estimate.withheld
    )


def build_by_k_tables(evaluation: EvaluationResult) -> list[TextTable]:
    """Return the table by sample count, or an empty list if `by_k` was not requested."""
    has_prefix, metric = len(evaluation.files) > 1, evaluation.main_metric
    methods = {
        f"{method_runs.group}: " * has_prefix + method_runs.score: by_k
        for method_runs in rank_method_runs(evaluation)
        if (by_k := method_runs.select_by_k())
    }
    counts = sorted({count for by_k in methods.values() for count in by_k})
    rows = [
        [
            name,
            *(
                format_seed_statistics([run[metric] for run in by_k[count].runs]) if count in by_k else "-"
                for count in counts
            ),
        ]
        for name, by_k in methods.items()
    ]
    return [TextTable([f"{format_metric_title(metric)} with k samples", *map(str, counts)], rows)] if rows else []


def build_confusion_table(cutoff: Cutoff) -> TextTable:
    rows = {
        "shown": (cutoff.shown_correct, cutoff.shown_incorrect),
        "withheld": (cutoff.withheld_correct, cutoff.withheld_incorrect),
    }
    return TextTable(
        ["answers", "right", "wrong"], [[name, *(f"{count:,}" for count in counts)] for name, counts in rows.items()]
    )


def describe_cutoff(evaluation: EvaluationResult, file: str) -> str:
    cutoff = evaluation.cutoffs[file]
    reason = (
        f"shows the most answers within {_format_percent(evaluation.options.risk)} risk"
        if cutoff.meets_risk
        else "best separates right from wrong"
    )
    sentences = [f"{file}: " * (len(evaluation.files) > 1) + f"This cut-off, {cutoff.format_condition()}, {reason}."]
    withheld_fractions = [
        f"{withheld / (withheld + shown):.0%} of the {label} answers"
        for label, withheld, shown in (
            ("wrong", cutoff.withheld_incorrect, cutoff.shown_incorrect),
            ("right", cutoff.withheld_correct, cutoff.shown_correct),
        )
        if withheld + shown
    ]
    sentences.append(f"It withholds {' and '.join(withheld_fractions)}.")
    if evaluation.files[file].refused:
        sentences.append("Refusals count as withheld.")
    return " ".join(sentences)


class GroupRow(NamedTuple):
    group: str
    method: str
    raw: MetricSet
    accuracy: float
    confidence: float


def iter_group_rows(evaluation: EvaluationResult, column: str) -> Iterator[GroupRow]:
    """Yield each group's metrics for `confidence`, or else for the best method."""
    shown = [name for name in evaluation.methods if name.rpartition(": ")[2] == "confidence"]
    for group, subset in evaluation.groups[column].items():
        for name in shown or [evaluation.best or rank_methods(evaluation)[0]]:
            if name in subset.methods and (raw := subset.methods[name].raw).n:
                correct_count, confidence = (
                    sum(b.n * b.accuracy for b in raw.bins),
                    sum(b.n * b.confidence for b in raw.bins),
                )
                yield GroupRow(group, name, raw, correct_count / raw.n, confidence / raw.n)


def build_group_table(evaluation: EvaluationResult, column: str) -> TextTable:
    rows = [
        [
            *(truncate_text(group) + " (small)" * (raw.n < MIN_GROUP_SIZE), method, f"{raw.n:,}", f"{accuracy:.1%}"),
            *(f"{confidence:.1%}", format_metric(raw, "auroc", True), format_metric(raw, "ece", True)),
        ]
        for group, method, raw, accuracy, confidence in iter_group_rows(evaluation, column)
    ]
    return TextTable([column, "method", "answered", "accuracy", "mean score", "AUROC", "ECE"], rows)


def to_text(evaluation: EvaluationResult, full: bool = False) -> str:
    def wrap_text(text: str) -> str:
        return textwrap.fill(strip_control_characters(text), _TEXT_WIDTH)

    blocks = [
        wrap_text(format_headline(evaluation)),
        build_summary_table(evaluation).to_text(),
        wrap_text(format_legend(evaluation)),
    ]
    blocks += [
        f"{strip_control_characters(name)}\n{build_full_table(evaluation.methods[name]).to_text()}"
        for name in rank_methods(evaluation)
        if full
    ]
    if full and (reasons := format_withheld_reasons(evaluation.methods[rank_methods(evaluation)[0]])):
        blocks.append(wrap_text(reasons))
    blocks += [
        f"{wrap_text(describe_cutoff(evaluation, file))}\n{build_confusion_table(cutoff).to_text()}"
        for file, cutoff in evaluation.cutoffs.items()
        if full
    ]
    blocks += [table.to_text() for table in build_by_k_tables(evaluation)]
    blocks += [build_group_table(evaluation, column).to_text() for column in evaluation.groups]
    return "\n\n".join([*blocks, "\n".join(map(wrap_text, [format_conclusion(evaluation), *evaluation.notes]))])


def to_html(evaluation: EvaluationResult) -> str:
    def format_paragraph(text: str) -> str:
        return f"<p>{escape(text)}</p>"

    tables = [build_summary_table(evaluation), *build_by_k_tables(evaluation)]
    tables += [build_group_table(evaluation, column) for column in evaluation.groups]
    top, bottom = (
        [format_headline(evaluation), format_conclusion(evaluation)],
        [format_legend(evaluation), *evaluation.notes],
    )
    return "".join(
        [*map(format_paragraph, top), *(table.to_html() for table in tables), *map(format_paragraph, bottom)]
    )


def _format_method_name(evaluation: EvaluationResult, name: str) -> str:
    return f"{name} *" if name in evaluation.duplicates.values() else name


def _format_difference(evaluation: EvaluationResult, name: str) -> str:
    difference = evaluation.differences.get(name)
    if difference is None:
        return "best" if name == evaluation.best else "-"
    estimate = difference.estimates["auroc"]
    interval = estimate.interval()
    if interval is None:
        return f"{estimate.value:+.3f}"
    return f"{estimate.value:+.3f} [{interval[0]:+.3f}, {interval[1]:+.3f}]{'' if difference.is_clear else ' ~'}"


def format_metric(metric_set: MetricSet | None, metric: str, with_interval: bool = False) -> str:
    value = get_metric_value(metric_set, metric)
    if metric_set is None or value is None:
        return "-"
    interval = get_metric_interval(metric_set.estimates[metric], metric) if with_interval else None
    return f"{value:.3f} [{interval[0]:.3f}, {interval[1]:.3f}]" if interval else f"{value:.3f}"


def _format_percent(fraction: float) -> str:
    return f"{fraction:.1%}".replace(".0%", "%")
