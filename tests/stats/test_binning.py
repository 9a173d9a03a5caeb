import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import brentq
from scipy.stats import rankdata
from sklearn import metrics

from consensus.stats.calibration_metrics import Binning, assign_bins
from consensus.stats.threshold_counts import SortedScores


def generate_scores(count, seed=0):
    generator = np.random.default_rng(seed)
    scores = generator.integers(1, 40, count) / 40
    return scores, generator.random(count) < 0.5


def compute_binned_metrics(scores, correct, bins=10, weights=None):
    levels = SortedScores(np.array(scores, float), np.array(correct, bool))
    counts = (
        levels.counts if weights is None else levels.compute_weighted_counts(np.array(weights, float)[:, levels.order])
    )
    losses, gaps = Binning(levels, bins).compute_metrics(counts)
    return losses | {name: gap.norm(gap.values) for name, gap in gaps.items()}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("bins", [10, 100, 1000])
def test_bins_are_left_closed(bins, dtype):
    edges = (np.arange(bins + 1) / bins).astype(dtype).astype(float)
    assert assign_bins(edges, bins).tolist() == [*range(bins), bins - 1]
    assert assign_bins(edges[1:] - 1e-6, bins).tolist() == [*range(bins)]


def test_weighted_counts_match_weighted_rows():
    scores, correct = generate_scores(30)
    weights = np.random.default_rng(1).poisson(0.7, (8, 30))
    actual, cell = compute_binned_metrics(scores, correct, weights=weights), (scores * 40).round().astype(int) // 4
    for index, drawn in enumerate(weights):
        gaps, rows = np.abs(np.bincount(cell, drawn * (correct - scores))), np.bincount(cell, drawn)
        assert actual["ece"][index] == pytest.approx(gaps.sum() / drawn.sum())
        assert actual["mce"][index] == pytest.approx(max(gaps[rows > 0] / rows[rows > 0]))
        assert actual["brier"][index] == pytest.approx(metrics.brier_score_loss(correct, scores, sample_weight=drawn))
        assert actual["log_loss"][index] == pytest.approx(metrics.log_loss(correct, scores, sample_weight=drawn))


@pytest.mark.parametrize(("count", "bins"), [(3, 10), (20, 3), (60, 7), (200, 15)])
def test_equal_count_bins_assign_ties_by_middle_rank(count, bins):
    scores, correct = generate_scores(count)
    cell = ((rankdata(-scores) - 0.5) * bins // count).astype(int)
    expected = np.abs(np.bincount(cell, correct - scores)).sum() / count
    assert compute_binned_metrics(scores, correct, bins)["ece_equal_count"] == pytest.approx([expected])


def test_log_loss_is_finite_for_confident_error():
    for score, correct in ((0, True), (1, False)):
        actual = compute_binned_metrics([score], [correct])
        assert actual["log_loss"] == pytest.approx([15 * np.log(10)])
        assert [actual[name][0] for name in ("brier", "ece", "mce", "smooth_ece")] == pytest.approx([1] * 4)


@pytest.mark.parametrize(("oscillation", "basis"), [(0.1, 12), (0.3, 3), (1.0, 1)])
def test_smooth_ece_matches_root_finder(oscillation, basis):
    scores = (np.arange(128) + 0.5).repeat(100) / 128
    correct = np.tile(np.arange(100) / 100, 128) < scores + oscillation * np.sin(2 * np.pi * basis * scores)
    gaps = (correct - scores).reshape(128, 100).sum(axis=1) / len(scores)
    root = brentq(lambda width: np.abs(gaussian_filter1d(gaps, width * 128, truncate=8)).sum() - width, 1e-3, 1)
    assert compute_binned_metrics(scores, correct)["smooth_ece"] == pytest.approx([root], abs=2e-4)
