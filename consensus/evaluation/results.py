"""Result types of `evaluate`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from consensus.core.errors import UnknownNameError, format_suggestion
from consensus.data.scaling import ScoreScaler
from consensus.evaluation.cutoff import Cutoff
from consensus.stats.intervals import Estimate, Interval
from consensus.stats.metrics import MetricConfig, MetricSet

_CALIBRATION_METRICS = ("ece", "ece_equal_count", "smooth_ece", "mce", "brier", "log_loss")
METRICS = ("auroc", "auprc", "prr", "aurc", "augrc", "coverage_at_risk", "risk_at_coverage", *_CALIBRATION_METRICS)
CALIBRATED_PREFIX = "calibrated_"
_CALIBRATED_METRICS = tuple(CALIBRATED_PREFIX + metric for metric in _CALIBRATION_METRICS)
_OPTIONAL_METRICS = ("graded_prr", "multiclass_brier", "multiclass_log_loss")
_RANGES = {
    "prr": (-math.inf, 1.0),
    "graded_prr": (-math.inf, 1.0),
    "log_loss": (0.0, math.inf),
    "multiclass_brier": (0.0, 2.0),
    "multiclass_log_loss": (0.0, math.inf),
}


@dataclass(frozen=True)
class MethodMetrics:
    """One method's metrics. Index it by a metric name, or by "n"; an undefined metric is None.

    The prefix "calibrated_", as in "calibrated_ece", selects a calibration metric after out-of-fold calibration.

    Attributes:
        raw: The metrics of the uncalibrated score.
        missing: The number of labeled, answered rows that lack the score.
        calibrated: The calibration metrics after out-of-fold calibration, if they were computed.
        by_k: The metrics with only the first k samples, by k.
    """

    raw: MetricSet
    missing: int = 0
    calibrated: MetricSet | None = None
    by_k: dict[int, MethodMetrics] = field(default_factory=dict)

    def __getitem__(self, metric: str) -> float | None:
        return self.raw.n if metric == "n" else get_metric_value(*resolve_metric(self, validate_metric_name(metric)))

    def to_dict(self) -> dict[str, Any]:
        """Convert the metrics to JSON-serializable values.

        Returns:
            The values, intervals and reliability bins.
        """
        serialized = (
            {"n": self.raw.n, "missing": self.missing} | dict.fromkeys(METRICS) | _serialize_metric_set(self.raw)
        )
        serialized |= {"by_k": {str(k): metrics.to_dict() for k, metrics in self.by_k.items()}} if self.by_k else {}
        return serialized | {
            "calibrated": self.calibrated and {"n": self.calibrated.n} | _serialize_metric_set(self.calibrated)
        }


@dataclass(frozen=True)
class SubsetResult:
    """Counts and metrics of a file or a group of rows.

    Attributes:
        n: The number of labeled rows, including refused ones.
        accuracy: The fraction of those that is correct.
        refused: The number of labeled rows that the model refused to answer.
        unlabelled: The number of rows without a label.
        failed: The number of rows with an error.
        vote_accuracy: The accuracy of the majority vote, if the rows have one.
        methods: The metrics of each method, by name.
    """

    n: int
    accuracy: float
    refused: int
    unlabelled: int
    failed: int
    vote_accuracy: float | None = None
    methods: dict[str, MethodMetrics] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Convert the counts to JSON-serializable values.

        Returns:
            Every attribute except `methods`.
        """
        counts = {name: getattr(self, name) for name in ("n", "accuracy", "refused", "unlabelled", "failed")}
        return counts | ({} if self.vote_accuracy is None else {"vote_accuracy": self.vote_accuracy})


class Difference(NamedTuple):
    """The metrics of one method minus those of another.

    Attributes:
        first: The method that is subtracted from.
        second: The method that is subtracted.
        n: The number of rows that have both scores.
        estimates: The difference in each metric, by name.
    """

    first: str
    second: str
    n: int
    estimates: dict[str, Estimate]

    @property
    def is_clear(self) -> bool:
        """Whether the interval of the AUROC difference excludes 0."""
        interval = self.estimates["auroc"].interval() if self.n else None
        return interval is not None and not interval[0] <= 0 <= interval[1]

    def to_dict(self) -> dict[str, Any]:
        """Convert the difference to JSON-serializable values.

        Returns:
            The method names, the row count, and each difference with its interval.
        """
        return {"first": self.first, "second": self.second, "n": self.n} | _serialize_estimates(
            self.estimates, is_difference=True
        )


class MethodOrigin(NamedTuple):
    """The file and score column of a method."""

    file: str
    score: str
    scale: ScoreScaler | None


class AnswerExample(NamedTuple):
    file: str
    id: str
    question: str
    answer: str
    gold: list[str]
    confidence: float
    meanings: list[tuple[str, float]]
    parts: tuple[str, list[tuple[str, bool]], str]
    """The text before the least confident claim, its (text, is_unsupported) segments, and the text after."""
    evidence: str

    @property
    def has_unsupported_span(self) -> bool:
        return any(is_unsupported for _, is_unsupported in self.parts[1])


