"""Tests calibrator fits on small samples, where smoothing, clipping and regularization determine the result."""

import numpy as np
import pytest
from scipy import special
from scipy.optimize import minimize
from scipy.special import expit, logit

from consensus.stats.calibrators import (
    ClassTemperatureCalibrator,
    CombinationCalibrator,
    IsotonicCalibrator,
    PlattCalibrator,
    TemperatureCalibrator,
    compute_brier_score,
    cross_val_predict,
)
from consensus.stats.numerics import compute_log_softmax


def fit_reference_logistic(features, correct, ridge):
    """Logistic regression on Platt's targets, by a general optimiser."""
    targets = np.where(correct, (correct.sum() + 1) / (correct.sum() + 2), 1 / ((~correct).sum() + 2))

    def compute_loss(weights):
        logits = features @ weights[:-1] + weights[-1]
        likelihood = targets @ special.log_expit(logits) + (1 - targets) @ special.log_expit(-logits)
        return ridge * (weights[:-1] ** 2).sum() / 2 - likelihood

    return minimize(compute_loss, np.zeros(features.shape[1] + 1)).x


def test_log_softmax_matches_scipy():
    logits = np.array([[1000, 999, -1000], [0, -np.inf, 2.0]])
    np.testing.assert_allclose(compute_log_softmax(logits), special.log_softmax(logits, axis=1))


def test_temperature_maps_constant_score_to_accuracy():
    # Odds of 9 to 1 become 3 to 1 by a square root.
    fitted = TemperatureCalibrator.fit(np.full(4, 0.9), np.array([1, 1, 1, 0], bool))
    assert fitted.temperature == pytest.approx(2, rel=1e-4)
    assert fitted.predict(np.array([0.1, 0.5, 0.9])) == pytest.approx([0.25, 0.5, 0.75], abs=1e-4)


def test_class_temperature_maps_constant_logits_to_accuracy():
    logits = np.tile([np.log(16), 0, 0, -np.inf], (6, 1))
    fitted = ClassTemperatureCalibrator.fit(logits, np.array([0, 0, 0, 0, 1, 2]))
    assert fitted.temperature == pytest.approx(2, rel=1e-4)
    assert fitted.predict(logits[:3], np.array([0, 1, 3])) == pytest.approx([4 / 6, 1 / 6, 0], abs=1e-4)


@pytest.mark.parametrize("correct_count", [(90, 60), (50, 90)])
def test_ece_objective_reduces_ece(correct_count):
    scores = np.array([0.7, 0.95]).repeat(100)
    correct = np.concatenate([np.arange(100) < count for count in correct_count])
    logits = np.column_stack([logit(scores), np.zeros(200), np.full(200, -np.inf)])

    def compute_ece(temperature):
        gaps = (correct - expit(logit(scores) / temperature)).reshape(2, 100)
        return np.abs(gaps.mean(axis=1)).mean()

    initial = TemperatureCalibrator.fit(scores, correct).temperature
    optimal = min(map(compute_ece, np.linspace(initial / 3, initial * 3, 500)))
    assert compute_ece(initial) > optimal + 0.002
    assert compute_ece(TemperatureCalibrator.fit(scores, correct, "ece").temperature) == pytest.approx(
        optimal, abs=0.002
    )
    assert compute_ece(ClassTemperatureCalibrator.fit(logits, 1 - correct, "ece").temperature) == pytest.approx(
        optimal, abs=0.002
    )


@pytest.mark.parametrize(
    ("scores", "ends"),
    [([0, 0.04, 0.5, 1], [0.02, 0.95]), ([0, 0.5, 0.98, 1], [0.05, 0.99]), ([0, 1e-40, 0.5, 1], [5e-41, 0.95])],
)
def test_extreme_score_is_clipped(scores, ends):
    fitted = TemperatureCalibrator.fit(np.array(scores), np.array([0, 1, 0, 1], bool))
    clipped = TemperatureCalibrator(1.0, fitted.edge, fitted.top_edge).predict(np.array([0.0, 1.0]))
    assert clipped == pytest.approx(ends, rel=1e-6, abs=0)


def test_calibration_preserves_tiny_probability_ranks():
    generator = np.random.default_rng(0)
    logs = generator.uniform(-300, -30, 4000)
    probabilities = 1 / (1 + np.exp(-(logs + 160) / 40))
    scores, correct = np.exp(logs), generator.random(4000) < probabilities
    assert PlattCalibrator.fit(scores, correct).predict(scores) == pytest.approx(probabilities, abs=0.03)
    assert CombinationCalibrator.fit(scores[:, None], correct).predict(scores[:, None]) == pytest.approx(
        probabilities, abs=0.04
    )
    assert len(set(TemperatureCalibrator.fit(scores, correct).predict(scores))) == 4000


