import numpy as np
import pytest
from scipy.stats import binom

from consensus.policy.thresholds import (
    certify_threshold,
    compute_min_labels,
    estimate_required_labels,
    select_coverage_threshold,
    select_min_cost_threshold,
)

EMPTY_SAMPLE = np.array([]), np.array([], bool)


def make_tied_scores(*counts):
    """Build scores and labels from (row count, error count) pairs at the scores 0.9, 0.8 and so on."""
    scores = np.repeat([(9 - level) / 10 for level in range(len(counts))], [rows for rows, _ in counts])
    return scores, np.concatenate([np.arange(rows) >= error_count for rows, error_count in counts])


def compute_max_errors(rows, delta, risk=0.1):
    """Return the largest error count that passes the exact binomial test."""
    return int((binom.cdf(np.arange(rows), rows, risk) <= delta).sum()) - 1


@pytest.mark.parametrize(("risk", "delta"), [(0.01, 0.05), (0.1, 0.1), (0.3, 0.001), (0.9, 0.5)])
def test_min_labels_matches_binomial_test(risk, delta):
    count = compute_min_labels(risk, delta)
    assert (1 - risk) ** count <= delta < (1 - risk) ** (count - 1)


@pytest.mark.parametrize("rows", [30, 50, 200, 1000])
def test_single_threshold_uses_full_delta(rows):
    error_count = compute_max_errors(rows, 0.05)
    assert certify_threshold(*make_tied_scores((rows, error_count)), 0.1, 0.05) == 0.9
    assert certify_threshold(*make_tied_scores((rows, error_count + 1)), 0.1, 0.05) is None


# At a risk of 0.1, zero errors pass at a level of 0.06 / 6 from 44 rows on. Of 44 * 64 rows, the six starts are
# then at 44, 88, 176, 352, 704 and 1,408.
ROWS = 44 * 64


@pytest.mark.parametrize(("rows", "starts"), [(44, 1), (87, 1), (88, 2), (351, 3), (352, 4), (1407, 5), (1408, 6)])
def test_top_threshold_accumulates_start_alphas(rows, starts):
    error_count, rest = compute_max_errors(rows, 0.01 * starts), (ROWS - rows, ROWS - rows)
    assert certify_threshold(*make_tied_scores((rows, error_count), rest), 0.1, 0.06) == 0.9
    assert certify_threshold(*make_tied_scores((rows, error_count + 1), rest), 0.1, 0.06) is None


def test_alpha_transfers_only_on_pass():
    whole, sixth = compute_max_errors(ROWS, 0.06), compute_max_errors(ROWS, 0.01)
    assert certify_threshold(*make_tied_scores((1000, 0), (ROWS - 1000, whole)), 0.1, 0.06) == 0.8
    assert certify_threshold(*make_tied_scores((1000, 0), (ROWS - 1000, whole + 1)), 0.1, 0.06) == 0.9
    assert certify_threshold(*make_tied_scores((1000, 100), (ROWS - 1000, sixth - 100)), 0.1, 0.06) == 0.8
    assert certify_threshold(*make_tied_scores((1000, 100), (ROWS - 1000, sixth - 99)), 0.1, 0.06) is None


def test_start_count_grows_with_log_row_count():
    for rows in range(45, 160):
        starts = sum(44 * 2 ** (third / 3) <= rows for third in range(6))
        for error_count in range(2, 10):  # The highest threshold fails, which forfeits its significance level.
            passes = binom.cdf(error_count, rows, 0.1) <= 0.06 * (starts - 1) / starts
            assert certify_threshold(*make_tied_scores((44, error_count), (rows - 44, 0)), 0.1, 0.06) == (
                0.8 if passes else None
            )