@dataclass(frozen=True, repr=False, kw_only=True)
class EvaluationResult(SubsetResult):
    """The data of an evaluation. The inherited counts cover all files.

    Attributes:
        options: The parameters of the metrics.
        files: The counts of each file.
        seed_groups: The files of each group of runs that differ only in their seed. Any other file is its own group.
        origins: The file and score column of each method.
        best: The method with the highest AUROC; None if AUROC is undefined.
        differences: Each other method minus the best.
        groups: Results by column, then by group.
        duplicates: For each method that equals another, that method. Without a policy, `confidence` is a duplicate.
        confident_errors: The most confident incorrect answers.
        uncertain_claims: The least confident answers that have a claim to highlight.
        cutoffs: For each file, a cut-off on `confidence` or else on its best score, with the confusion matrix.
        recommendation: A threshold recommendation in non-technical language, or an empty string.
        notes: Caveats about the data.
        difference: A function that compares two methods by name. It returns None if their rows cannot be paired.
    """

    options: MetricConfig
    files: dict[str, SubsetResult]
    seed_groups: dict[str, list[str]]
    origins: dict[str, MethodOrigin]
    best: str | None
    differences: dict[str, Difference]
    groups: dict[str, dict[str, SubsetResult]]
    duplicates: dict[str, str]
    confident_errors: list[AnswerExample]
    uncertain_claims: list[AnswerExample]
    cutoffs: dict[str, Cutoff]
    recommendation: str
    notes: list[str]
    difference: Callable[[str, str], Difference | None]

    @property
    def is_graded(self) -> bool:
        """Whether the answers have a real-valued quality."""
        return any("graded_prr" in metrics.raw.estimates for metrics in self.methods.values())

    @property
    def has_seed_groups(self) -> bool:
        """Whether any runs differ only in their seed."""
        return len(self.seed_groups) < len(self.files)

    @property
    def main_metric(self) -> str:
        """The default metric of exported tables."""
        return "graded_prr" if self.is_graded else "auroc"


def validate_metric_name(name: str, additional_names: Sequence[str] = ()) -> str:
    if name not in (known := (*METRICS, *_OPTIONAL_METRICS, *_CALIBRATED_METRICS, *additional_names)):
        raise UnknownNameError(f"unknown metric {name!r}{format_suggestion(str(name).casefold(), known)}")
    return name


def list_metric_names(method_metrics: MethodMetrics) -> list[str]:
    """Return the names of the standard metrics, the optional ones that the method has, and the calibrated ones."""
    optional_names = (name for name in _OPTIONAL_METRICS if name in method_metrics.raw.estimates)
    return [*METRICS, *optional_names, *_CALIBRATED_METRICS]


def resolve_metric(method_metrics: MethodMetrics, metric: str) -> tuple[MetricSet | None, str]:
    """Return the raw or calibrated metric set that `metric` refers to, and the metric's name in that set."""
    if metric.startswith(CALIBRATED_PREFIX):
        return method_metrics.calibrated, metric.removeprefix(CALIBRATED_PREFIX)
    return method_metrics.raw, metric


def get_metric_value(metric_set: MetricSet | None, metric: str) -> float | None:
    estimate = metric_set.estimates.get(metric) if metric_set else None
    return None if estimate is None or math.isnan(estimate.value) else estimate.value


def get_metric_interval(estimate: Estimate, metric: str, is_difference: bool = False) -> Interval | None:
    """Return the interval, clipped to the metric's range."""
    interval = estimate.interval()
    lower_limit, upper_limit = _RANGES.get(metric, (0.0, 1.0))
    if is_difference:
        lower_limit, upper_limit = lower_limit - upper_limit, upper_limit - lower_limit
    return interval and (max(interval[0], lower_limit), min(interval[1], upper_limit))


def _serialize_estimates(estimates: dict[str, Estimate], is_difference: bool = False) -> dict[str, Any]:
    values = {name: None if math.isnan(estimate.value) else estimate.value for name, estimate in estimates.items()}
    intervals = {name: get_metric_interval(estimate, name, is_difference) for name, estimate in estimates.items()}
    return values | {
        "intervals": {name: list(interval) for name, interval in intervals.items() if interval},
        "intervals_withheld": {name: estimate.withheld for name, estimate in estimates.items() if estimate.withheld},
    }


def _serialize_metric_set(metric_set: MetricSet) -> dict[str, Any]:
    return _serialize_estimates(metric_set.estimates) | {
        "ece_if_calibrated": metric_set.ece_if_calibrated if metric_set.n else None,
        "bins": [
            reliability_bin._asdict() | {"interval": list(reliability_bin.interval)}
            for reliability_bin in metric_set.bins
        ],
    }