def test_platt_matches_smoothed_targets_when_separable():
    fitted = PlattCalibrator.fit(np.array([0.3] * 3 + [0.8] * 6), np.arange(9) >= 3)
    assert fitted.predict(np.array([0.3, 0.8])) == pytest.approx([1 / (3 + 2), (6 + 1) / (6 + 2)], abs=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_platt_converges_with_outlier_and_rare_class(seed):
    logits = np.append(np.random.default_rng(seed).normal(0, 0.3, 60), 20)
    correct = np.arange(61) >= 60 - seed
    fitted = PlattCalibrator.fit(expit(logits), correct)
    assert (fitted.slope, fitted.offset) == pytest.approx(fit_reference_logistic(logits[:, None], correct, 0), abs=1e-3)


@pytest.mark.parametrize("scores", [[0.5, *[0.3] * 100, 0.001], [0.5, *[0.7] * 1000, 0.999]])
def test_platt_converges_when_newton_step_overshoots(scores):
    scores, correct = np.array(scores), np.arange(len(scores)) == 0
    fitted = PlattCalibrator.fit(scores, correct)
    expected = fit_reference_logistic(logit(scores)[:, None], correct, 0)
    assert (fitted.slope, fitted.offset) == pytest.approx(expected, abs=1e-2)


def test_isotonic_matches_reference_values():
    # The blocks have 0 of 2, 2 of 5 and 3 of 3 right, and each gains half a right and half a wrong answer.
    scores = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.5, 0.6, 0.8, 0.9, 0.9])
    fitted = IsotonicCalibrator.fit(scores, np.array([0, 0, 1, 1, 0, 0, 0, 1, 1, 1], bool))
    low, middle, high = 0.5 / 3, 2.5 / 6, 3.5 / 4
    assert fitted.predict(np.array([0, 0.2, 0.3, 0.6, 0.7, 0.8, 1])) == pytest.approx(
        [low, low, middle, middle, (middle + high) / 2, high, high]
    )


def test_isotonic_is_monotonic_after_smoothing():
    # 8 of 9 and 1 of 1 become 8.5 of 10 and 1.5 of 2, which are pooled.
    fitted = IsotonicCalibrator.fit(np.array([0.5] * 9 + [0.9]), np.arange(10) > 0)
    assert fitted.predict(np.array([0.5, 0.9])) == pytest.approx([10 / 12] * 2)


def test_combination_matches_ridge_logistic_regression():
    generator = np.random.default_rng(0)
    logits = generator.normal([1, -2], [0.3, 1.5], (40, 2))
    correct = generator.random(40) < expit(logits.sum(axis=1))
    logits[:5, 0] = np.nan
    standard = np.nan_to_num((logits - np.nanmean(logits, axis=0)) / np.nanstd(logits, axis=0))
    *weights, offset = fit_reference_logistic(standard, correct, ridge=5)
    predicted = CombinationCalibrator.fit(expit(logits), correct).predict(expit(logits))
    assert predicted == pytest.approx(expit(standard @ weights + offset), abs=1e-4)


def test_combination_ignores_constant_or_missing_score():
    scores, correct = np.linspace(0.1, 0.9, 20)[:, None], np.arange(20) % 7 > 2
    padded = np.column_stack([scores, np.full(20, 0.7), np.full(20, np.nan)])
    fitted = CombinationCalibrator.fit(padded, correct)
    assert fitted.predict(padded) == pytest.approx(CombinationCalibrator.fit(scores, correct).predict(scores))
    assert np.isnan(fitted.predict(np.full((1, 3), np.nan))).all()


@pytest.mark.parametrize(("optimal", "edge"), [(0.1, 0.05), (1e-9, 0.001)])
def test_combination_clips_extreme_scores(optimal, edge):
    fitted = CombinationCalibrator.fit(np.array([[0], [optimal], [0.5], [0.8]]), np.arange(4) > 1)
    at_zero, at_edge, inside = fitted.predict(np.array([[0], [edge], [1.1 * edge]]))
    assert at_zero == at_edge < inside


def test_cross_val_predict_uses_other_folds():
    values, folds = np.array([1, 2, 4, 8, 16]), np.array([0, 1, 0, 3, 1])
    assert cross_val_predict(lambda train, test: values[train].sum(), folds).tolist() == [26, 13, 26, 23, 13]


def test_brier_matches_reference_value():
    assert compute_brier_score(np.array([0.9, 0.3]), np.array([True, False])) == pytest.approx((0.01 + 0.09) / 2)
