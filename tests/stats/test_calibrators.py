import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

from consensus import ConsensusError
from consensus.data.grouping import group_rows
from consensus.stats.calibrators import (
    ClassTemperatureCalibrator,
    CombinationCalibrator,
    IsotonicCalibrator,
    PlattCalibrator,
    TemperatureCalibrator,
    assign_folds,
)

GENERATOR = np.random.default_rng(0)
LOGITS, PROBABILITIES = GENERATOR.normal(0, 2.5, 30_000), GENERATOR.random(30_000)


@pytest.mark.parametrize("objective", ["log_loss", "ece"])
def test_temperature_recovers_true_parameter(objective):
    assert TemperatureCalibrator.fit(
        expit(LOGITS), expit(LOGITS / 2.5) > PROBABILITIES, objective
    ).temperature == pytest.approx(2.5, rel=0.07)
    logits = np.random.default_rng(1).normal(0, 2, (30_000, 5))
    labels = (softmax(logits / 0.6, axis=1).cumsum(axis=1) < PROBABILITIES[:, None]).sum(axis=1)
    assert ClassTemperatureCalibrator.fit(logits, labels, objective).temperature == pytest.approx(0.6, rel=0.07)


def test_platt_matches_scikit_learn():
    correct = expit(0.4 * LOGITS - 1) > PROBABILITIES
    actual, expected = (
        PlattCalibrator.fit(expit(LOGITS), correct),
        LogisticRegression(alpha=1e-12).fit(LOGITS[:, None], correct),
    )
    assert (actual.slope, actual.offset) == pytest.approx((0.4, -1), abs=0.03)
    assert (actual.slope, actual.offset) == pytest.approx((expected.coef_[0, 0], expected.intercept_[0]), abs=1e-3)


def test_isotonic_matches_scikit_learn():
    scores = expit(LOGITS).round(1)
    correct = scores**2 > PROBABILITIES
    expected = IsotonicRegression().fit_transform(scores, correct)
    np.testing.assert_allclose(IsotonicCalibrator.fit(scores, correct).predict(scores), expected, atol=1e-3)


@pytest.mark.parametrize("kind", [TemperatureCalibrator, PlattCalibrator, IsotonicCalibrator])
@pytest.mark.parametrize("correct", [[0, 0, 1, 1], [1, 1, 1, 1], [0, 0, 0, 0]])
@pytest.mark.parametrize("scores", [[0.0, 0.1, 0.9, 1.0], [1.0] * 4])
def test_degenerate_input_yields_probabilities(kind, scores, correct):
    predicted = kind.fit(np.array(scores), np.array(correct, bool)).predict(np.array([0, 0.5, 1]))
    assert ((predicted >= 0) & (predicted <= 1)).all()


def test_combination_weights_informative_scores():
    other, noise = np.random.default_rng(2).normal(0, 1, (2, 30_000))
    combination = CombinationCalibrator.fit(
        expit(np.column_stack([LOGITS / 2, other, noise])), expit(LOGITS / 2 + 2 * other) > PROBABILITIES
    )
    assert combination.weights == pytest.approx([1, 2, 0], abs=0.08)


def test_folds_keep_clusters_together():
    folds = assign_folds(np.arange(100).repeat(3), seed=0).reshape(100, 3)
    assert (folds == folds[:, :1]).all()
    assert np.bincount(folds[:, 0]).tolist() == [20] * 5


@pytest.mark.parametrize(
    ("values", "groups"),
    [
        (["b", None, "a10", "a9"], ["a9", "a10", "b", "(blank)"]),
        ([1, 1.0, "1", 2], ["1", "2"]),
        (list(range(20)), ["0 to 4", "5 to 9", "10 to 14", "15 to 19"]),
        (["2027-01-04T10:00:00Z", "2027-01-10", "2027-01-11"], ["2027-W01", "2027-W02"]),
        (["31-Jan-2027", "2 Jun 2027"], ["2027-01", "2027-06"]),
        (["31/01/2027", "02/06/2027"], ["2027-01", "2027-06"]),
        (["1/31/2027", "6/2/2027 9:00"], ["2027-01", "2027-06"]),
    ],
)
def test_grouping_by_value_type(values, groups):
    assert list(group_rows(values, "column").rows) == groups


def test_ambiguous_dates_are_rejected():
    with pytest.raises(ConsensusError, match="day or the month first"):
        group_rows(["01/02/2027", "03/04/2027"], "day")
