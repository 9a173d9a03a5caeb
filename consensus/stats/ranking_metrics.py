"""Ranking metrics: AUROC, AUPRC, PRR and risk-coverage areas. Ties are averaged over, never broken."""

import numpy as np

from consensus.stats.numerics import FloatArray
from consensus.stats.threshold_counts import ThresholdCounts


def compute_ranking_metrics(
    counts: ThresholdCounts, total_count: FloatArray, risk: float, coverage: float, max_rejection: float = 1.0
) -> dict[str, FloatArray]:
    """Return each metric per resample, NaN where undefined. `total_count` includes refused rows."""
    rows, error_counts = counts
    answered_counts, errors = counts.compute_cumulative_counts()
    total, total_errors = answered_counts[:, -1], errors[:, -1]
    total_correct = total - total_errors
    correct_counts = rows - error_counts
    risks = errors / np.maximum(answered_counts, 1)
    # Pairs in which an incorrect answer outranks a correct one; a tie counts as 0.5.
    inversions = np.vecdot(correct_counts, errors) - np.vecdot(correct_counts, error_counts) / 2
    by_label = ThresholdCounts(
        np.column_stack([total_correct, total_errors]), np.column_stack([0 * total, total_errors])
    )
    with np.errstate(invalid="ignore", divide="ignore"):
        aurc = _compute_mean_risk(counts, answered_counts, errors)
        mean_risk = aurc if max_rejection == 1 else _compute_mean_risk(counts, answered_counts, errors, max_rejection)
        return {
            "auroc": 1 - inversions / (total_correct * total_errors),
            "auprc": np.where(total_errors > 0, 1 - np.vecdot(correct_counts, risks) / total_correct, np.nan),
            "prr": _normalize_risk(mean_risk, by_label, max_rejection),
            "aurc": aurc,
            "augrc": (inversions + total_errors**2 / 2) / total**2,
            "coverage_at_risk": np.max(answered_counts, axis=1, where=risks <= risk + 1e-12, initial=0) / total_count,
            "risk_at_coverage": _compute_risk_at_coverage(counts, answered_counts, errors, coverage * total_count),
        }


def compute_risk_coverage(counts: ThresholdCounts, total_count: int) -> tuple[FloatArray, FloatArray]:
    """Return the coverage and the risk at each unique threshold."""
    answered_counts = counts.rows[0].cumsum()
    return answered_counts / total_count, counts.errors[0].cumsum() / answered_counts


def compute_rejection_ratio(
    counts: ThresholdCounts, oracle_counts: ThresholdCounts, max_rejection: float
) -> FloatArray:
    """Return the PRR for real-valued losses. `oracle_counts` has the same rows, by ascending loss."""
    answered_counts, errors = counts.compute_cumulative_counts()
    with np.errstate(invalid="ignore", divide="ignore"):
        return _normalize_risk(
            _compute_mean_risk(counts, answered_counts, errors, max_rejection), oracle_counts, max_rejection
        )


def _normalize_risk(mean_risk: FloatArray, oracle_counts: ThresholdCounts, max_rejection: float) -> FloatArray:
    """Rescale a mean risk so that a random order gives 0 and the oracle order gives 1."""
    answered_counts, errors = oracle_counts.compute_cumulative_counts()
    random_risk = errors[:, -1] / answered_counts[:, -1]
    max_improvement = random_risk - _compute_mean_risk(oracle_counts, answered_counts, errors, max_rejection)
    return np.where(max_improvement > 1e-12, (random_risk - mean_risk) / max_improvement, np.nan)


def _compute_mean_risk(
    counts: ThresholdCounts, answered_counts: FloatArray, errors: FloatArray, max_rejection: float = 1.0
) -> FloatArray:
    """Return the mean selective risk over the last `max_rejection` fraction of the rows.

    Within a tie, errors accumulate at the tie's error rate, which gives a closed form in harmonic numbers.
    """
    total = answered_counts[:, -1]
    rates = counts.errors / np.maximum(counts.rows, 1)
    table = _compute_harmonic_numbers(int(total.max()))
    if max_rejection == 1:
        counted, accrued, harmonic = total, errors[:, -1], table[answered_counts.astype(np.intp)]
    else:
        counted = np.floor(max_rejection * total)
        skipped = (total - counted)[:, None]
        clipped_counts = np.maximum(answered_counts, skipped)
        accrued = np.vecdot(rates, np.diff(clipped_counts, axis=1, prepend=skipped))
        harmonic = table[clipped_counts.astype(np.intp)] - table[skipped.astype(np.intp)]
    harmonic[:, 1:] -= harmonic[:, :-1].copy()
    rates *= -answered_counts
    rates += errors
    mean: FloatArray = (accrued + np.vecdot(rates, harmonic)) / counted
    return mean


def _compute_harmonic_numbers(max_index: int) -> FloatArray:
    terms = np.arange(max_index + 1, dtype=np.float64)
    np.reciprocal(terms[1:], out=terms[1:])
    return terms.cumsum(out=terms)


def _compute_risk_at_coverage(
    counts: ThresholdCounts, answered_counts: FloatArray, errors: FloatArray, target_count: FloatArray
) -> FloatArray:
    threshold_index = np.minimum(
        np.count_nonzero(answered_counts < target_count[:, None] - 1e-9, axis=1), answered_counts.shape[1] - 1
    )
    index = (np.arange(len(answered_counts)), threshold_index)
    surplus = answered_counts[index] - target_count
    return np.where(
        surplus > -1e-9, (errors[index] - surplus * counts.errors[index] / counts.rows[index]) / target_count, np.nan
    )
