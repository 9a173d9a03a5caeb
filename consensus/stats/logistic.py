"""L2-regularized logistic regression. scikit-learn's takes longer to import than `evaluate` takes to run."""

import numpy as np
from numpy.typing import NDArray

from consensus.stats.numerics import FloatArray, compute_sigmoid


def fit_logistic_regression(
    design: NDArray[np.floating], targets: FloatArray, penalties: FloatArray, use_lbfgs: bool = False
) -> FloatArray:
    """Return the weights that minimize the log loss plus `penalties @ weights**2 / 2`.

    `design` has shape (row, feature) and includes the intercept column. `targets` are in [0, 1]. The default solver is
    Newton's method with step halving; `use_lbfgs` is for designs too wide to form the Hessian.
    """

    def compute_objective(point: FloatArray, scale: FloatArray | float = 1.0) -> tuple[float, FloatArray]:
        weights = point * scale
        logits = (design @ weights.astype(design.dtype)).astype(float)
        gradient = design.T @ (compute_sigmoid(logits) - targets).astype(design.dtype) + penalties * weights
        return compute_log_loss(logits, targets) + penalties @ weights**2 / 2, gradient * scale

    weights = np.zeros(len(penalties))
    if use_lbfgs:
        from scipy.optimize import minimize

        # Rescaling so that all penalties are equal preconditions the problem.
        scale: FloatArray = np.where(penalties > 0, penalties, 1) ** -0.5
        result = minimize(compute_objective, weights, (scale,), "L-BFGS-B", jac=True, options={"ftol": 1e-6})
        return np.asarray(result.x * scale)
    loss, gradient = compute_objective(weights)
    for _ in range(100):
        predicted = compute_sigmoid(design @ weights)
        step = np.linalg.solve((design.T * (predicted * (1 - predicted))) @ design + np.diag(penalties), gradient)
        if gradient @ step < 1e-10 * len(targets):
            break
        while (trial := compute_objective(weights - step))[0] > loss:
            step /= 2
        weights, (loss, gradient) = weights - step, trial
    return weights


def compute_log_loss(logits: FloatArray, targets: FloatArray) -> float:
    return float((np.logaddexp(0, logits) - targets * logits).sum())
