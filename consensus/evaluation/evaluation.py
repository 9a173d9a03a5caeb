"""The result of `evaluate`, with its exports."""

from pathlib import Path
from typing import Any

from consensus.core.errors import ConsensusError
from consensus.data.frames import FrameLibrary, build_frame
from consensus.data.grouping import MIN_GROUP_SIZE
from consensus.evaluation import export
from consensus.evaluation.results import EvaluationResult, SubsetResult
from consensus.evaluation.seed_statistics import serialize_seed_groups
from consensus.evaluation.tables import format_conclusion, to_html, to_text


class Evaluation(EvaluationResult):
    """The result of `evaluate`. Its repr is a table, and `methods[NAME][METRIC]` is one value.

    `EvaluationResult` and `SubsetResult` document the attributes.
    """

    def to_dict(self) -> dict[str, Any]:
        """Convert the evaluation to JSON-serializable values.

        Returns:
            The object that `consensus evaluate --json` prints.
        """
        return _serialize_subset(self) | {
            "verdict": format_conclusion(self),
            "best": self.best,
            "differences": [difference.to_dict() for difference in self.differences.values()],
            "files": {name: subset.to_dict() for name, subset in self.files.items()},
            "seed_groups": serialize_seed_groups(self),
            "cutoffs": {file: cutoff._asdict() for file, cutoff in self.cutoffs.items()},
            "groups": {
                column: {
                    name: _serialize_subset(subset) | {"small": subset.n < MIN_GROUP_SIZE}
                    for name, subset in groups.items()
                }
                for column, groups in self.groups.items()
            },
            "options": vars(self.options),
            "notes": self.notes,
        }

    def table(self, full: bool = False) -> str:
        """Format the evaluation as text.

        Args:
            full: Whether to add a table of every metric for each method, and the confusion matrices.

        Returns:
            The summary table, with its legend and notes.
        """
        return to_text(self, full)

    def to_frame(self, what: str = "metrics", library: FrameLibrary = "pandas") -> Any:
        """Convert the evaluation to a long-format data frame.

        Args:
            what: "metrics", "groups", "by_k", or "curve" for the risk-coverage curves.
            library: "pandas" or "polars".

        Returns:
            A data frame with one row per metric value or curve point.

        Raises:
            ConsensusError: `what` is unknown.
        """
        if what not in export.ROW_GENERATORS:
            raise ConsensusError(f"what must be one of {', '.join(export.ROW_GENERATORS)}, got {what!r}")
        return build_frame(export.ROW_GENERATORS[what](self), library)

    def save_table(self, path: str | Path, *metrics: str) -> None:
        """Write a table with a row per method and a column per file and metric, with intervals.

        Runs that differ only in their seed share a column, which has their mean and standard deviation.

        Args:
            path: The output file: .csv, .md or .tex.
            *metrics: Names such as "calibrated_ece". Default: `graded_prr` if it was computed, else `auroc`.

        Raises:
            ConsensusError: The suffix or a metric name is unknown.
        """
        export.save_table(self, Path(path), metrics)

    def save_curve(self, path: str | Path) -> None:
        """Write each method's coverage and risk at each of its thresholds.

        Args:
            path: The output .csv file.

        Raises:
            ConsensusError: The suffix is not .csv.
        """
        export.save_curve(self, Path(path))

    __repr__ = table
    _repr_html_ = to_html


def _serialize_subset(subset: SubsetResult) -> dict[str, Any]:
    return SubsetResult.to_dict(subset) | {
        "methods": {name: metrics.to_dict() for name, metrics in subset.methods.items()}
    }
