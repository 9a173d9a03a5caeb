from itertools import combinations_with_replacement

import numpy as np
import pytest
from helpers import make_mock_estimator

from consensus import ConsensusError
from consensus.data.score_loader import ScoreLoader
from consensus.policy import stopping_bounds

SAMPLE_FRACTIONS = np.array([0.2, 0.5])


def generate_runs(count, thresholds, seed=0):
    """Return the means of the first 2 and 5 of 10 noisy samples, and whether the full mean reaches each threshold."""
    generator = np.random.default_rng(seed)
    samples = generator.random(count) + generator.normal(0, 0.25, (10, count))
    means = np.clip(samples.cumsum(axis=0) / np.arange(1, 11)[:, None], 0, 1)
    return means[[1, 4]], means[-1] >= np.array(thresholds)[:, None]


def simulate_rule(partial_scores, answers, rule):
    """Simulate one threshold's rule, and return the fractions of samples drawn, answers lost and answers added."""
    drawn, answered, active_mask = np.ones(len(answers)), answers.copy(), np.ones(len(answers), bool)
    for scores, fraction, (abstain_below, answer_from) in zip(partial_scores, SAMPLE_FRACTIONS, rule, strict=True):
        ordered = np.append(np.sort(scores), np.inf)
        passes = scores >= ordered[answer_from]
        stops = active_mask & (passes | (scores < ordered[abstain_below]))
        drawn[stops], answered[stops], active_mask = fraction, passes[stops], active_mask & ~stops
    return np.array([drawn.mean(), np.mean(answers & ~answered), np.mean(answered & ~answers)])


def make_score_table(sizes):
    """Build a score table in which each question has its own agreement probability."""
    generator = np.random.default_rng(0)
    samples = [np.where(generator.random(k) < generator.beta(0.5, 0.5), "Oslo", "Rome").tolist() for k in sizes]
    return score_pairs([("Oslo", row_samples) for row_samples in samples])


def score_pairs(pairs):
    records = make_mock_estimator().score(
        [{"question": "Where?", "answer": text, "samples": samples} for text, samples in pairs]
    )
    return ScoreLoader().load_table(records)


@pytest.mark.parametrize("seed", range(8))
def test_stopping_rule_minimizes_round_cost(seed):
    partial_scores, answers = generate_runs(60, [0.02, 0.3, 0.6, 0.98], seed)
    partial_scores, penalties = partial_scores.round(1), np.array([[3, 3, 6, 3], [3, 5, 2.5, 3]])
    rules, changed = stopping_bounds._solve_stopping_rules(partial_scores, answers, SAMPLE_FRACTIONS, penalties)
    for index, threshold_answers in enumerate(answers):
        weights, (first, second) = [1, *penalties[:, index]], rules[:, :, index]
        assert changed[:, index] == pytest.approx(simulate_rule(partial_scores, threshold_answers, [first, second])[1:])
        cuts = [
            combinations_with_replacement([*np.unique(np.sort(scores), return_index=True)[1], 60], 2)
            for scores in partial_scores
        ]
        for pairs, chosen, rule in (
            (cuts[0], first, lambda pair, second=second: [pair, second]),
            (cuts[1], second, lambda pair: [(0, 60), pair]),
        ):
            min_cost = min(simulate_rule(partial_scores, threshold_answers, rule(pair)) @ weights for pair in pairs)
            assert simulate_rule(partial_scores, threshold_answers, rule(chosen)) @ weights == pytest.approx(min_cost)


def test_tied_runs_get_same_decision():
    # Answering both costs 0.2 and half of an added answer, which is less than drawing all the samples.
    answers, penalties = np.array([[True, False], [False, True]]), np.array([[10, 10], [1, 1]])
    rules, changed = stopping_bounds._solve_stopping_rules(
        np.full((1, 2), 0.5), answers, SAMPLE_FRACTIONS[:1], penalties
    )
    assert not rules.any()
    assert changed.tolist() == [[0, 0], [0.5, 0.5]]


