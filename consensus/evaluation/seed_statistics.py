"""The mean and standard deviation of each metric over runs that differ only in their seed."""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

from consensus.evaluation.results import EvaluationResult, MethodMetrics, SubsetResult, list_metric_names


class SeedStatistics(NamedTuple):
    mean: float
    std: float | None
    """The sample standard deviation; None for one run."""


class MethodRuns(NamedTuple):
    """One score's metrics in each run of a group."""

    group: str
    score: str
    runs: list[MethodMetrics]

    def compute_statistics(self, metric: str) -> SeedStatistics | None:
        return compute_seed_statistics(run[metric] for run in self.runs)

    def select_by_k(self) -> dict[int, MethodRuns]:
        """Return the runs' metrics at each k that all of them have."""
        counts = [count for count in self.runs[0].by_k if all(count in run.by_k for run in self.runs)]
        return {count: self._replace(runs=[run.by_k[count] for run in self.runs]) for count in counts}


def compute_seed_statistics(values: Iterable[float | None]) -> SeedStatistics | None:
    """Return None if any value is undefined, so that a mean is always over all runs."""
    all_values = list(values)
    defined = [value for value in all_values if value is not None]
    if len(defined) < len(all_values):
        return None
    return SeedStatistics(fmean(defined), stdev(defined) if len(defined) > 1 else None)


def list_group_subsets(evaluation: EvaluationResult, group: str) -> list[SubsetResult]:
    return [evaluation.files[file] for file in evaluation.seed_groups[group]]


def collect_method_runs(evaluation: EvaluationResult) -> list[MethodRuns]:
    """Return each score of each group. `confidence` is omitted if it duplicates another method in every file."""
    origins = evaluation.origins
    is_redundant = all(name in evaluation.duplicates for name in origins if origins[name].score == "confidence")
    group_by_file = {file: group for group, files in evaluation.seed_groups.items() for file in files}
    runs: dict[tuple[str, str], list[MethodMetrics]] = {}
    for name, (file, score, _) in origins.items():
        if not (is_redundant and score == "confidence"):
            runs.setdefault((group_by_file[file], score), []).append(evaluation.methods[name])
    return [MethodRuns(group, score, metrics) for (group, score), metrics in runs.items()]


def rank_method_runs(evaluation: EvaluationResult) -> list[MethodRuns]:
    """Return `collect_method_runs` by group, and within a group by descending mean AUROC."""
    groups = list(evaluation.seed_groups)
    return sorted(
        collect_method_runs(evaluation),
        key=lambda item: (groups.index(item.group), -(item.compute_statistics("auroc") or (0,))[0]),
    )


def serialize_seed_groups(evaluation: EvaluationResult) -> dict[str, Any]:
    """Return the files and the statistics of each group that has several runs."""
    groups: dict[str, Any] = {
        group: {"files": files, "methods": {}} for group, files in evaluation.seed_groups.items() if len(files) > 1
    }
    for method_runs in collect_method_runs(evaluation):
        if method_runs.group in groups:
            groups[method_runs.group]["methods"][method_runs.score] = {
                metric: (statistics := method_runs.compute_statistics(metric)) and statistics._asdict()
                for metric in list_metric_names(method_runs.runs[0])
            }
    return groups


def format_seed_statistics(values: Sequence[float | None], number_format: str = ".3f") -> str:
    if (statistics := compute_seed_statistics(values)) is None:
        return "-"
    return " ± ".join(format(number, number_format) for number in statistics if number is not None)


def format_count_range(counts: Sequence[int]) -> str:
    return " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))
