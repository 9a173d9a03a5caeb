"""Fits a policy to a labeled score table."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from consensus.core.errors import ConsensusError, format_suggestion
from consensus.core.records import is_stopped_before_sampling
from consensus.data.answer_sources import NO_SOURCE, find_sources, match_sources
from consensus.data.grouping import MIN_GROUP_SIZE, group_by_name
from consensus.data.label_sampling import LabelSampling
from consensus.data.score_table import RowMapping, ScoreTable, assign_cluster_ids
from consensus.policy import thresholds
from consensus.policy.config import CALIBRATORS, CalibrationConfig
from consensus.policy.early_stopping import simulate_early_stopping
from consensus.policy.model_selection import CalibratorSelector
from consensus.policy.policy import FORMAT_VERSION, TABLE_PROVENANCE, Policy, get_input_matrix, read_group_values
from consensus.policy.schema import PolicyGroup, ThresholdRule
from consensus.policy.stopping_bounds import fit_stopping_bounds
from consensus.scores.registry import get_builtin_methods
from consensus.stats.calibrators import FOLD_COUNT, Calibrator, PlattCalibrator, assign_folds, cross_val_predict
from consensus.stats.intervals import compute_proportion_interval
from consensus.stats.numerics import BoolArray, FloatArray, IntArray

logger = logging.getLogger("consensus")

_MIN_LABELS = 2 * FOLD_COUNT
_MIN_GROUP_CALIBRATOR_LABELS = 100
_MIN_SPLIT_LABELS = 3000
"""With a risk guarantee a combination uses a third of the labels, so by default it requires this many."""
_MIN_SPLIT_LABELS_SECOND_MODEL = 1000
"""Lower, because a second model's weight can be estimated only from labels."""
_QUANTILE_COUNT = 200


type ProvenanceGetter = Callable[[Sequence[RowMapping], Sequence[str]], list[dict[str, Any]]]


