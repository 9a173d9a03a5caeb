"""Tests a policy's risk, coverage and score distribution on new rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from consensus.core.errors import ConsensusError, format_count
from consensus.core.formatting import TextTable, strip_control_characters
from consensus.data.grouping import MIN_GROUP_SIZE, Period, group_by_name, group_rows
from consensus.data.label_sampling import LabelSampling
from consensus.data.score_table import ScoreTable
from consensus.policy.policy import Policy, PolicyDecisions, get_input_matrix
from consensus.policy.schema import PolicyGroup
from consensus.stats.intervals import Interval, compute_wilson_interval
from consensus.stats.numerics import FloatArray, IntArray

_MIN_SHIFT = 0.05
"""The smallest shift in coverage or distribution that raises an alarm, whatever its significance."""


@dataclass
class SliceStatistics:
    """Monitoring statistics of a subset of the rows.

    Attributes:
        name: The subset: "all rows", a group or a period.
        n: The number of rows.
        coverage: The fraction of the rows that is answered.
        expected_coverage: The coverage at calibration; None without a reference group.
        labelled: The number of answered rows that have a label.
        risk: The error rate of those rows; None if there are none.
        risk_interval: The 95% interval of `risk`.
        drift: The Kolmogorov-Smirnov distance from the calibration scores; None without a reference group.
        max_risk: The risk limit of these rows, if the policy has one.
        p_values: The p-value of each test that ran: "risk", "coverage" or "drift".
        alarms: The tests that are significant after the Bonferroni correction.
    """

    name: str
    n: int
    coverage: float
    expected_coverage: float | None
    labelled: int
    risk: float | None
    risk_interval: Interval | None
    drift: float | None
    max_risk: float | None
    p_values: dict[str, float]
    alarms: list[str] = field(default_factory=list)


class MonitoringResult(NamedTuple):
    """The result of `monitor`. Its repr is a table.

    Attributes:
        slices: Statistics of all rows, followed by those of each group and period.
        max_risk: The policy's risk limit, if it has one.
        alpha: The family-wise false alarm rate.
        undecided: The number of rows excluded because the policy was not calibrated on their model, prompt or
            scores.
        notes: Caveats about how the labels were sampled.
    """

    slices: list[SliceStatistics]
    max_risk: float | None
    alpha: float
    undecided: int = 0
    notes: Sequence[str] = ()

    @property
    def alarms(self) -> list[str]:
        """Each significant test, as "TEST in SLICE"."""
        return [f"{alarm} in {statistics.name}" for statistics in self.slices for alarm in statistics.alarms]

    def to_dict(self) -> dict[str, Any]:
        """Convert the result to JSON-serializable values.

        Returns:
            The statistics of all rows, with `alarms`, `max_risk`, `undecided`, `notes` and `slices`.
        """
        overall = {name: value for name, value in vars(self.slices[0]).items() if name != "name"}
        return overall | {
            "alarms": self.alarms,
            "max_risk": self.max_risk,
            "undecided": self.undecided,
            "notes": list(self.notes),
            "slices": [vars(statistics) for statistics in self.slices],
        }

    def __repr__(self) -> str:
        header = ["rows", "n", "coverage", "expected", "labelled", "risk", "drift", "alarm"]
        lines = [TextTable(header, [_format_row(statistics) for statistics in self.slices]).to_text(), ""]
        if not self.slices[0].labelled:
            lines.append("No answered row has a label, so the risk is unknown. Label the audit rows of a review queue.")
        elif self.max_risk is not None:
            is_shared = {statistics.max_risk for statistics in self.slices} == {self.max_risk}
            limit = f"a limit of {self.max_risk:.1%}" if is_shared else "the limits of their groups"
            lines.append(f"Risk is of the answered rows that have labels, against {limit}.")
        if self.undecided:
            lines.append(
                f"Undecided, and left out: {format_count(self.undecided)} of a model, prompt or scoring settings that "
                "the policy was not calibrated on."
            )
        lines += self.notes
        verdict = f"ALARM: {'; '.join(self.alarms)}." if self.alarms else "No alarm."
        return "\n".join(
            [
                *lines,
                strip_control_characters(f"{verdict} The chance of any false alarm is at most {self.alpha * 100:g}%."),
            ]
        )


def monitor_policy(
    score_table: ScoreTable,
    policy: Policy,
    by: Sequence[str],
    period: Period | None,
    alpha: float,
    undecided_count: int,
) -> MonitoringResult:
    if not 0 < alpha < 1:
        raise ConsensusError(f"alpha must be in (0, 1), got {alpha}")
    if np.isnan(get_input_matrix(score_table, policy.inputs)).all():
        raise ConsensusError(f"{score_table.name} lacks the policy's score, {policy.inputs[0]}")
    decisions = policy.apply(score_table)
    all_groups = list(policy.groups.values())
    subsets: list[tuple[str, IntArray, list[PolicyGroup]]] = [("all rows", np.arange(len(score_table)), all_groups)]
    if policy.by:
        score_table.get_column(policy.by)
    if policy.group_header:
        for name, rows in group_by_name(decisions.groups, policy.by).items():
            reference = [policy.groups[name]] if name in policy.groups else []
            subsets.append((f"{policy.group_header} {name}{'' if reference else ' (unseen)'}", rows, reference))
    for column in by:
        if column != policy.group_header:
            split = group_rows(score_table.get_column(column), column, period)
            # A period should match the overall calibration distribution. A subgroup need not, so it has no reference.
            subsets += [
                (f"{column} {name}", rows, all_groups if split.is_temporal else []) for name, rows in split.rows.items()
            ]
    answered_rows = np.flatnonzero(decisions.answered)
    sampling = LabelSampling.estimate(score_table, answered_rows, decisions.score)
    label_rates = np.ones(len(score_table))
    label_rates[answered_rows] = sampling.rates
    slices = [
        _compute_slice_statistics(name, rows, reference, score_table, decisions, policy, label_rates)
        for name, rows, reference in subsets
    ]
    level = alpha / max(1, sum(len(statistics.p_values) for statistics in slices))
    for statistics in slices:
        statistics.alarms = [test for test, p_value in statistics.p_values.items() if p_value <= level]
    return MonitoringResult(slices, policy.rule.max_risk, alpha, undecided_count, _describe_label_sampling(sampling))


def _describe_label_sampling(sampling: LabelSampling) -> list[str]:
    if sampling.may_omit_one_class() or sampling.is_selected_by_correctness():
        return [f"Among the answered rows, {sampling.describe_blanks()}."]
    if sampling.is_random:
        return []
    consequence = (
        "Risk weights each label by the inverse of that rate"
        if sampling.rates.all()
        else f"Risk does not cover the {int((sampling.rates == 0).sum()):,} rows whose scores have no labels"
    )
    return [f"Among the answered rows, {sampling.describe_rates()}. {consequence}."]


def _compute_slice_statistics(
    name: str,
    rows: IntArray,
    reference: list[PolicyGroup],
    score_table: ScoreTable,
    decisions: PolicyDecisions,
    policy: Policy,
    label_rates: FloatArray,
) -> SliceStatistics:
    from scipy.special import bdtrc, kolmogorov

    answered = rows[decisions.answered[rows]]
    labeled_rows = answered[~np.isnan(score_table.correct[answered])]
    p_values = {}
    risk = expected = drift = None
    limit = None if policy.rule.max_risk_by else policy.rule.max_risk
    if len(labeled_rows):
        # Weights are at most 1, and sum to the label count after subsampling to the lowest rate.
        weights = label_rates[labeled_rows].min() / label_rates[labeled_rows]
        risk = float(np.average(score_table.correct[labeled_rows] == 0, weights=weights))
        label_count = round(weights.sum())
        error_count = round(risk * label_count)
        if limits := policy.rule.max_risk_by:
            # Across groups, test the mean limit: its binomial tail bounds the Poisson binomial tail.
            row_limits = [limits[decisions.groups[row]] for row in labeled_rows.tolist()]
            limit = round(float(np.average(row_limits, weights=weights)), 12)
        if limit:
            p_values["risk"] = float(bdtrc(error_count - 1, label_count, limit))
        elif reference_count := sum(group.answered for group in reference):
            p_values["risk"] = _run_fisher_test(
                error_count, label_count, sum(group.wrong for group in reference), reference_count, "greater"
            )
    if reference:
        reference_count = sum(group.rows for group in reference)
        expected = sum(group.coverage * group.rows for group in reference) / reference_count
        shifted = abs(len(answered) / len(rows) - expected) >= _MIN_SHIFT
        p_values["coverage"] = (
            _run_fisher_test(len(answered), len(rows), round(expected * reference_count), reference_count, "two-sided")
            if shifted
            else 1.0
        )
        drift = _compute_ks_distance(np.nan_to_num(decisions.score[rows], nan=-1), reference)
        # Subtract the maximum error from approximating the reference distribution by its quantiles.
        min_distance = drift - max(
            0.5 / len(group.quantiles) * (group.rows > len(group.quantiles)) for group in reference
        )
        statistic = min_distance * math.sqrt(reference_count * len(rows) / (reference_count + len(rows)))
        p_values["drift"] = float(kolmogorov(statistic)) if drift >= _MIN_SHIFT else 1.0
    interval = None if risk is None else compute_wilson_interval(risk * label_count, label_count)
    coverage = len(answered) / len(rows)
    return SliceStatistics(
        name, len(rows), coverage, expected, len(labeled_rows), risk, interval, drift, limit, p_values
    )


def _compute_ks_distance(scores: FloatArray, reference: Sequence[PolicyGroup]) -> float:
    points = np.unique(np.concatenate([scores, *(group.quantiles for group in reference)]))
    group_cdfs = [np.searchsorted(group.quantiles, points, "right") / len(group.quantiles) for group in reference]
    reference_cdf = np.average(group_cdfs, axis=0, weights=[group.rows for group in reference])
    return float(np.abs(np.searchsorted(np.sort(scores), points, "right") / len(scores) - reference_cdf).max())


def _run_fisher_test(
    successes: int, row_count: int, reference_successes: int, reference_count: int, alternative: str
) -> float:
    from scipy.stats import fisher_exact

    return float(
        fisher_exact(
            [[successes, row_count - successes], [reference_successes, reference_count - reference_successes]],
            alternative,
        ).pvalue
    )


def _format_row(statistics: SliceStatistics) -> list[str]:
    risk = (
        "-"
        if statistics.risk_interval is None
        else f"{statistics.risk:.1%} [{statistics.risk_interval[0]:.1%}, {statistics.risk_interval[1]:.1%}]"
    )
    expected = "-" if statistics.expected_coverage is None else f"{statistics.expected_coverage:.1%}"
    drift = "-" if statistics.drift is None else f"{statistics.drift:.3f}"
    name = f"{statistics.name} (small)" if statistics.n < MIN_GROUP_SIZE else statistics.name
    return [
        name,
        f"{statistics.n:,}",
        f"{statistics.coverage:.1%}",
        expected,
        f"{statistics.labelled:,}",
        risk,
        drift,
        ", ".join(statistics.alarms),
    ]
