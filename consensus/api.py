"""The public functions `evaluate`, `calibrate` and `monitor`, on files, records, data frames or arrays."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from consensus.core.errors import ConsensusError
from consensus.data.grouping import Period
from consensus.data.quality import add_quality
from consensus.data.scaling import scale_scores
from consensus.data.score_loader import ScoreLoader
from consensus.data.score_table import ScoreTable
from consensus.data.score_table_builder import expand_sentences
from consensus.evaluation.comparison import compare_methods
from consensus.evaluation.evaluation import Evaluation
from consensus.evaluation.source_splitting import split_by_source
from consensus.policy.config import CalibrationConfig
from consensus.policy.monitoring import MonitoringResult, monitor_policy
from consensus.policy.policy import Policy
from consensus.stats.metrics import MetricConfig


def evaluate(
    *data: Any,
    confidence: Any = None,
    correct: Any = None,
    by: str | Sequence[str] | None = None,
    period: Period | None = None,
    labels: Any = None,
    column: Mapping[str, str] | None = None,
    encoding: str | None = None,
    split: str | None = None,
    scores: Sequence[str] | None = None,
    lower_is_surer: bool | str | Sequence[str] | None = None,
    sentences: bool | None = None,
    quality: str | None = None,
    by_k: bool = False,
    bins: int = MetricConfig.bins,
    resamples: int = MetricConfig.resamples,
    risk: float = MetricConfig.risk,
    coverage: float = MetricConfig.coverage,
    max_rejection: float = MetricConfig.max_rejection,
    seed: int = MetricConfig.seed,
) -> Evaluation:
    """Compute ranking and calibration metrics for every score in the data.

    Rows of different models or prompts are reported separately.

    Args:
        *data: Paths, lists of records or dicts, or data frames; or one mapping of names to those.
        confidence: An array of scores, or a mapping of names to arrays, instead of `data`.
        correct: The labels for `confidence`.
        by: Columns to group by: by value, by quantile for numbers, or by period for dates.
        period: "day", "week" or "month", for date columns. Default: chosen from their range.
        labels: A path or table with the columns `id` and `correct`, which override the rows' labels.
        column: A mapping of field names to headers, such as `{"confidence": "prob"}`.
        encoding: The encoding of text files. Default: detected.
        split: The split of a data set or directory, such as "test", "train+test" or "all".
        scores: Additional score columns, in any range.
        lower_is_surer: The scores for which lower means more confident. True means `confidence`.
        sentences: Whether to evaluate by sentence. Default: if every file has `sentence_labels`.
        quality: A column of real-valued answer quality, or "token_f1". It adds `graded_prr`.
        by_k: Whether to also evaluate each sampling-based score with fewer samples.
        bins: The number of bins for ECE and the reliability diagram.
        resamples: The number of bootstrap resamples; 0 disables intervals.
        risk: The risk limit of `coverage_at_risk`.
        coverage: The coverage of `risk_at_coverage`.
        max_rejection: The largest fraction of rejected rows that `prr` averages over.
        seed: The seed for resamples and cross-validation folds.

    Returns:
        Each method's metrics and intervals, and the differences between methods.

    Raises:
        ConsensusError: An option is out of range, or an input is unreadable or has no labeled rows.
    """
    inverted_scores = _get_inverted_scores(lower_is_surer)
    loader = ScoreLoader(column, _to_sequence(scores), labels, encoding, "confidence" in inverted_scores, split)
    files = {
        name: scale_scores(loader.load_table(rows, confidence, correct, name), inverted_scores)
        for name, rows in _name_inputs(data).items()
    }
    if sentences is None:
        sentences = all(any(row.get("sentence_labels") for row in score_table.rows) for score_table in files.values())
    if sentences:
        files = {name: expand_sentences(score_table) for name, score_table in files.items()}
    files = {name: _mask_training_rows(score_table) for name, score_table in files.items()}
    if quality:
        files = {name: add_quality(score_table, quality) for name, score_table in files.items()}
    files, source_columns = split_by_source(files)
    options = MetricConfig(bins, resamples, risk, coverage, max_rejection, seed)
    return compare_methods(files, options, [*source_columns, *_to_sequence(by)], period, by_k)


def calibrate(
    data: Any = None,
    *,
    confidence: Any = None,
    correct: Any = None,
    labels: Any = None,
    column: Mapping[str, str] | None = None,
    encoding: str | None = None,
    split: str | None = None,
    scores: Sequence[str] | None = None,
    lower_is_surer: bool | str | Sequence[str] | None = None,
    method: str | None = None,
    calibrator: str | None = None,
    objective: Literal["log_loss", "ece"] = CalibrationConfig.objective,
    by: str | None = None,
    max_risk: float | Mapping[str, float] | None = None,
    delta: float = CalibrationConfig.delta,
    error_cost: float | None = None,
    deferral_cost: float | None = None,
    coverage: float | None = None,
    threshold: float | None = None,
    agree: str | None = None,
    early_stop: bool = CalibrationConfig.early_stop,
    bins: int = CalibrationConfig.bins,
    seed: int = CalibrationConfig.seed,
) -> Policy:
    """Fit a calibrator and an abstention threshold.

    Pass at most one threshold rule: `max_risk`, the two costs, `coverage`, `threshold` or `agree`. Without one, the
    policy answers every scored row.

    Args:
        data: A path, a list of records or dicts, or a data frame.
        confidence: An array of scores, or a mapping of names to arrays, instead of `data`.
        correct: The labels for `confidence`.
        labels: A path or table with the columns `id` and `correct`, which override the rows' labels.
        column: A mapping of field names to headers, such as `{"confidence": "prob"}`.
        encoding: The encoding of text files. Default: detected.
        split: The split of a data set or directory, such as "test", "train+test" or "all".
        scores: Additional score columns, in any range.
        lower_is_surer: The scores for which lower means more confident. True means `confidence`.
        method: The score to calibrate. Default: the one that gives `confidence`.
        calibrator: "temperature", "platt", "isotonic" or "combination". Default: selected by cross-validation.
        objective: The loss that temperature scaling minimizes.
        by: A column whose groups each get their own threshold.
        max_risk: The guaranteed maximum error rate of the answered rows, or a mapping of group names to such limits,
            in which "*" matches every other group.
        delta: The probability that the guarantee fails.
        error_cost: The cost of an incorrect answer. Requires `deferral_cost`.
        deferral_cost: The cost of abstaining. Requires `error_cost`.
        coverage: The fraction of the questions to answer.
        threshold: The minimum raw score to answer.
        agree: "M/K", to answer when at least M of K samples agree.
        early_stop: Whether the policy stops sampling once more samples are unlikely to change the decision.
        bins: The number of bins for the reported ECE.
        seed: The seed for cross-validation folds and subsampling.

    Returns:
        The fitted policy.

    Raises:
        ConsensusError: An option is invalid, the input is unreadable, fewer than 10 questions are labeled and
            scored, or the labels were selected in a way that cannot be corrected.
    """
    from consensus.pipeline.provenance import collect_origins
    from consensus.policy.fitting import fit_policy

    config = CalibrationConfig(
        **{name: value for name, value in locals().items() if name in CalibrationConfig.__dataclass_fields__}
    )
    inverted_scores, scores = _get_inverted_scores(lower_is_surer), _to_sequence(scores)
    loader = ScoreLoader(column, scores, labels, encoding, "confidence" in inverted_scores, split)
    score_table = scale_scores(loader.load_table(data, confidence, correct), inverted_scores)
    if len(scores) == 1 and score_table.has_records:
        config = dataclasses.replace(config, preferred=scores[0])
    return fit_policy(score_table, config, collect_origins)


def monitor(
    data: Any,
    policy: Policy | str | Path,
    *,
    by: str | Sequence[str] | None = None,
    period: Period | None = None,
    labels: Any = None,
    column: Mapping[str, str] | None = None,
    encoding: str | None = None,
    split: str | None = None,
    alpha: float = 0.05,
) -> MonitoringResult:
    """Test whether a policy's risk, coverage and score distribution hold on new rows.

    Args:
        data: Scored rows, with or without labels: a path, a list of records or dicts, or a data frame.
        policy: A policy, or the path of one.
        by: Columns to group by: by value, by quantile for numbers, or by period for dates.
        period: "day", "week" or "month", for date columns. Default: chosen from their range.
        labels: A path or table with the columns `id` and `correct`, which override the rows' labels.
        column: A mapping of field names to headers, such as `{"confidence": "prob"}`.
        encoding: The encoding of text files. Default: detected.
        split: The split of a data set or directory, such as "test", "train+test" or "all".
        alpha: The maximum probability of any false alarm, over all groups and periods.

    Returns:
        The statistics and alarms of all rows, and of each group and period.

    Raises:
        ConsensusError: `alpha` is not in (0, 1), an input is unreadable, or the rows lack the policy's score.
    """
    from consensus.pipeline.stages.decision import DecisionStage

    decider = DecisionStage(policy)
    score_table = ScoreLoader(column, decider.columns, labels, encoding, bool(decider.policy.scales), split).load_table(
        data
    )
    covered, undecided_count = decider.select_covered_records(score_table)
    return monitor_policy(covered, decider.policy, _to_sequence(by), period, alpha, undecided_count)


def _mask_training_rows(score_table: ScoreTable) -> ScoreTable:
    """Set each trained score to NaN on its own training rows."""
    if not score_table.has_records or not any(row["meta"].get("trained") for row in score_table.rows):
        return score_table
    scores = {
        name: np.where(score_table.get_training_mask(name), np.nan, values)
        for name, values in score_table.scores.items()
    }
    return dataclasses.replace(score_table, scores=scores)


def _name_inputs(data: Sequence[Any]) -> Mapping[str, Any]:
    if len(data) == 1 and isinstance(data[0], Mapping):
        return data[0]
    if len(data) == 1 and isinstance(data[0], list) and _is_path_list(data[0]):
        data = data[0]
    if not _is_path_list(data):
        if len(data) > 1:
            return {f"run {number}": rows for number, rows in enumerate(data, 1)}
        return {"the input": next(iter(data), None)}
    # A dot before a digit is part of the name, as in llama-3.1.jsonl.
    for names in ([re.split(r"\.(?!\d)", Path(path).name)[0] for path in data], [str(path) for path in data]):
        if len(set(names)) == len(data):
            return dict(zip(names, data, strict=True))
    raise ConsensusError(f"each file must be passed once, got {', '.join(map(str, data))}")


def _is_path_list(items: Sequence[Any]) -> bool:
    return bool(items) and all(isinstance(item, str | Path) for item in items)


def _to_sequence(names: str | Sequence[str] | None) -> Sequence[str]:
    return [names] if isinstance(names, str) else names or ()


def _get_inverted_scores(names: bool | str | Sequence[str] | None) -> Sequence[str]:
    return ["confidence"] if names is True else _to_sequence(names or None)
