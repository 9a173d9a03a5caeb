"""Columnar scores and labels, the input of `evaluate`, `calibrate` and `monitor`."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from consensus.core.errors import ConsensusError, format_suggestion
from consensus.core.records import is_scored
from consensus.data.cells import normalize_header
from consensus.stats.numerics import BoolArray, FloatArray, IntArray

RowMapping = Mapping[str, Any]


@dataclass(frozen=True)
class ClassDistribution:
    logits: FloatArray
    """Shape (rows, classes), with -inf for classes that a row does not have."""
    predicted: IntArray
    labels: IntArray
    """True class indices. -1 means unknown, here and in `predicted`."""
    score_name: str
    """Name of the score that equals the predicted class's probability."""


@dataclass(frozen=True)
class ScoreTable:
    name: str
    scores: dict[str, FloatArray]
    """NaN marks a missing score."""
    correct: FloatArray
    """1 for correct, 0 for incorrect, NaN for unlabeled."""
    refused: BoolArray
    failed: BoolArray
    ids: Sequence[str] | None = None
    questions: Sequence[Any] | None = None
    """Question keys. Rows with equal keys stay together in every split and resample."""
    distribution: ClassDistribution | None = None
    rows: Sequence[RowMapping] = field(default=(), repr=False)
    scales: Mapping[str, Any] = field(default_factory=dict)
    """The `ScoreScaler` of each user-defined score that required rescaling."""
    quality: FloatArray | None = None
    quality_threshold: float | None = None
    """Minimum quality of a correct answer. Set only if the labels were derived from `quality`."""

    def __len__(self) -> int:
        return len(self.correct)

    @cached_property
    def has_records(self) -> bool:
        return bool(self.rows) and all(map(is_scored, self.rows))

    @property
    def has_unique_ids(self) -> bool:
        return self.ids is not None and len(set(self.ids)) == len(self.ids)

    def select_rows(self, indices: IntArray) -> Self:
        def select_values(values: Sequence[Any] | None) -> Any:
            return [values[index] for index in indices.tolist()] if values else values

        distribution = self.distribution
        return dataclasses.replace(
            self,
            scores={name: values[indices] for name, values in self.scores.items()},
            **{name: getattr(self, name)[indices] for name in ("correct", "refused", "failed")},
            **{name: select_values(getattr(self, name)) for name in ("ids", "questions", "rows")},
            quality=None if self.quality is None else self.quality[indices],
            distribution=distribution
            and ClassDistribution(
                distribution.logits[indices],
                distribution.predicted[indices],
                distribution.labels[indices],
                distribution.score_name,
            ),
        )

    def sort_by_content(self) -> Self:
        """Sort the rows by content, so that resamples and splits do not depend on the input order."""
        keys = [
            self.correct,
            *self.scores.values(),
            *(_compute_dense_ranks(key) for key in (self.questions, self.ids) if key),
        ]
        return self.select_rows(np.lexsort(keys if self.quality is None else [self.quality, *keys]))

    def get_training_mask(self, score: str) -> BoolArray:
        """Return a mask of the training rows of `score`. `confidence` resolves to its underlying score."""
        training_mask = np.zeros(len(self), np.bool_)
        for index, row in enumerate(self.rows if self.has_records else ()):
            if trained := row["meta"].get("trained"):
                training_mask[index] = score in trained or (
                    score == "confidence" and row["meta"].get("confidence_from") in (*trained, "policy")
                )
        return training_mask

    def get_column(self, name: str, allow_missing: bool = False) -> list[Any]:
        """Return the values of column `name`. If `allow_missing` is true, an absent column yields None for each row."""
        headers = list(dict.fromkeys(header for row in self.rows for header in row))
        header = find_header(headers, name)
        if header is None and not allow_missing:
            raise ConsensusError(f"{self.name} has no column {name!r}{format_suggestion(name, headers)}")
        return [row.get(header or name) for row in self.rows] or [None] * len(self)


def assign_cluster_ids(score_tables: Sequence[ScoreTable]) -> tuple[list[IntArray], int]:
    """Return cluster ids that are consistent across tables, and the cluster count.

    Rows are clustered by question, or else by id. Without either, each row is its own cluster.
    """
    for key in ("questions", "ids"):
        if all(getattr(score_table, key) for score_table in score_tables):
            cluster_ids = _compute_dense_ranks(
                [str(value) for score_table in score_tables for value in getattr(score_table, key)]
            )
            break
    else:
        cluster_ids = np.arange(sum(map(len, score_tables)))
    return np.split(cluster_ids, np.cumsum([len(score_table) for score_table in score_tables])[:-1]), int(
        cluster_ids.max(initial=-1)
    ) + 1


def find_header(headers: Iterable[str], name: str) -> str | None:
    matches = [header for header in headers if normalize_header(header) == normalize_header(name)]
    return name if name in matches else next(iter(matches), None)


def _compute_dense_ranks(values: Sequence[Any]) -> IntArray:
    """Return dense ranks. Avoids a NumPy string array, which pads every element to the longest one."""
    rank_by_value = {value: rank for rank, value in enumerate(sorted(set(values)))}
    return np.fromiter(map(rank_by_value.__getitem__, values), np.intp, len(values))
