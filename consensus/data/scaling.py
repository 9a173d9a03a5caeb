"""Rescale a user-defined score of any range and direction to [0, 1], where higher is more confident."""

import dataclasses
from collections.abc import Collection

import msgspec
import numpy as np

from consensus.core.errors import ConsensusError, format_suggestion
from consensus.data.score_table import ScoreTable
from consensus.stats.numerics import FloatArray


class ScoreScaler(msgspec.Struct, frozen=True, omit_defaults=True):
    """A strictly monotonic transform. `spread` is 0 if the score is already in [0, 1]."""

    lower_is_surer: bool = False
    centre: float = 0.0
    spread: float = 0.0

    def transform(self, scores: FloatArray) -> FloatArray:
        # The arctangent saturates slowly, so extreme scores remain distinct in floating point.
        scaled_scores = (
            0.5 + np.arctan((scores - self.centre) / self.spread) / np.pi if self.spread else scores.clip(0, 1)
        )
        return 1 - scaled_scores if self.lower_is_surer else scaled_scores

    def inverse_transform(self, scaled_score: float) -> float:
        scaled_score = 1 - scaled_score if self.lower_is_surer else scaled_score
        return self.centre + self.spread * float(np.tan((scaled_score - 0.5) * np.pi)) if self.spread else scaled_score


def scale_scores(score_table: ScoreTable, lower_is_surer: Collection[str]) -> ScoreTable:
    """Fit and apply a `ScoreScaler` to each score that requires one. The fit does not use labels."""
    for name in set(lower_is_surer) - score_table.scores.keys():
        raise ConsensusError(
            f"{score_table.name} has no score {name!r}{format_suggestion(name, list(score_table.scores))}"
        )
    records = score_table.rows if score_table.has_records else ()
    inverted_scores = {*lower_is_surer, *(name for row in records for name in row["meta"].get("lower_is_surer", ()))}
    scales = {}
    for name, scores in score_table.scores.items():
        if ((scores < 0) | (scores > 1)).any():
            low, median, high = np.quantile(np.unique(np.nan_to_num(scores[~np.isnan(scores)])), [0.25, 0.5, 0.75])
            scales[name] = ScoreScaler(name in inverted_scores, float(median), float(high - low) or 1.0)
        elif name in inverted_scores:
            scales[name] = ScoreScaler(True)
    scaled_scores = {name: scale.transform(score_table.scores[name]) for name, scale in scales.items()}
    return dataclasses.replace(score_table, scores=score_table.scores | scaled_scores, scales=scales)
