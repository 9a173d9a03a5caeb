"""Tests whether labeled rows are a random sample, and estimates the label rate by stratum if they are not."""

import numpy as np

from consensus.stats.numerics import BoolArray, FloatArray, IntArray

_SIGNIFICANCE = 0.01
_MAX_INDEPENDENT_CUTS = 100
"""For the Bonferroni correction. Adjacent cuts are so correlated that more than this many add few false positives."""


def estimate_label_rates(features: FloatArray, is_labeled: BoolArray, is_independent: BoolArray) -> FloatArray:
    """Return each row's probability of having a label: the labeled fraction of its stratum.

    Rows are split recursively at the cut of a feature that best separates the labelled from the unlabelled, for as
    long as a likelihood-ratio test rejects equal rates. Randomly labelled rows therefore stay one stratum.

    Args:
        features: [row, feature], with no NaN.
        is_labeled: Whether each row has a label.
        is_independent: The rows that the test counts, such as one for each question.
    """
    rates = np.empty(len(is_labeled))
    strata: list[IntArray] = [np.arange(len(is_labeled))] if len(is_labeled) else []
    while strata:
        rows = strata.pop()
        tested_rows = rows[is_independent[rows]]
        if split := _find_split(features[tested_rows], is_labeled[tested_rows]):
            is_above = features[rows, split[0]] >= split[1]
            strata += [rows[is_above], rows[~is_above]]
        else:
            rates[rows] = is_labeled[rows].mean()
    return rates


def _find_split(features: FloatArray, is_labeled: BoolArray) -> tuple[int, float] | None:
    """Return the feature index and the upper stratum's minimum, or None if no split is significant."""
    row_count, label_count = len(is_labeled), int(is_labeled.sum())
    if label_count in (0, row_count):
        return None
    from scipy.special import chdtrc

    best_split, best_statistic, test_count = None, 0.0, 0
    for index, values in enumerate(features.T):
        order = np.argsort(values)
        sorted_values = values[order]
        cuts = np.flatnonzero(sorted_values[1:] != sorted_values[:-1]) + 1
        labels_below = is_labeled[order].cumsum()[cuts - 1]
        statistics = 2 * (
            _compute_log_likelihood(labels_below, cuts)
            + _compute_log_likelihood(label_count - labels_below, row_count - cuts)
            - _compute_log_likelihood(np.array(label_count), np.array(row_count))
        )
        test_count += min(len(cuts), _MAX_INDEPENDENT_CUTS)
        if statistics.max(initial=0) > best_statistic:
            best_statistic = float(statistics.max())
            best_split = index, float(sorted_values[cuts[statistics.argmax()]])
    return best_split if chdtrc(1, best_statistic) * test_count < _SIGNIFICANCE else None


def _compute_log_likelihood(label_counts: IntArray, row_counts: IntArray) -> FloatArray:
    from scipy.special import xlogy

    rates = label_counts / row_counts
    log_likelihood: FloatArray = xlogy(label_counts, rates) + xlogy(row_counts - label_counts, 1 - rates)
    return log_likelihood
