"""Caveats and example answers for an evaluation."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from consensus.core.citations import find_weakest_claim, format_citation, split_by_support
from consensus.core.errors import format_count
from consensus.core.records import summarize_clusters
from consensus.data.label_sampling import LabelSampling
from consensus.data.score_table import RowMapping, ScoreTable
from consensus.evaluation.results import AnswerExample, MethodMetrics
from consensus.stats.numerics import BoolArray

_MAX_EXAMPLES = 10


def collect_notes(files: Mapping[str, ScoreTable], methods: Mapping[str, MethodMetrics]) -> list[str]:
    messages = [*_iter_method_notes(methods), *_iter_file_notes(files)]
    if any(metrics.by_k for metrics in methods.values()) and any(
        row["meta"].get("answer") == "majority" for score_table in files.values() for row in score_table.rows
    ):
        messages.append("By k, an answer that is the majority stays that of all the samples, which flatters a small k.")
    return messages


def find_confident_errors(files: Mapping[str, ScoreTable]) -> list[AnswerExample]:
    """Return the most confident incorrect answers."""
    return _select_examples(files, lambda score_table: score_table.correct == 0, -1)


def find_uncertain_claims(files: Mapping[str, ScoreTable]) -> list[AnswerExample]:
    return _select_examples(
        files, lambda score_table: np.array([bool(find_weakest_claim(row)) for row in score_table.rows]), 1
    )


def _select_examples(
    files: Mapping[str, ScoreTable], get_mask: Callable[[ScoreTable], BoolArray], sort_sign: int
) -> list[AnswerExample]:
    examples = []
    for file, score_table in files.items():
        confidence = score_table.scores.get("confidence")
        if confidence is not None and score_table.has_records:
            rows = np.flatnonzero(get_mask(score_table) & ~score_table.refused & ~np.isnan(confidence))
            first = rows[np.argsort(sort_sign * confidence[rows], kind="stable")[:_MAX_EXAMPLES]].tolist()
            examples += [_build_example(file, score_table.rows[index], confidence[index]) for index in first]
    return sorted(examples, key=lambda example: sort_sign * example.confidence)[:_MAX_EXAMPLES]


def _build_example(file: str, row: RowMapping, confidence: float) -> AnswerExample:
    answer, claim = row.get("answer") or "", find_weakest_claim(row)
    parts = (answer[: claim["start"]], split_by_support(claim), answer[claim["end"] :]) if claim else (answer, [], "")
    cluster_frequencies, evidence = (
        summarize_clusters(row.get("samples"), row.get("clusters")),
        format_citation(claim) if claim else "",
    )
    return AnswerExample(
        file,
        row["id"],
        row["question"],
        answer,
        row.get("answers") or [],
        confidence,
        cluster_frequencies,
        parts,
        evidence,
    )


def _iter_method_notes(methods: Mapping[str, MethodMetrics]) -> Iterator[str]:
    one_class = [name for name, metrics in methods.items() if metrics.raw.n and metrics["auroc"] is None]
    if one_class:
        qualifier = "" if len(one_class) == len(methods) else f" for {', '.join(one_class)}"
        yield f"AUROC and AUPRC are undefined{qualifier}: they need right and wrong answers, and there is one class."
    for name, metrics in methods.items():
        if metrics.missing:
            rows = metrics.missing + metrics.raw.n
            missing_text = f"{metrics.missing:,} of {rows:,} rows ({metrics.missing / rows:.1%})"
            yield f"{name} is missing for {missing_text}, which it leaves out."
        if metrics.by_k and (excluded_count := metrics.raw.n - metrics.by_k[max(metrics.by_k)].raw.n):
            yield (
                f"By k, {name} leaves out {format_count(excluded_count)} with fewer samples, "
                "or whose score needs them all."
            )


def _describe_label_sampling(name: str, score_table: ScoreTable) -> Iterator[str]:
    if not np.isnan(score_table.correct).any():
        return
    scores = next(iter(score_table.scores.values()))
    rows = np.flatnonzero(~score_table.failed & ~score_table.refused & ~np.isnan(scores))
    sampling = LabelSampling.estimate(score_table, rows, scores)
    if sampling.may_omit_one_class() or sampling.is_selected_by_correctness():
        yield f"In {name}, {sampling.describe_blanks()}."
    elif not sampling.is_random:
        yield (
            f"In {name}, {sampling.describe_rates()}. So these figures do not describe all rows; `calibrate` and "
            "`monitor` correct for that."
        )


def _iter_file_notes(files: Mapping[str, ScoreTable]) -> Iterator[str]:
    for name, score_table in files.items():
        records = score_table.rows if score_table.has_records else ()
        if cut_off := sum(bool(row["meta"].get("cut_off")) for row in records):
            qualifier = f" of {name}" if len(files) > 1 else ""
            yield f"In {format_count(cut_off)}{qualifier}, a reply was cut off by the token limit."
        for score in (score for score, scale in score_table.scales.items() if scale.spread):
            yield f"{score} is not from 0 to 1, so go by its ranking and its calibrated figures, and not the raw ones."
        if score_table.quality_threshold is not None:
            yield (
                f"With no labels in {name}, an answer counts as right from a quality of "
                f"{score_table.quality_threshold:g}."
            )
        yield from _describe_label_sampling(name, score_table)
    if len(files) < 2:
        return
    for setting in ("prompt", "shots"):
        used = {
            name: sorted(
                {str(row["meta"]["sampling"][setting]) for row in score_table.rows if "sampling" in row["meta"]}
            )
            for name, score_table in files.items()
            if score_table.has_records
        }
        if len({tuple(values) for values in used.values() if values}) > 1:
            listed = "; ".join(f"{name}: {', '.join(values)}" for name, values in used.items() if values)
            yield f"The files differ in their {setting} ({listed}), so a difference may be due to that."
    if not all(score_table.has_unique_ids for score_table in files.values()):
        yield "Not every file has an id of its own for each row, so methods are compared only within a file."