def test_lost_and_added_answers_each_meet_half_budget():
    partial_scores, answers = generate_runs(6000, [0.2, 0.4, 0.5, 0.8])
    rules = stopping_bounds._search_penalties(partial_scores, answers, SAMPLE_FRACTIONS, change_budget=0.02)
    for index, threshold_answers in enumerate(answers):
        allowed = 0.01 * min(1, threshold_answers.mean() / 0.3, (1 - threshold_answers.mean()) / 0.3)
        changed = simulate_rule(partial_scores, threshold_answers, rules[:, :, index])[1:]
        assert 0.7 * allowed < changed.max() <= allowed


def test_bounds_match_reference_values():
    # For the thresholds 0.2, 0.4, 0.6, 0.8 and 1: abstain below these ranks, and answer from these.
    rule = np.array([[0, 2, 2, 4, 4], [2, 2, 4, 4, 6]])
    partial_scores, final = np.array([1, 0.5, 0, 0, 0.5, 1]), np.array([0.9, 0.5, 0.1, 0.1, 0.5, 0.7])
    bounds = stopping_bounds._build_bounds(3, partial_scores, final, np.arange(6) / 5, rule)
    assert (bounds.samples, bounds.so_far, bounds.low, bounds.high) == (3, [0, 0.5, 1], [0, 0.4, 0.8], [0.2, 0.6, 1])
    assert bounds.expected == pytest.approx([0.1, 0.5, 0.8])


def test_bounds_reproduce_rule_ranks():
    scores = np.arange(5) / 4
    bounds = stopping_bounds._build_bounds(1, scores, scores, np.array([0, 1.0]), np.array([[2], [3]]))
    assert (bounds.low, bounds.high) == ([0, 0, 0, 1, 1], [0, 0, 1, 1, 1])


@pytest.mark.parametrize("sizes", [[3] * 199, [2] * 200, [3] * 200 + [4]])
def test_bounds_require_200_rows_and_constant_k(sizes):
    with pytest.raises(ConsensusError, match="200 scored rows"):
        stopping_bounds.fit_stopping_bounds(make_score_table(sizes), "agreement", np.random.default_rng(0))


def test_bounds_accept_two_scores_and_skip_refusals():
    pairs = [("Oslo", ["Oslo"] * 3), ("Oslo", ["Rome"] * 3)] * 100 + [("I don't know", ["Oslo"] * 4)]
    first, _ = stopping_bounds.fit_stopping_bounds(score_pairs(pairs), "agreement", np.random.default_rng(0))
    assert first.so_far == first.low == first.expected == first.high == [0, 1]


def test_bounds_require_replayable_score():
    with pytest.raises(ConsensusError, match="got discrete_entropy"):
        stopping_bounds.fit_stopping_bounds(make_score_table([3]), "discrete_entropy", np.random.default_rng(0))


def test_three_samples_stop_when_decision_is_determined():
    first, second = stopping_bounds.fit_stopping_bounds(
        make_score_table([3] * 200), "agreement", np.random.default_rng(0)
    )
    assert (first.samples, first.so_far, second.samples, second.so_far) == (1, [0, 1], 2, [0, 0.5, 1])
    assert first.low + first.high == pytest.approx([0, 1 / 3, 2 / 3, 1])
    assert second.low + second.high == pytest.approx([0, 1 / 3, 2 / 3, 1 / 3, 2 / 3, 1])


def test_ten_samples_change_few_decisions():
    rows = make_score_table([10] * 400)
    fitted = stopping_bounds.fit_stopping_bounds(rows, "agreement", np.random.default_rng(0))
    assert [bounds.samples for bounds in fitted] == list(range(1, 10))
    agrees = np.array([row["samples"] for row in rows.rows] * 30) == "Oslo"
    means = np.random.default_rng(1).permuted(agrees, axis=1).cumsum(axis=1) / np.arange(1, 11)
    changed = []
    for threshold in np.arange(1, 11) / 10:
        answered = full_decisions = means[:, -1] >= threshold
        for bounds in reversed(fitted):
            low, _, high = bounds.interpolate_bounds(means[:, bounds.samples - 1])
            answered = (answered | (low >= threshold)) & (high >= threshold)
        changed.append(np.mean(answered != full_decisions))
    # The target on 400 rows is 0.018 - 0.1 / 20, and 12,000 runs measure it with a standard error of 0.001.
    assert max(changed) == pytest.approx(0.013, abs=0.002)
