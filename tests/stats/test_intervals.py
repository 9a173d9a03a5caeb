import numpy as np
import pytest
from scipy.stats import binom

from consensus.stats.calibration_metrics import CalibrationGaps, compute_l1_norm
from consensus.stats.intervals import (
    Estimate,
    compute_wilson_interval,
    from_gaps,
    from_resamples,
    generate_resample_weights,
)

UNIFORM_ERRORS = np.linspace(-1, 1, 1001).repeat(2)
"""The middle 95% of these run from -0.95 to 0.95, and their standard deviation is 0.578."""


def test_interval_covers_even_and_odd_resamples():
    resampled = np.random.default_rng(0).exponential(size=500)
    ends = [np.percentile(half, [2.5, 97.5]) for half in (resampled[::2], resampled[1::2])]
    assert from_resamples(1.0, resampled).interval() == pytest.approx((np.min(ends), np.max(ends)))


def test_interval_contains_estimate():
    assert from_resamples(3.0, UNIFORM_ERRORS).interval() == pytest.approx((-0.95, 3))
    assert from_resamples(-3.0, UNIFORM_ERRORS).interval() == pytest.approx((-3, 0.95))


def test_interval_covers_all_scenarios():
    assert Estimate(10.0, np.array([UNIFORM_ERRORS + 0.5, UNIFORM_ERRORS - 0.25])).interval() == pytest.approx(
        (10 - 1.45, 10 + 1.2)
    )


def test_interval_requires_defined_resamples():
    def compute_interval_with_nans(count):
        return Estimate(0.0, np.array([[*UNIFORM_ERRORS, *[np.nan] * count], [*UNIFORM_ERRORS, *[9] * count]]))

    assert compute_interval_with_nans(2002).interval() == pytest.approx((-0.95, 0.95))
    assert compute_interval_with_nans(2004).interval() is None
    assert Estimate(np.nan, UNIFORM_ERRORS[None]).interval() is None
    assert Estimate(0.5).interval() is None


def test_difference_is_paired_by_resample():
    difference = from_resamples(5.0, 5 + 3 * UNIFORM_ERRORS).subtract_paired(
        from_resamples(1.0, 1 + 2 * UNIFORM_ERRORS), 10**9
    )
    assert (difference.value, *difference.interval()) == pytest.approx((4, 4 - 0.95, 4 + 0.95))


def test_difference_covers_all_scenario_pairs():
    both = Estimate(5.0, np.array([UNIFORM_ERRORS, 3 * UNIFORM_ERRORS]))
    assert both.subtract_paired(both, 10**9).interval() == pytest.approx((-1.9, 1.9))


def test_difference_interval_requires_both_operands():
    assert Estimate(5.0).subtract_paired(from_resamples(1.0, UNIFORM_ERRORS), 50) == Estimate(4.0)
    assert from_resamples(1.0, UNIFORM_ERRORS).subtract_paired(Estimate(5.0), 50) == Estimate(-4.0)


@pytest.mark.parametrize(("gap", "lower_margin"), [(1.8, 0.95), (-1.8, 0.95), (1.7, 0.975), (0.1, 0.975)])
def test_insignificant_gap_interval_includes_zero(gap, lower_margin):
    # If the true gap is 0 the error is |noise|, whose 97.5th percentile is 0.975.
    estimate = from_gaps(CalibrationGaps(np.array([[gap]]), compute_l1_norm), gap + UNIFORM_ERRORS[:, None])
    assert estimate.value == abs(gap)
    assert estimate.interval() == pytest.approx((abs(gap) - lower_margin, abs(gap) + 0.95), abs=2e-3)


@pytest.mark.parametrize("gap", [0.1, 5.0])
def test_upward_bias_shifts_interval_down(gap):
    estimate = from_gaps(CalibrationGaps(np.array([[gap]]), compute_l1_norm), gap + (1 + UNIFORM_ERRORS[:, None]))
    assert estimate.interval() == pytest.approx((gap - 1.95, gap))


@pytest.mark.parametrize(("cluster_ids", "resamples"), [(1, 5), (7, 100), (30_000, 7), (250_000, 3)])
def test_resample_weights_sum_to_cluster_count(cluster_ids, resamples):
    weights = np.concatenate(list(generate_resample_weights(cluster_ids, resamples, seed=0)))
    assert weights.shape == (resamples, cluster_ids)
    assert (weights.sum(axis=1) == cluster_ids).all()


def test_resample_weights_are_binomial():
    weights = np.concatenate(list(generate_resample_weights(4, 20_000, seed=0))).astype(int)
    for unit in weights.T:
        assert np.bincount(unit) / 20_000 == pytest.approx(binom.pmf(range(5), 4, 0.25), abs=0.01)


def test_wilson_interval_is_within_unit_range():
    assert all(
        compute_wilson_interval(0, rows)[0] >= 0 and compute_wilson_interval(rows, rows)[1] <= 1
        for rows in range(1, 200)
    )


def test_difference_has_small_sample_correction():
    assert from_resamples(0.0, UNIFORM_ERRORS).subtract_paired(
        from_resamples(0.0, 0 * UNIFORM_ERRORS), 8
    ).interval() == pytest.approx((-1.425, 1.425))


def test_unpaired_difference_uses_interval_extremes():
    difference = from_resamples(5.0, 5 + UNIFORM_ERRORS).subtract_unpaired(from_resamples(1.0, 1 + UNIFORM_ERRORS))
    assert difference.interval() == pytest.approx((4 - 1.9, 4 + 1.9))


@pytest.mark.parametrize("rows", [20, 50, 300])
def test_wilson_interval_covers_rare_proportion(rows):
    intervals = np.array([compute_wilson_interval(successes, rows) for successes in range(rows + 1)])
    for proportion in np.linspace(0.05, 4, 80) / rows:
        is_covered = (intervals[:, 0] <= proportion) & (proportion <= intervals[:, 1])
        assert binom.pmf(range(rows + 1), rows, proportion) @ is_covered > 0.92
