"""Checks an evaluation's metrics against limits, for `--fail-under` and `--fail-over`."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

from consensus.core.errors import ConsensusError, format_suggestion
from consensus.data.cells import parse_float
from consensus.evaluation.results import EvaluationResult, validate_metric_name


class MetricLimit(NamedTuple):
    metric: str
    value: float
    is_minimum: bool
    score: str = ""
    """The score to check in each file. If empty, `confidence`, or every score of a file that lacks it."""

    @classmethod
    def parse(cls, text: str, is_minimum: bool) -> Self:
        """Parse `[SCORE:]METRIC=VALUE`."""
        option = "--fail-under" if is_minimum else "--fail-over"
        name, _, number = text.rpartition("=")
        score, _, metric = (part.strip() for part in name.rpartition(":"))
        if not metric or not math.isfinite(value := parse_float(number, option)):
            raise ConsensusError(f"{option} must be [SCORE:]METRIC=VALUE, such as auroc=0.8, got {text!r}")
        return cls(validate_metric_name(metric, ("accuracy", "n")), value, is_minimum, score)

    def find_violations(self, evaluation: EvaluationResult) -> Iterator[str]:
        """Yield a message for each value that is beyond the limit. An undefined value is a violation."""
        expected = f"at {'least' if self.is_minimum else 'most'} {self.value:g}"
        for subject, value in self._iter_values(evaluation):
            if value is None:
                yield f"{self.metric} of {subject} is undefined, expected {expected}"
            # The tolerance accepts a value that equals the limit but for floating-point rounding.
            elif (self.value - value if self.is_minimum else value - self.value) > 1e-12:
                yield f"{self.metric} of {subject} is {value:g}, expected {expected}"

    def _iter_values(self, evaluation: EvaluationResult) -> Iterator[tuple[str, float | None]]:
        for file, subset in evaluation.files.items():
            name_by_score = {origin.score: name for name, origin in evaluation.origins.items() if origin.file == file}
            if self.score and self.score not in name_by_score:
                suggestion = format_suggestion(self.score, list(name_by_score))
                raise ConsensusError(f"{file} has no score {self.score!r}{suggestion}")
            if self.metric == "accuracy":
                yield file, subset.accuracy
                continue
            selected_name = name_by_score.get(self.score or "confidence")
            for name in [selected_name] if selected_name else name_by_score.values():
                yield name, evaluation.methods[name][self.metric]
