"""The `Policy` schema, and its application to scores."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from consensus.core.errors import ConsensusError, summarize_error
from consensus.core.records import compute_digest
from consensus.data.answer_sources import NO_SOURCE, UNKNOWN_MODEL, SourceFields, match_sources
from consensus.data.grouping import group_by_name, to_group_name
from consensus.data.scaling import ScoreScaler
from consensus.data.score_table import ScoreTable
from consensus.data.score_table_builder import build_table_from_arrays
from consensus.data.writers import atomic_write
from consensus.policy.early_stopping import StoppingBounds, compute_bounded_scores
from consensus.policy.formatting import format_policy
from consensus.policy.schema import ALL_ROWS_GROUP, PolicyGroup, ThresholdRule
from consensus.stats.calibrators import Calibrator, ClassTemperatureCalibrator, CombinationCalibrator
from consensus.stats.numerics import BoolArray, FloatArray, IntArray

FORMAT_VERSION = 3
"""Format 2 lacks `sources`. Format 1 also lacks `scales`, and the versions in `origins`."""
TABLE_PROVENANCE = {"source": "a table"}
_SEPARATOR = " / "


class PolicyDecisions(NamedTuple):
    """A policy's output for each row.

    Attributes:
        score: The score that is compared with the threshold; NaN if the row has none.
        confidence: The calibrated probability that the answer is correct.
        answered: Whether the row is answered.
        groups: The group name; empty for a model or prompt that the policy was not calibrated on.
    """

    score: FloatArray
    confidence: FloatArray
    answered: BoolArray
    groups: list[str]


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    """A calibrator and abstention thresholds, as returned by `calibrate`. Its repr is a summary.

    Attributes:
        format: The version of the file format.
        inputs: The names of the input scores. If there are several, the calibrator combines them.
        calibrator: The map from score to probability, for groups without their own.
        rule: The criterion by which the thresholds were selected.
        by: The column that defines the groups, if any.
        groups: The threshold and calibration statistics of each group.
        origins: The provenances of the calibration scores. The policy is valid only for scores that match one.
        labels: The number of labels from each grader, or from the user.
        held_out: Out-of-fold metrics of the raw score and of each candidate calibrator.
        stopping: The early-stopping bounds of each round; None if early stopping is disabled.
        scales: The transforms of the inputs that are inverted or outside [0, 1].
        sources: The models and prompts of the calibration rows. If there are several, each has its own groups.
    """

    format: int
    inputs: list[str]
    calibrator: Calibrator
    rule: ThresholdRule
    by: str | None = None
    groups: dict[str, PolicyGroup]
    origins: list[dict[str, Any]]
    labels: dict[str, int]
    held_out: dict[str, dict[str, float]]
    stopping: list[StoppingBounds] | None = None
    scales: dict[str, ScoreScaler] = {}
    sources: dict[str, SourceFields] = {}

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a policy from a JSON file.

        Args:
            path: A file written by `save` or `consensus calibrate`.

        Returns:
            The policy.

        Raises:
            ConsensusError: The file is unreadable, is not a policy, or has a newer format.
        """
        try:
            stored = json.loads(Path(path).read_bytes())
            if isinstance(stored, dict) and isinstance(stored.get("format"), int) and stored["format"] > FORMAT_VERSION:
                raise ConsensusError(
                    f"format must be at most {FORMAT_VERSION}, got {stored['format']}; upgrade consensus"
                )
            return msgspec.convert(stored, cls)
        except (OSError, ValueError) as error:
            raise ConsensusError(f"cannot read the policy {path}: {summarize_error(error)}") from error

    def save(self, path: str | Path) -> None:
        """Write the policy as JSON, atomically.

        Args:
            path: The output file. Missing parent directories are created.

        Raises:
            OSError: The file cannot be written.
        """
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(Path(path)) as temporary_path:
            temporary_path.write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")

    def to_dict(self) -> dict[str, Any]:
        """Convert the policy to JSON-serializable values.

        Returns:
            The content that `save` writes.
        """
        stored: dict[str, Any] = msgspec.to_builtins(self)
        return stored

    @property
    def fingerprint(self) -> str:
        """An 8-digit hexadecimal hash of the policy's content."""
        stored = {name: value for name, value in self.to_dict().items() if value or name not in ("scales", "sources")}
        return f"{compute_digest(stored):016x}"[:8]

    @property
    def is_for_tables(self) -> bool:
        """Whether the policy was calibrated on a plain table of scores instead of records."""
        return self.origins == [TABLE_PROVENANCE]

    @property
    def sampling_models(self) -> list[str]:
        """The models that were sampled for the calibration rows."""
        return sorted({origin["model"] for origin in self.origins if "model" in origin})

    @property
    def group_header(self) -> str:
        """The column title for the keys of `groups`; empty if the policy is ungrouped."""
        return _SEPARATOR.join(filter(None, ["source" * (len(self.sources) > 1), self.by]))

    def accepts_model(self, model: str) -> bool:
        """Determine whether the policy can decide a model's answers.

        Args:
            model: The name of the model that answered.

        Returns:
            Whether the calibration rows name that model, or name none.
        """
        models = {*self.sampling_models, *(fields["model"] for fields in self.sources.values())} - {UNKNOWN_MODEL}
        return not models or not models.isdisjoint((model, to_group_name(model)))

    def assign_groups(self, score_table: ScoreTable) -> list[str]:
        """Determine each row's group.

        Args:
            score_table: The rows.

        Returns:
            Each row's group name, whether or not it is in `groups`; empty for an uncalibrated model or prompt.
        """
        values = read_group_values(score_table, self.by)
        if not self.sources:  # Formats 1 and 2, whose names may also not be in NFC.
            stored_names = {to_group_name(name): name for name in self.groups} | {name: name for name in self.groups}
            return [stored_names.get(value, value) for value in values] if self.by else values
        sources = match_sources(score_table, self.sources, self.sampling_models)
        if len(self.sources) == 1:
            return [source and value for source, value in zip(sources, values, strict=True)]
        return [
            source and (source + _SEPARATOR + value if self.by and value != source else source)
            for source, value in zip(sources, values, strict=True)
        ]

    def apply(self, score_table: ScoreTable) -> PolicyDecisions:
        """Calibrate and decide each row.

        A row abstains if it is refused, failed or unscored, or if the policy lacks its source or group.

        Args:
            score_table: The rows.

        Returns:
            The score, confidence, decision and group of each row.

        Raises:
            ConsensusError: The calibrator requires class logits, and the rows have none.
        """
        groups = self.assign_groups(score_table)
        usable = ~score_table.failed & ~score_table.refused & np.array([name != NO_SOURCE for name in groups], np.bool_)
        score = np.where(usable, self.score(score_table), np.nan)
        confidence, answered = np.full(len(score), np.nan), np.zeros(len(score), np.bool_)
        for name, rows in group_by_name(groups).items():
            group = self.groups.get(name)
            scored = rows[~np.isnan(score[rows])]
            calibrator = group.calibrator if group and group.calibrator else self.calibrator
            confidence[scored] = apply_calibrator(calibrator, score_table, score, scored)
            if group and group.threshold is not None:
                answered[scored] = score[scored] >= group.threshold
        confidence[score_table.refused & ~score_table.failed] = 0
        return PolicyDecisions(score, confidence, answered, groups)

    def decide(self, confidence: Any) -> tuple[FloatArray, BoolArray]:
        """Calibrate and decide plain scores.

        Args:
            confidence: An array of scores, or a mapping of names to arrays, as passed to `calibrate`.

        Returns:
            The calibrated confidences, and a Boolean mask of the rows to answer.

        Raises:
            ConsensusError: The policy has groups, or was calibrated on records.
        """
        if column := self.by or "model" * (len(self.sources) > 1):
            raise ConsensusError(f"this policy requires each row's {column}; apply it with `consensus score --policy`")
        if not self.is_for_tables:
            raise ConsensusError("the policy was calibrated on records, not on a table; pass it to `Estimator`")
        first = next(iter(confidence.values())) if isinstance(confidence, Mapping) else confidence
        decisions = self.apply(build_table_from_arrays(confidence, np.full(len(first), np.nan), bool(self.scales)))
        return decisions.confidence, decisions.answered

    def score(self, score_table: ScoreTable) -> FloatArray:
        """Compute the score that the thresholds apply to.

        Args:
            score_table: The rows.

        Returns:
            The single input, or the combination of several; NaN where it is missing.
        """
        inputs = get_input_matrix(score_table, self.inputs)
        for column, name in enumerate(self.inputs):
            inputs[:, column] = self.scales.get(name, ScoreScaler()).transform(inputs[:, column])
        if self.stopping is not None:
            return compute_bounded_scores(self.stopping, score_table.rows, self.inputs[0], inputs[:, 0])
        return self.calibrator.predict(inputs) if isinstance(self.calibrator, CombinationCalibrator) else inputs[:, 0]

    def __repr__(self) -> str:
        return format_policy(self)


