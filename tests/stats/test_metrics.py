from itertools import permutations

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter1d
from scipy.stats import binomtest
from sklearn import metrics

from consensus import evaluate
from consensus.stats.intervals import compute_wilson_interval
from consensus.stats.ranking_metrics import compute_ranking_metrics
from consensus.stats.threshold_counts import SortedScores

scores = st.one_of(st.integers(0, 10).map(lambda n: n / 10), st.floats(0, 1))
rows = st.lists(st.tuples(scores, st.booleans()), min_size=2, max_size=40)


def compute_method_metrics(confidence, correct, **options):
    return evaluate(confidence=confidence, correct=correct, **{"resamples": 0} | options).methods["confidence"]


@given(rows)
def test_metrics_match_scikit_learn(pairs):
    confidence, correct = zip(*pairs, strict=True)
    assume(len(set(correct)) == 2)
    actual = compute_method_metrics(confidence, correct)
    assert actual["auroc"] == pytest.approx(metrics.roc_auc_score(correct, confidence))
    assert actual["auprc"] == pytest.approx(metrics.average_precision_score(correct, confidence))
    assert actual["brier"] == pytest.approx(metrics.brier_score_loss(correct, confidence))
    if all(1e-9 < value < 1 - 1e-9 for value in confidence):
        assert actual["log_loss"] == pytest.approx(metrics.log_loss(correct, confidence))
    assert sum(part.n for part in actual.raw.bins) == len(pairs)


@given(rows, st.randoms())
def test_metrics_are_invariant_to_row_order(pairs, random):
    def compute_all_metrics(pairs):
        return compute_method_metrics(*zip(*pairs, strict=True), resamples=100).to_dict()

    assert compute_all_metrics(pairs) == compute_all_metrics(random.sample(pairs, len(pairs)))


@given(st.lists(st.tuples(st.sampled_from([0.2, 0.5, 0.9]), st.booleans()), min_size=1, max_size=5))
def test_risk_coverage_areas_average_over_ties(pairs):
    count = len(pairs)
    errors = np.array(
        [np.cumsum([not ok for _, ok in sorted(order, key=lambda p: -p[0])]) for order in permutations(pairs)]
    )
    actual = compute_method_metrics(*zip(*pairs, strict=True))
    assert actual["aurc"] == pytest.approx((errors / np.arange(1, count + 1)).mean())
    assert actual["augrc"] == pytest.approx(np.trapezoid([0, *errors.mean(axis=0) / count], dx=1 / count))


@given(rows, st.data())
def test_weights_equal_repeated_rows(pairs, data):
    confidence, correct = map(np.array, zip(*pairs, strict=True))
    weights = np.array(data.draw(st.lists(st.integers(0, 3), min_size=len(pairs), max_size=len(pairs))))
    assume(weights.sum())
    levels, total = SortedScores(confidence, correct), np.array([float(weights.sum())])
    weighted = compute_ranking_metrics(
        levels.compute_weighted_counts(weights[levels.order][None] * 1.0), total, 0.3, 0.7
    )
    repeated = compute_ranking_metrics(
        SortedScores(confidence.repeat(weights), correct.repeat(weights)).counts, total, 0.3, 0.7
    )
    for name, value in repeated.items():
        np.testing.assert_allclose(weighted[name], value, atol=1e-9, err_msg=name)


def test_metrics_match_reference_values():
    actual = compute_method_metrics([1.0, 0.9, 0.7, 0.7, 0.3, 0.0], [1, 1, 1, 0, 0, 1], risk=0.25, coverage=0.5, bins=2)
    assert actual["ece"] == pytest.approx((abs(3 - 3.3) + abs(1 - 0.3)) / 6)
    assert actual["mce"] == pytest.approx(0.35)
    assert actual["ece_equal_count"] == pytest.approx((abs(2 - 1.9) + abs(2 - 1.7)) / 6)
    assert actual["coverage_at_risk"] == pytest.approx(4 / 6)
    assert actual["risk_at_coverage"] == pytest.approx(0.5 / 3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_edge_score_is_assigned_to_upper_bin(dtype):
    bins = compute_method_metrics((np.arange(11) / 10).astype(dtype), [1] * 11).raw.bins
    assert [(part.low, part.n) for part in bins] == [(n / 10, 1 + (n == 9)) for n in range(10)]


def test_smooth_ece_is_kernel_fixed_point():
    generator = np.random.default_rng(0)
    confidence = generator.random(5000)
    correct = generator.random(5000) < np.clip(confidence + 0.2 * np.sin(9 * confidence), 0, 1)
    value = compute_method_metrics(confidence, correct)["smooth_ece"]
    gaps = np.histogram(confidence, 2000, (0, 1), weights=correct - confidence)[0] / 5000
    assert np.abs(gaussian_filter1d(gaps, value * 2000, mode="reflect")).sum() == pytest.approx(value, abs=1e-3)


@pytest.mark.parametrize("shift", [0.0, 0.03, 0.15])
def test_intervals_cover_true_value(shift):
    generator = np.random.default_rng(1)
    many = generator.uniform(0.2, 1, 400_000)
    truth = {
        "ece": shift,
        "smooth_ece": shift,
        "auroc": compute_method_metrics(many, generator.random(len(many)) < many - shift)["auroc"],
    }
    covered = dict.fromkeys(truth, 0)
    for _ in range(80):
        confidence = generator.uniform(0.2, 1, 400)
        intervals = compute_method_metrics(
            confidence, generator.random(400) < confidence - shift, resamples=200
        ).to_dict()["intervals"]
        for name, value in truth.items():
            covered[name] += intervals[name][0] <= value <= intervals[name][1]
    assert all(binomtest(count, 80, 0.95, alternative="less").pvalue > 0.01 for count in covered.values()), covered


def test_calibrated_ece_is_reported():
    generator = np.random.default_rng(2)
    confidence = generator.random(300)
    observed = [compute_method_metrics(confidence, generator.random(300) < confidence) for _ in range(60)]
    assert observed[0].raw.ece_if_calibrated == pytest.approx(
        np.mean([metrics["ece"] for metrics in observed]), rel=0.1
    )


@given(st.integers(1, 200), st.floats(0, 1))
def test_wilson_interval_matches_scipy(count, proportion):
    successes = round(count * proportion)
    (low, high), expected = (
        compute_wilson_interval(successes, count),
        binomtest(successes, count).proportion_ci(method="wilson"),
    )
    assert low == pytest.approx(expected.low, abs=1e-9) if successes > 3 else low <= expected.low + 1e-9
    assert high == pytest.approx(expected.high, abs=1e-9) if count - successes > 3 else high >= expected.high - 1e-9