def test_failure_between_candidates_is_ignored():
    # Candidates are 28.16 rows apart from the 44th on, so two of them are the 2,016th and the 2,044th.
    error_count = compute_max_errors(2020, 0.06) + 1
    assert error_count <= compute_max_errors(2044, 0.06)
    correct = np.ones(ROWS, bool)
    correct[2020 - error_count : 2020] = False
    assert certify_threshold(np.linspace(1, 0, ROWS), correct, 0.1, 0.06) == 0


def test_failure_after_last_start_ends_sequence():
    assert certify_threshold(*make_tied_scores((1500, 0), (200, 200), (ROWS - 1700, 0)), 0.1, 0.06) == 0.9


@pytest.mark.parametrize("rows", [60, 100, 3000])
def test_perfect_ranking_is_certified_within_grid_spacing(rows):
    scores, right = np.linspace(1, 0, rows), rows * 9 // 10
    best = max(
        answered_count
        for answered_count in range(right, rows + 1)
        if binom.cdf(answered_count - right, answered_count, 0.1) <= 0.05
    )
    answered = (scores >= certify_threshold(scores, np.arange(rows) < right, 0.1, 0.05)).sum()
    assert best - max(1, rows / 100) < answered <= best
    assert certify_threshold(scores, np.ones(rows, bool), 0.1, 0.05) == 0


def test_required_labels_with_zero_errors():
    assert (
        estimate_required_labels(*EMPTY_SAMPLE, 0.05, 0.05)
        == estimate_required_labels(*make_tied_scores((10, 0)), 0.05, 0.05)
        == 59
    )
    assert estimate_required_labels(*make_tied_scores((70, 0)), 0.05, 0.05) == 71


@pytest.mark.parametrize(("rows", "error_count"), [(15, 1), (100, 3), (100, 5), (100, 9), (400, 30)])
def test_required_labels_approximate_minimum(rows, error_count):
    sizes = np.arange(rows, 300 * rows)
    passes = binom.cdf(np.ceil(sizes * error_count / rows), sizes, 0.1) <= 0.06 / 6
    min_size, max_size = sizes[passes][0], sizes[~passes][-1]
    assert (
        0.95 * min_size
        <= estimate_required_labels(*make_tied_scores((rows, error_count)), 0.1, 0.06)
        <= 1.15 * max_size
    )


def test_required_labels_ignore_small_top_subset():
    assert estimate_required_labels(*make_tied_scores((19, 0), (81, 40)), 0.1, 0.06) is None
    # A fifth of the rows must be at least 44.
    assert estimate_required_labels(*make_tied_scores((20, 0), (80, 40)), 0.1, 0.06) == pytest.approx(5 * 44, rel=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_min_cost_threshold_matches_brute_force(seed):
    generator = np.random.default_rng(seed)
    scores = generator.integers(0, 21, 100) / 20
    correct = generator.random(100) < scores

    def compute_cost(threshold):
        return 7 * ((scores >= threshold) & ~correct).sum() + 3 * (scores < threshold).sum()

    assert compute_cost(select_min_cost_threshold(scores, correct, 7, 3)) == min(map(compute_cost, scores))


def test_min_cost_threshold_is_none_without_savings():
    assert select_min_cost_threshold(*make_tied_scores((4, 1)), 4, 1) is None
    assert select_min_cost_threshold(*make_tied_scores((4, 1)), 3.9, 1) == 0.9
    assert select_min_cost_threshold(*EMPTY_SAMPLE, 4, 1) is None


@pytest.mark.parametrize(
    ("coverage", "total_count", "answered"), [(0.28, 25, 7), (0.29, 25, 8), (0.01, 25, 1), (0.2, 50, 10), (0.9, 50, 25)]
)
def test_coverage_threshold_answers_minimum_rows(coverage, total_count, answered):
    scores = np.random.default_rng(0).random(25)
    assert (scores >= select_coverage_threshold(scores, coverage, total_count)).sum() == answered


def test_coverage_threshold_is_none_for_empty_input():
    assert select_coverage_threshold(np.array([]), 0.5, 10) is None