def fit_policy(score_table: ScoreTable, config: CalibrationConfig, get_provenance: ProvenanceGetter) -> Policy:
    """Fit the calibrator and the thresholds. `get_provenance` returns the provenance of the given rows' scores."""
    if config.by:
        score_table.get_column(config.by)  # Raises if the column is missing.
    generator = np.random.default_rng(config.seed)
    score_table = score_table.sort_by_content()
    [cluster_ids], _ = assign_cluster_ids([score_table])
    eligible_mask = ~np.isnan(score_table.correct) & ~score_table.failed
    method, combination_inputs = _select_methods(score_table, config)
    trained = np.any([score_table.get_training_mask(name) for name in (method, *combination_inputs)], axis=0)
    if (trained & eligible_mask).any():
        logger.warning(f"excluding the labels of {(trained & eligible_mask).sum():,} rows that a score was trained on")
        eligible_mask &= ~trained
    labeled_rows = np.flatnonzero(
        eligible_mask & ~score_table.refused & ~np.isnan(get_input_matrix(score_table, [method])[:, 0])
    )
    if (question_count := len(np.unique(cluster_ids[labeled_rows]))) < _MIN_LABELS:
        raise ConsensusError(
            f"calibration requires at least {_MIN_LABELS} labeled, scored questions; "
            f"{score_table.name} has {question_count}"
        )

    rule, scales = config.rule, {"raw_confidence" if n == "confidence" else n: s for n, s in score_table.scales.items()}
    if rule.threshold is not None and method in scales and config.calibrator != "combination":
        rule = replace(rule, threshold=float(scales[method].transform(np.array(rule.threshold))))
    if not 0 <= (rule.threshold or 0) <= 1:
        raise ConsensusError(f"threshold must be in [0, 1], got {config.threshold}")
    names = [config.calibrator] if config.calibrator else list(CALIBRATORS[:3])
    min_split_labels = _MIN_SPLIT_LABELS_SECOND_MODEL if "second_support" in combination_inputs else _MIN_SPLIT_LABELS
    if (
        not config.calibrator
        and len(combination_inputs) > 1
        and (rule.kind != "risk" or question_count >= min_split_labels)
    ):
        names.append("combination")
    fit_rows, test_mask = labeled_rows, eligible_mask
    if rule.kind == "risk" and "combination" in names:
        selection_mask = generator.random(cluster_ids.max() + 1)[cluster_ids] < 1 / 3
        fit_rows, test_mask = labeled_rows[selection_mask[labeled_rows]], eligible_mask & ~selection_mask
    selector = CalibratorSelector(score_table, cluster_ids, method, combination_inputs, config)
    selection = selector.select_calibrator(names, fit_rows)
    combined = selection.name == "combination"
    inputs = combination_inputs if combined else [method]
    origins = [TABLE_PROVENANCE]
    if score_table.has_records:  # Rows stopped before any sample have no score, but must also be rejected.
        unsampled = (row for row in score_table.rows if is_stopped_before_sampling(row.get("meta", {})))
        origins = get_provenance([*unsampled, *(score_table.rows[row] for row in labeled_rows.tolist())], inputs)
    if (
        config.votes
        and (mismatched_k := {origin.get("k") for origin in origins} - {config.votes[1]})
        and score_table.has_records
    ):
        raise ConsensusError(
            f"--agree {config.agree} requires rows with {config.votes[1]} samples, got {mismatched_k.pop()}"
        )
    policy = Policy(
        format=FORMAT_VERSION,
        inputs=inputs,
        calibrator=selection.calibrator if combined else selector.fit_calibrator(selection.name, labeled_rows),
        rule=rule,
        by=config.by,
        groups={},
        origins=origins,
        labels=_count_label_sources(score_table, eligible_mask),
        held_out=selection.held_out,
        stopping=fit_stopping_bounds(score_table, method, generator) if config.early_stop else None,
        sources=find_sources(score_table),
    )
    members = group_by_name(policy.assign_groups(score_table), config.by)
    if unmatched_count := int((~score_table.failed[members.pop(NO_SOURCE, [])]).sum()):
        logger.warning(f"excluding {unmatched_count:,} rows whose model and prompt have no labels; such rows abstain")
    row_values = read_group_values(score_table, config.by)
    group_values = {name: row_values[rows[0]] for name, rows in members.items()}
    if limits := config.get_group_limits(set(group_values.values())):
        group_limits = {name: limits[value] for name, value in group_values.items()}
        rule = replace(rule, max_risk=max(limits.values()), max_risk_by=group_limits)
        policy = replace(policy, rule=rule)

    score = np.where(score_table.refused | score_table.failed, np.nan, policy.score(score_table))
    if combined and rule.kind != "risk":
        score[fit_rows] = selection.predictions
    population = {name: rows[~trained[rows] & ~np.isnan(score[rows])] for name, rows in members.items()}
    samplings = {name: LabelSampling.estimate(score_table, rows, score) for name, rows in population.items()}
    if "user" in policy.labels:
        _require_explicit_labels(score_table.name, samplings)
    min_thresholds = np.full(len(score_table), -np.inf)
    for name, sampling in samplings.items():
        location = f"{score_table.name} ({policy.group_header} {name})" if policy.group_header else score_table.name
        min_thresholds[population[name]] = _subsample_labels(sampling, rule, location, len(members) > 1, generator)
        if not sampling.is_random:  # Labeled rows without a score count toward coverage, so subsample them too.
            unscored = members[name][np.isnan(score[members[name]])]
            draws = generator.random(len(unscored)) * eligible_mask[unscored].sum() / max(len(unscored), 1)
            min_thresholds[unscored[draws >= sampling.rates.min()]] = np.inf
    # A risk rule subsamples per candidate threshold; other rules subsample once, for their lowest possible threshold.
    is_retained = ~(min_thresholds > (score if rule.kind == "risk" else rule.threshold or 0))
    eligible_mask, test_mask = eligible_mask & is_retained, test_mask & is_retained
    tested = {name: rows[test_mask[rows]] for name, rows in members.items()}
    if rule.kind == "risk":
        tested = {name: _sample_one_per_question(rows, cluster_ids, generator) for name, rows in tested.items()}
        rule = _split_delta(rule, {name: int((~np.isnan(score[rows])).sum()) for name, rows in tested.items()})

    def select_sample(rows: IntArray) -> thresholds.LabeledSample:
        rows = rows[~np.isnan(score[rows])]
        return thresholds.LabeledSample(score[rows], score_table.correct[rows] == 1, min_thresholds[rows])

    def fit_calibrator(rows: IntArray) -> Calibrator:
        return (
            PlattCalibrator.fit(score[rows], score_table.correct[rows] == 1)
            if combined
            else selector.fit_calibrator(selection.name, rows)
        )

    source_names = match_sources(score_table, policy.sources)
    source_calibrators = {
        source: fit_calibrator(source_labeled_rows)
        for source, rows in (group_by_name(source_names) if len(policy.sources) > 1 else {}).items()
        if len(source_labeled_rows := np.intersect1d(rows, labeled_rows)) >= MIN_GROUP_SIZE
    }
    groups = {}
    for name, rows in members.items():
        test_rows, group_labeled_rows = tested[name], np.intersect1d(rows, labeled_rows)
        if rule.kind == "risk":
            # Traffic repeats questions, so also test with every row, including a combination's training rows.
            samples = [
                select_sample(subset) for subset in (test_rows, rows[test_mask[rows]], rows[eligible_mask[rows]])
            ]
            group = _certify_group(rule.get_group_rule(name), score[rows], len(test_rows), samples, samplings[name])
        else:
            group = _estimate_group(
                rule,
                score[rows],
                score[test_rows],
                score_table.correct[test_rows] == 1,
                cluster_ids[test_rows],
                config.seed,
            )
        if config.by and not combined and len(group_labeled_rows) >= _MIN_GROUP_CALIBRATOR_LABELS:
            group = replace(group, calibrator=fit_calibrator(group_labeled_rows))
        else:
            group = replace(group, calibrator=source_calibrators.get(source_names[rows[0]]))
        if policy.stopping is not None:
            stopped_scores = simulate_early_stopping(
                policy.stopping, score_table.select_rows(rows), method, group.threshold
            )
            group = replace(group, quantiles=_compute_quantiles(stopped_scores))
        groups[name] = group
    return replace(policy, groups=groups, scales={name: scales[name] for name in inputs if name in scales})


