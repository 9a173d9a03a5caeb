"""Calibrators, which map a score to a probability. Each has `fit` and `predict`, and serializes to its parameters."""

from collections.abc import Callable
from typing import Self

import msgspec
import numpy as np

from consensus.stats.calibration_metrics import assign_bins
from consensus.stats.logistic import fit_logistic_regression
from consensus.stats.numerics import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_log_softmax,
    compute_logit,
    compute_sigmoid,
)

FOLD_COUNT = 5
_TEMPERATURE_BOUNDS = (1e-2, 1e2)
_COMBINATION_EPSILON = 1e-3
"""Clipping epsilon in a combination, so that one extreme score cannot dominate the others."""


class TemperatureCalibrator(msgspec.Struct, frozen=True, tag="temperature", tag_field="kind", omit_defaults=True):
    """Temperature scaling of the confidence's logit."""

    temperature: float
    edge: float
    top_edge: float | None = None

    @classmethod
    def fit(cls, scores: FloatArray, correct: BoolArray, objective: str = "log_loss") -> Self:
        edges = _compute_epsilons(scores)
        logits = compute_logit(scores, *edges)
        signed = np.where(correct, -logits, logits)

        temperature = _optimize_temperature(lambda divisor: float(np.logaddexp(0, signed / divisor).mean()))
        if objective == "ece":
            temperature = _minimize_ece(temperature, lambda divisor: compute_sigmoid(logits / divisor), correct)
        return cls(temperature, *edges)

    def predict(self, scores: FloatArray) -> FloatArray:
        return compute_sigmoid(compute_logit(scores, self.edge, self.top_edge or self.edge) / self.temperature)


class ClassTemperatureCalibrator(msgspec.Struct, frozen=True, tag="class_temperature", tag_field="kind"):
    """Temperature scaling of class logits (Guo et al. 2017). An absent class has the logit -inf."""

    temperature: float

    @classmethod
    def fit(cls, logits: FloatArray, labels: IntArray, objective: str = "log_loss") -> Self:
        rows, predicted = np.arange(len(labels)), logits.argmax(axis=1)
        temperature = _optimize_temperature(
            lambda divisor: -float(compute_log_softmax(logits / divisor)[rows, labels].mean())
        )
        if objective == "ece":
            temperature = _minimize_ece(
                temperature, lambda divisor: cls(divisor).predict(logits, predicted), predicted == labels
            )
        return cls(temperature)

    def predict(self, logits: FloatArray, classes: IntArray) -> FloatArray:
        """Return the probability of each row's predicted class."""
        return np.exp(compute_log_softmax(logits / self.temperature)[np.arange(len(classes)), classes])


class PlattCalibrator(msgspec.Struct, frozen=True, tag="platt", tag_field="kind", omit_defaults=True):
    """Platt scaling: an unregularized affine map of the confidence's logit."""

    slope: float
    offset: float
    edge: float
    top_edge: float | None = None

    @classmethod
    def fit(cls, scores: FloatArray, correct: BoolArray) -> Self:
        edges = _compute_epsilons(scores)
        [slope], offset = _fit_smoothed_logistic(compute_logit(scores, *edges)[:, None], correct, ridge=1e-9)
        return cls(slope, offset, *edges)

    def predict(self, scores: FloatArray) -> FloatArray:
        return compute_sigmoid(self.slope * compute_logit(scores, self.edge, self.top_edge or self.edge) + self.offset)


class IsotonicCalibrator(msgspec.Struct, frozen=True, tag="isotonic", tag_field="kind"):
    """Isotonic regression, with linear interpolation between knots."""

    scores: list[float]
    probabilities: list[float]

    @classmethod
    def fit(cls, scores: FloatArray, correct: BoolArray) -> Self:
        from scipy.optimize import isotonic_regression

        values, value_indices = np.unique(scores, return_inverse=True)
        rows = np.bincount(value_indices).astype(np.float64)
        correct_counts = np.bincount(value_indices, correct).astype(np.float64)
        blocks = isotonic_regression(correct_counts / rows, weights=rows).blocks
        # A pseudocount of 0.5 per class and block keeps small end blocks from predicting exactly 0 or 1.
        rows, correct_counts = (
            np.add.reduceat(rows, blocks[:-1]) + 1,
            np.add.reduceat(correct_counts, blocks[:-1]) + 0.5,
        )
        accuracies = isotonic_regression(correct_counts / rows, weights=rows).x
        knots = np.unique([blocks[:-1], blocks[1:] - 1])
        return cls(values[knots].tolist(), accuracies[np.searchsorted(blocks, knots, "right") - 1].tolist())

    def predict(self, scores: FloatArray) -> FloatArray:
        return np.interp(scores, self.scores, self.probabilities)