def read_group_values(score_table: ScoreTable, by: str | None) -> list[str]:
    return (
        [to_group_name(value) for value in score_table.get_column(by, allow_missing=True)]
        if by
        else [ALL_ROWS_GROUP] * len(score_table)
    )


def get_input_matrix(score_table: ScoreTable, names: list[str]) -> FloatArray:
    """Return a (row, input) matrix. An uncalibrated `confidence` column is available as `raw_confidence`."""
    scores = score_table.scores
    if "confidence" in scores and not any(row["confidence_by"] for row in score_table.rows if score_table.has_records):
        scores = {"raw_confidence": scores["confidence"]} | scores
    return np.column_stack([scores.get(name, np.full(len(score_table), np.nan)) for name in names])


def apply_calibrator(calibrator: Calibrator, score_table: ScoreTable, score: FloatArray, rows: IntArray) -> FloatArray:
    if isinstance(calibrator, CombinationCalibrator) or not len(score[rows]):
        return score[rows]
    if not isinstance(calibrator, ClassTemperatureCalibrator):
        return calibrator.predict(score[rows])
    if score_table.distribution is None:
        raise ConsensusError("this policy requires class logits, but the rows have none")
    predicted = score_table.distribution.predicted[rows]
    return np.where(predicted < 0, 0.0, calibrator.predict(score_table.distribution.logits[rows], predicted))