def _require_explicit_labels(file_name: str, samplings: Mapping[str, LabelSampling]) -> None:
    """Reject labels that were selected by their value, which subsampling cannot correct."""
    columns = zip(*((group.scores, group.correct, group.rates) for group in samplings.values()), strict=True)
    if (whole_file := LabelSampling(*map(np.concatenate, columns))).may_omit_one_class():
        raise ConsensusError(f"in {file_name}, {whole_file.describe_blanks()}")
    for name, sampling in samplings.items():
        if sampling.is_selected_by_correctness():
            location = f"{file_name} ({name})" if len(samplings) > 1 else file_name
            raise ConsensusError(f"in {location}, {sampling.describe_blanks()}")


def _subsample_labels(
    sampling: LabelSampling, rule: ThresholdRule, location: str, has_other_groups: bool, generator: np.random.Generator
) -> FloatArray:
    """Return `LabelSampling.sample_min_thresholds`, logging any bias. Raise if no labels would remain for `rule`."""
    if not sampling.is_random:
        is_answered = sampling.scores >= (sampling.scores.max() if rule.kind == "risk" else rule.threshold or 0)
        remedy = "label a random sample of the rows, such as the audit rows of a review queue"
        if sampling.rates[is_answered].all():
            logger.warning(
                f"in {location}, {sampling.describe_rates()}; subsampling the labels to a uniform rate over the "
                "answered rows"
            )
        elif rule.kind == "risk" and has_other_groups:
            logger.warning(f"in {location}, {sampling.describe_rates()}, so nothing is certified; {remedy}")
        else:
            raise ConsensusError(f"in {location}, {sampling.describe_rates()}; {remedy}")
    return sampling.sample_min_thresholds(generator)


def _certify_group(
    rule: ThresholdRule,
    all_scores: FloatArray,
    label_count: int,
    samples: Sequence[thresholds.LabeledSample],
    sampling: LabelSampling,
) -> PolicyGroup:
    """Certify a group's threshold. The first of `samples` has one row per question."""
    assert rule.max_risk and rule.delta
    first, *others = samples
    arguments = (first.scores, first.correct, rule.max_risk, rule.delta, others, first.min_thresholds)
    threshold = thresholds.certify_threshold(*arguments, None if sampling.is_labeled.all() else sampling.scores)
    needed = thresholds.estimate_required_labels(*arguments) if threshold is None else None
    return replace(_build_group(threshold, all_scores, label_count), labels_needed=needed)


def _estimate_group(
    rule: ThresholdRule,
    all_scores: FloatArray,
    scores: FloatArray,
    correct: BoolArray,
    cluster_ids: IntArray,
    seed: int,
) -> PolicyGroup:
    def decide_fold(train: BoolArray, test: BoolArray) -> FloatArray:
        return _apply_threshold(scores[test], _select_threshold(rule, scores[train], correct[train]))

    answered = cross_val_predict(decide_fold, assign_folds(cluster_ids, seed)) > 0
    group = _build_group(_select_threshold(rule, scores, correct), all_scores, len(scores))
    is_repeated = np.bincount(cluster_ids[answered]).max(initial=0) > 1
    interval = compute_proportion_interval(~correct[answered], cluster_ids[answered]) if is_repeated else None
    return replace(group, answered=int(answered.sum()), wrong=int((answered & ~correct).sum()), risk_interval=interval)


