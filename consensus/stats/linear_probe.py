"""Linear probe: logistic regression with many more features than rows."""

from typing import Any, NamedTuple

import numpy as np

from consensus.stats.calibrators import cross_val_predict
from consensus.stats.logistic import compute_log_loss, fit_logistic_regression
from consensus.stats.numerics import FloatArray, IntArray, compute_sigmoid

_PENALTY_GRID = (0.03, 0.1, 0.3, 1.0, 3.0)
"""Candidate L2 penalties for the hidden-state features, as multiples of the feature count."""
_INFORMATIVE_PENALTY = 3.0


class LinearProbe(NamedTuple):
    weights: FloatArray
    offset: float
    held_out: FloatArray
    """Out-of-fold predictions."""


def fit_probe(features: Any, targets: FloatArray, folds: IntArray, informative_count: int) -> LinearProbe:
    """Fit a probe with a cross-validated penalty. The first `informative_count` features get a small fixed one."""
    means, deviations = features.mean(axis=0), np.maximum(features.std(axis=0), 1e-6)
    design = np.column_stack([(features - means) / deviations, np.ones(len(features), means.dtype)])

    def fit_weights(rows: Any, ridge: float) -> FloatArray:
        penalties = np.where(np.arange(len(means)) < informative_count, _INFORMATIVE_PENALTY, ridge * len(means))
        return fit_logistic_regression(design[rows], targets[rows], np.append(penalties, 0), use_lbfgs=True)

    def predict_out_of_fold(ridge: float) -> FloatArray:
        return cross_val_predict(lambda train, test: design[test] @ fit_weights(train, ridge), folds)

    logits = {ridge: predict_out_of_fold(ridge) for ridge in _PENALTY_GRID}
    best = min(_PENALTY_GRID, key=lambda ridge: compute_log_loss(logits[ridge], targets))
    weights, [offset] = np.split(fit_weights(slice(None), best), [-1])
    return LinearProbe(
        weights / deviations, float(offset - weights / deviations @ means), compute_sigmoid(logits[best])
    )
