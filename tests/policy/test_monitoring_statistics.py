import numpy as np
import pytest
from scipy.stats import binomtest, fisher_exact, ks_2samp, kstwobign

from consensus import ConsensusError, calibrate, monitor


def make_rows(count, score, error_count=0, **columns):
    return [{"confidence": score, "correct": n >= error_count} | columns for n in range(count)]


def make_unlabeled_rows(scores, **columns):
    return [{"confidence": score, "correct": None} | columns for score in scores]


def fit_fixed_threshold_policy(data, **options):
    return calibrate(data, threshold=0.5, calibrator="isotonic", **options)


@pytest.fixture(scope="module")
def policy():
    """It answers 60 of 100 rows, and 6 of those are wrong."""
    return fit_fixed_threshold_policy(make_rows(60, 0.9, error_count=6) + make_rows(40, 0.2, error_count=30))


def test_slice_statistics_match_scipy(policy):
    monitoring_result = monitor(
        make_rows(20, 0.9, error_count=5) + make_unlabeled_rows([0.9] * 4) + make_rows(56, 0.2, error_count=9), policy
    )
    [statistics] = monitoring_result.slices
    assert (statistics.n, statistics.labelled) == (80, 20)
    assert (statistics.coverage, statistics.expected_coverage, statistics.risk, statistics.drift) == pytest.approx(
        (0.3, 0.6, 0.25, 0.3)
    )
    assert statistics.risk_interval == pytest.approx(tuple(binomtest(5, 20).proportion_ci(method="wilson")))
    assert statistics.p_values == pytest.approx(
        {
            "risk": fisher_exact([[5, 15], [6, 54]], alternative="greater").pvalue,
            "coverage": fisher_exact([[24, 56], [60, 40]]).pvalue,
            "drift": kstwobign.sf(0.3 / np.sqrt(1 / 80 + 1 / 100)),
        }
    )
    low, high = statistics.risk_interval
    assert f"all rows 80 30.0% 60.0% 20 25.0% [{low:.1%}, {high:.1%}] 0.300 coverage, drift" in " ".join(
        repr(monitoring_result).split()
    )
    assert "limit" not in repr(monitoring_result)
    assert "name" not in monitoring_result.to_dict()


@pytest.mark.parametrize("error_count", [0, 1, 7])
def test_guarantee_uses_binomial_test(error_count):
    monitoring_result = monitor(
        make_rows(30, 0.9, error_count), calibrate(make_rows(60, 0.9), max_risk=0.1, calibrator="isotonic")
    )
    assert monitoring_result.slices[0].p_values["risk"] == pytest.approx(
        binomtest(error_count, 30, 0.1, alternative="greater").pvalue
    )
    assert "limit of 10.0%" in repr(monitoring_result)


def test_risk_test_is_skipped_without_labels():
    [statistics] = monitor(
        make_unlabeled_rows([0.9] * 5), calibrate(make_rows(60, 0.9), max_risk=0.1, calibrator="isotonic")
    ).slices
    assert statistics.p_values == {"coverage": 1, "drift": 1}


def test_alpha_is_bonferroni_corrected(policy):
    degraded_rows = make_rows(30, 0.9, error_count=9) + make_rows(20, 0.2)
    p_value = fisher_exact([[9, 21], [6, 54]], alternative="greater").pvalue
    assert monitor(degraded_rows, policy, alpha=3.01 * p_value).alarms == ["risk in all rows"]
    assert monitor(degraded_rows, policy, alpha=2.99 * p_value).alarms == []


@pytest.mark.parametrize(("answered", "tested"), [(56, False), (64, False), (54, True), (66, True)])
def test_small_shift_raises_no_alarm(policy, answered, tested):
    [statistics] = monitor(make_rows(answered, 0.9) + make_rows(100 - answered, 0.2), policy).slices
    assert (statistics.p_values["coverage"] < 1, statistics.p_values["drift"] < 1) == (tested, tested)


@pytest.mark.parametrize(("count", "tolerance"), [(50, 0), (200, 0), (3000, 1 / 400)])
def test_drift_approximates_ks_distance(count, tolerance):
    generator = np.random.default_rng(0)
    before, after = generator.random(count), generator.random(150) ** 1.5
    [statistics] = monitor(
        make_unlabeled_rows(after), fit_fixed_threshold_policy([row for score in before for row in make_rows(1, score)])
    ).slices
    assert statistics.drift == pytest.approx(ks_2samp(before, after).statistic, abs=tolerance + 1e-12)
    assert statistics.p_values["drift"] == pytest.approx(
        kstwobign.sf((statistics.drift - tolerance) / np.sqrt(1 / count + 1 / 150))
    )


def test_drift_test_allows_for_quantile_error():
    policy = fit_fixed_threshold_policy(make_rows(300, 0.9, team="a") + make_rows(100, 0.2, team="b"), by="team")
    p_values = monitor(make_rows(50, 0.9, team="a") + make_rows(50, 0.2, team="b"), policy).slices[0].p_values
    assert p_values["drift"] == pytest.approx(kstwobign.sf((0.25 - 1 / 400) / np.sqrt(1 / 400 + 1 / 100)))


def test_missing_score_ranks_lowest():
    policy = fit_fixed_threshold_policy(make_rows(30, 0.0) + make_rows(30, 0.9) + make_rows(20, None))
    assert monitor(make_unlabeled_rows([0.0] * 3 + [0.9] * 3 + [None] * 2), policy).slices[0].drift == 0
    assert monitor(make_unlabeled_rows([0.0] * 5 + [0.9] * 3), policy).slices[0].drift == 0.25


def test_slices_use_matching_reference():
    policy = fit_fixed_threshold_policy(make_rows(30, 0.9, team="a") + make_rows(10, 0.2, team="b"), by="team")
    new = make_rows(30, 0.9, team="a", topic="x", day="2027-01-05") + make_rows(
        29, 0.2, team="b", topic="x", day="2027-01-05"
    )
    monitoring_result = monitor(
        new + make_rows(1, 0.9, team="c", topic="x", day="2027-01-05"), policy, by=["team", "topic", "day"]
    )
    assert [
        (statistics.name, statistics.expected_coverage, statistics.drift) for statistics in monitoring_result.slices
    ] == [
        ("all rows", 0.75, pytest.approx(29 / 60 - 1 / 4)),
        ("team a", 1, 0),
        ("team b", 0, 0),
        ("team c (unseen)", None, None),
        ("topic x", None, None),
        ("day 2027-W01", 0.75, pytest.approx(29 / 60 - 1 / 4)),
    ]
    assert "team b (small)" in repr(monitoring_result)
    assert "team a (small)" not in repr(monitoring_result)


@pytest.mark.parametrize("alpha", [0, 1])
def test_out_of_range_alpha_is_rejected(policy, alpha):
    with pytest.raises(ConsensusError, match="alpha"):
        monitor(make_rows(5, 0.9), policy, alpha=alpha)


def test_missing_policy_score_is_rejected(policy):
    with pytest.raises(ConsensusError, match="lacks the policy's score"):
        monitor(make_rows(5, None), policy)