def _build_group(threshold: float | None, all_scores: FloatArray, label_count: int) -> PolicyGroup:
    """Build a group's statistics. `all_scores` includes unlabeled rows, and NaN for rows that always abstain."""
    coverage = float(_apply_threshold(all_scores, threshold).mean())
    return PolicyGroup(threshold, label_count, len(all_scores), coverage, _compute_quantiles(all_scores))


def _compute_quantiles(scores: FloatArray) -> list[float]:
    ordered = np.sort(np.nan_to_num(scores, nan=-1))
    count = min(_QUANTILE_COUNT, len(ordered))
    return [float(ordered[int((index + 0.5) * len(ordered) / count)]) for index in range(count)]


def _select_threshold(rule: ThresholdRule, scores: FloatArray, correct: BoolArray) -> float | None:
    usable = ~np.isnan(scores)
    if rule.error_cost and rule.deferral_cost:
        return thresholds.select_min_cost_threshold(
            scores[usable], correct[usable], rule.error_cost, rule.deferral_cost
        )
    if rule.coverage:
        return thresholds.select_coverage_threshold(scores[usable], rule.coverage, len(scores))
    return rule.threshold or 0.0


def _apply_threshold(scores: FloatArray, threshold: float | None) -> FloatArray:
    return (scores >= (np.inf if threshold is None else threshold)).astype(np.float64)


def _split_delta(rule: ThresholdRule, sizes: Mapping[str, int]) -> ThresholdRule:
    """Apply a Bonferroni correction to `delta`, over the groups that have enough labels to be certified."""
    assert rule.max_risk and rule.delta
    limits = rule.max_risk_by or dict.fromkeys(sizes, rule.max_risk)
    certifiable_count = sum(
        size >= thresholds.compute_min_labels(limits[name], rule.delta) for name, size in sizes.items()
    )
    return replace(rule, delta=rule.delta / max(certifiable_count, 1))


def _sample_one_per_question(rows: IntArray, cluster_ids: IntArray, generator: np.random.Generator) -> IntArray:
    """Sample one row per question, so that the rows are independent."""
    shuffled = generator.permutation(rows)
    return shuffled[np.unique(cluster_ids[shuffled], return_index=True)[1]]


def _select_methods(score_table: ScoreTable, config: CalibrationConfig) -> tuple[str, list[str]]:
    """Return the score to calibrate, selected without labels, and the scores that a combination may use."""
    scored = [name for name in score_table.scores if name != "confidence"]
    if not np.isnan(get_input_matrix(score_table, ["raw_confidence"])).all() and "raw_confidence" not in scored:
        scored.insert(0, "raw_confidence")
    if not scored:
        raise ConsensusError(f"{score_table.name} has no scores to calibrate; run `consensus score` first")
    usable = ~score_table.failed & ~score_table.refused
    present = dict(
        zip(scored, (~np.isnan(get_input_matrix(score_table, scored)[usable])).sum(axis=0).tolist(), strict=True)
    )
    common = [name for name in scored if present[name] >= 0.9 * max(present.values())]
    confidence_sources = [row["meta"].get("confidence_from") for row in score_table.rows[:1] if score_table.has_records]
    builtin_names = [name for name, definition in get_builtin_methods().items() if definition.about_answer]
    custom_names = [name for name in confidence_sources if name and name not in get_builtin_methods()]
    default = next(
        (
            name
            for name in (config.preferred, "raw_confidence", *custom_names, *builtin_names)
            if name and name in common
        ),
        common[0],
    )
    method = config.method or ("agreement" if config.agree else "confidence")
    if method not in (*scored, "confidence"):
        raise ConsensusError(f"{score_table.name} has no score {method!r}{format_suggestion(method, scored)}")
    if config.calibrator == "combination" and len(common) < 2:
        raise ConsensusError(f"--calibrator combination requires several scores, but {score_table.name} has one")
    is_method_fixed = (
        config.method
        or config.agree
        or (config.threshold is not None and config.calibrator != "combination")
        or config.early_stop
    )
    return default if method == "confidence" else method, [] if is_method_fixed else common


def _count_label_sources(score_table: ScoreTable, eligible_mask: BoolArray) -> dict[str, int]:
    """Count labels by source. A label that differs from the grader's verdict is attributed to the user."""
    sources = Counter[str]()
    for row in np.flatnonzero(eligible_mask).tolist():
        meta = score_table.rows[row]["meta"] if score_table.has_records else {}
        sources[meta.get("correct", "user") if meta.get("verdict") == score_table.correct[row] else "user"] += 1
    return dict(sources)