class CombinationCalibrator(msgspec.Struct, frozen=True, tag="combination", tag_field="kind"):
    """Logistic regression on the logits of a (row, score) matrix. A missing score is imputed with its mean."""

    weights: list[float]
    offset: float
    centres: list[float]
    edges: list[float]

    @classmethod
    def fit(cls, scores: FloatArray, correct: BoolArray) -> Self:
        edges = [_compute_combination_epsilon(column[~np.isnan(column)]) for column in scores.T]
        logits = np.ma.masked_invalid(_compute_logits(scores, edges))
        means, deviations = logits.mean(axis=0).filled(0), np.maximum(logits.std(axis=0).filled(1), 1e-6)
        # The scores are nearly collinear, so the fit is regularized.
        weights, offset = _fit_smoothed_logistic(((logits - means) / deviations).filled(0), correct, ridge=5.0)
        return cls((np.array(weights) / deviations).tolist(), offset, means.tolist(), edges)

    def predict(self, scores: FloatArray) -> FloatArray:
        centered = np.nan_to_num(_compute_logits(scores, self.edges) - self.centres)
        # Not a matrix product, whose rounding can depend on the batch and so flip a decision at the threshold.
        combined = compute_sigmoid((centered * self.weights).sum(axis=1) + self.offset)
        return np.where(np.isnan(scores).all(axis=1), np.nan, combined)


Calibrator = (
    TemperatureCalibrator | ClassTemperatureCalibrator | PlattCalibrator | IsotonicCalibrator | CombinationCalibrator
)


def assign_folds(cluster_ids: IntArray, seed: int) -> IntArray:
    """Assign each row a random fold, keeping the rows of a cluster together."""
    distinct, cluster_indices = np.unique(cluster_ids, return_inverse=True)
    return np.random.default_rng(seed).permutation(len(distinct))[cluster_indices] % FOLD_COUNT


def cross_val_predict(fit_and_predict: Callable[[BoolArray, BoolArray], FloatArray], folds: IntArray) -> FloatArray:
    """Return out-of-fold predictions."""
    predictions = np.empty(len(folds))
    for fold in np.unique(folds):
        predictions[folds == fold] = fit_and_predict(folds != fold, folds == fold)
    return predictions


def compute_brier_score(probabilities: FloatArray, correct: BoolArray) -> float:
    return float(np.mean((probabilities - correct) ** 2))


def _compute_epsilons(scores: FloatArray) -> tuple[float, float]:
    """Return the clipping epsilons at 0 and 1: half the distance to the nearest score, which keeps logits finite.

    The ends differ because floating-point sequence probabilities can be far closer to 0 than to 1.
    """
    low, high = (float(side[side > 0].min(initial=0.1)) / 2 for side in (scores, 1 - scores))
    return max(low, 1e-300), max(high, 1e-12)


def _compute_combination_epsilon(scores: FloatArray) -> float:
    """Return the clipping epsilon, which is below the default only if over 5% of the positive scores are."""
    positive = scores[scores > 0]
    low_quantile = float(np.quantile(positive, 0.05, method="higher")) if len(positive) else 1.0
    return max(min(_compute_epsilons(scores)), min(low_quantile, _COMBINATION_EPSILON))


def _compute_logits(scores: FloatArray, edges: list[float]) -> FloatArray:
    columns = zip(scores.T, edges, strict=True)
    return np.column_stack([compute_logit(column, edge, max(edge, _COMBINATION_EPSILON)) for column, edge in columns])


def _smooth_targets(correct: BoolArray) -> FloatArray:
    """Return Platt's smoothed targets, which keep the fit finite if the classes are separable or one is absent."""
    correct_count = int(correct.sum())
    return np.where(correct, (correct_count + 1) / (correct_count + 2), 1 / (len(correct) - correct_count + 2))


def _fit_smoothed_logistic(features: FloatArray, correct: BoolArray, ridge: float) -> tuple[list[float], float]:
    design, penalties = np.column_stack([features, np.ones(len(features))]), [ridge] * features.shape[1] + [1e-9]
    weights = fit_logistic_regression(design, _smooth_targets(correct), np.array(penalties))
    return weights[:-1].tolist(), float(weights[-1])


def _optimize_temperature(loss: Callable[[float], float]) -> float:
    """Minimize `loss` by a bounded search over the log temperature."""
    from scipy.optimize import minimize_scalar

    return float(
        np.exp(minimize_scalar(lambda x: loss(np.exp(x)), bounds=np.log(_TEMPERATURE_BOUNDS), method="bounded").x)
    )


def _minimize_ece(initial_temperature: float, predict: Callable[[float], FloatArray], correct: BoolArray) -> float:
    """Grid-search the ECE near the log-loss optimum. Far from it, a near-constant score can have zero ECE."""

    def compute_ece(temperature: float) -> float:
        probabilities = predict(temperature)
        return float(np.abs(np.bincount(assign_bins(probabilities, 15), correct - probabilities)).sum())

    return float(min(initial_temperature * np.geomspace(1 / 3, 3, 81), key=compute_ece))
