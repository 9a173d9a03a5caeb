"""Array type aliases and elementwise transforms."""

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.intp]
BoolArray = NDArray[np.bool_]


def compute_logit(probabilities: FloatArray, lower_epsilon: float, upper_epsilon: float) -> FloatArray:
    """Return the logits of `probabilities`, clipped to [`lower_epsilon`, 1 - `upper_epsilon`]."""
    clipped = np.clip(probabilities, lower_epsilon, 1 - upper_epsilon)
    return np.log(clipped / (1 - clipped))


def compute_sigmoid(logits: FloatArray) -> FloatArray:
    # The tanh form underflows to 0 for very negative logits; the exp form preserves their order.
    return np.where(logits > -20, 0.5 + 0.5 * np.tanh(logits / 2), np.exp(np.minimum(logits, 0)))


def compute_log_softmax(logits: FloatArray) -> FloatArray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    normalized: FloatArray = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return normalized
