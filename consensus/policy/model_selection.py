"""Calibrator selection by cross-validation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from consensus.data.score_table import ScoreTable
from consensus.policy.config import CalibrationConfig
from consensus.policy.policy import apply_calibrator, get_input_matrix
from consensus.stats.calibrators import (
    Calibrator,
    ClassTemperatureCalibrator,
    CombinationCalibrator,
    IsotonicCalibrator,
    PlattCalibrator,
    TemperatureCalibrator,
    assign_folds,
    cross_val_predict,
)
from consensus.stats.metrics import LabeledScores, MetricConfig, compute_metrics
from consensus.stats.numerics import BoolArray, FloatArray, IntArray

_REPORTED_METRICS = ("ece", "brier", "log_loss", "auroc")


class CalibratorSelection(NamedTuple):
    name: str
    calibrator: Calibrator
    held_out: dict[str, dict[str, float]]
    predictions: FloatArray
    """Out-of-fold predictions for the selection rows."""


class CalibratorSelector:
    """Fits calibrators for `method`, or a combination of `combination_inputs`, on subsets of a score table."""

    def __init__(
        self,
        score_table: ScoreTable,
        cluster_ids: IntArray,
        method: str,
        combination_inputs: Sequence[str],
        config: CalibrationConfig,
    ) -> None:
        self._score_table, self._cluster_ids, self._config = score_table, cluster_ids, config
        self._score, self._correct = get_input_matrix(score_table, [method])[:, 0], score_table.correct == 1
        self._all_scores = get_input_matrix(score_table, list(combination_inputs) or [method])
        distribution = score_table.distribution
        used = ~np.isnan(score_table.correct) & ~np.isnan(self._score)
        scalable = (
            distribution
            and method in (distribution.score_name, "raw_confidence")
            and (distribution.labels[used] >= 0).all()
        )
        self._distribution = distribution if scalable else None

    def select_calibrator(self, names: Sequence[str], rows: IntArray) -> CalibratorSelection:
        """Select the calibrator with the lowest out-of-fold Brier score, and refit it on all `rows`."""
        folds = assign_folds(self._cluster_ids[rows], self._config.seed)
        predictions = {name: self._predict_out_of_fold(name, rows, folds) for name in names}
        held_out = {
            name: self._compute_metrics(values, rows)
            for name, values in ({"raw": self._score[rows]} | predictions).items()
        }
        best = min(names, key=lambda name: held_out[name]["brier"])
        return CalibratorSelection(best, self.fit_calibrator(best, rows), held_out, predictions[best])

    def fit_calibrator(self, name: str, rows: IntArray) -> Calibrator:
        scores, correct, objective = self._score[rows], self._correct[rows], self._config.objective
        if name == "combination":
            return CombinationCalibrator.fit(self._all_scores[rows], correct)
        if name == "temperature" and self._distribution:
            return ClassTemperatureCalibrator.fit(
                self._distribution.logits[rows], self._distribution.labels[rows], objective
            )
        if name == "temperature":
            return TemperatureCalibrator.fit(scores, correct, objective)
        return PlattCalibrator.fit(scores, correct) if name == "platt" else IsotonicCalibrator.fit(scores, correct)

    def _predict_out_of_fold(self, name: str, rows: IntArray, folds: IntArray) -> FloatArray:
        def predict_fold(train: BoolArray, test: BoolArray) -> FloatArray:
            calibrator = self.fit_calibrator(name, rows[train])
            if isinstance(calibrator, CombinationCalibrator):
                return calibrator.predict(self._all_scores[rows[test]])
            return apply_calibrator(calibrator, self._score_table, self._score, rows[test])

        return cross_val_predict(predict_fold, folds)

    def _compute_metrics(self, values: FloatArray, rows: IntArray) -> dict[str, float]:
        series = LabeledScores(values, self._correct[rows], rows, len(self._correct), rows[:0])
        estimates = compute_metrics(series, MetricConfig(bins=self._config.bins, resamples=0)).estimates
        return {name: estimates[name].value for name in _REPORTED_METRICS if not np.isnan(estimates[name].value)}
