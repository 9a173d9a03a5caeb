"""Fits the early-stopping bounds.

For one threshold, backward induction gives the optimal rule: assign a penalty to a changed decision, and at each
round stop on the scores for which stopping costs less than continuing. This is solved on a grid of thresholds, each
at the lowest penalty that meets the change budget. The rules are then inverted into bounds on the final score.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import isotonic_regression

from consensus.core.errors import ConsensusError
from consensus.data.record_parser import deserialize_record
from consensus.data.score_table import ScoreTable
from consensus.policy.early_stopping import StoppingBounds
from consensus.scores.subsampling import compute_running_scores, compute_token_score, has_secondary_claims
from consensus.stats.numerics import BoolArray, FloatArray, IntArray

REPLAYABLE_METHODS = ("weighted_support", "support", "agreement", "string_agreement")
_MAX_CHANGED_FRACTION, _MARGIN = 0.018, 0.1
"""Maximum fraction of changed decisions on new rows. When fitting on n rows, it is lowered by margin / √n."""
_IMBALANCE_THRESHOLD = 0.3
"""If the minority decision's rate is below this, the change budget shrinks proportionally."""
_ROUND_FRACTIONS = np.arange(1, 10) / 10
"""The fractions of k after which sampling may stop."""
_RUN_COUNT = 6000
"""Simulated runs. Samples are exchangeable, so permuting them gives several runs per row."""
_MIN_ROWS = 200
_MIN_LOGPROB_FRACTION = 0.9
"""The fraction of rows that must have log-probabilities to enable a round before any sample."""
_QUANTILE_GRID = np.linspace(0, 1, 51)
_INITIAL_PENALTY, _PENALTY_GROWTH = 1.0, 1.25
"""The penalty for a changed decision is in multiples of the cost of k samples."""


def fit_stopping_bounds(score_table: ScoreTable, method: str, generator: np.random.Generator) -> list[StoppingBounds]:
    if method not in REPLAYABLE_METHODS:
        raise ConsensusError(
            f"--early-stop requires --method to be one of {', '.join(REPLAYABLE_METHODS)}, got {method}"
        )
    usable = np.flatnonzero(~score_table.refused & ~np.isnan(score_table.scores[method])).tolist()
    usable = [row for row in usable if not has_secondary_claims(score_table.rows[row].get("sentences"))]
    sizes = {len(score_table.rows[row].get("samples") or ()) for row in usable}
    if len(usable) < _MIN_ROWS or len(sizes) > 1 or min(sizes) < 3:
        raise ConsensusError(
            f"--early-stop requires at least {_MIN_ROWS} scored rows with one k >= 3, "
            f"got {len(usable)} rows with k in {sorted(sizes)}"
        )
    k = sizes.pop()
    counts = sorted({max(1, round(k * fraction)) for fraction in _ROUND_FRACTIONS.tolist()} - {k})
    records = {
        row: deserialize_record(score_table.rows[row]) for row in generator.permutation(usable)[:_RUN_COUNT].tolist()
    }
    with_tokens = {row: record for row, record in records.items() if not np.isnan(compute_token_score(record))}
    if len(with_tokens) >= _MIN_LOGPROB_FRACTION * len(records):
        records, counts = with_tokens, [0, *counts]
    rows = np.resize(list(records), _RUN_COUNT).tolist()
    partial_scores = np.array(
        [compute_running_scores(records[row], method, generator.permutation(k).tolist(), counts) for row in rows]
    ).T
    final = score_table.scores[method][rows]
    grid = _compute_knots(final)
    if len(grid) < 2:
        raise ConsensusError(f"--early-stop requires scores that differ, but {method} is nearly constant")
    change_budget = _MAX_CHANGED_FRACTION - _MARGIN / len(records) ** 0.5
    rules = _search_penalties(partial_scores, final >= grid[1:, None], np.array(counts) / k, change_budget)
    return [
        _build_bounds(count, scores, final, grid, rule)
        for count, scores, rule in zip(counts, partial_scores, rules, strict=True)
    ]


def _search_penalties(
    partial_scores: FloatArray, answers: BoolArray, sample_fractions: FloatArray, change_budget: float
) -> IntArray:
    """Increase the penalties until the changed decisions are within `change_budget`.

    `partial_scores` has shape (round, run), and `answers` (threshold, run). Lost and added answers each have their
    own penalty and half of the budget: if one kind dominated, the threshold would shift to compensate, and change as
    many decisions again.
    """
    minority_rate = np.minimum(answers.mean(axis=1), (~answers).mean(axis=1))
    max_changed = change_budget / 2 * np.minimum(1, minority_rate / _IMBALANCE_THRESHOLD)
    change_penalties = np.full((2, len(answers)), _INITIAL_PENALTY)
    while True:
        rules, changed = _solve_stopping_rules(partial_scores, answers, sample_fractions, change_penalties)
        if (changed <= max_changed).all():
            return rules
        change_penalties[changed > max_changed] *= _PENALTY_GROWTH


def _solve_stopping_rules(
    partial_scores: FloatArray, answers: BoolArray, sample_fractions: FloatArray, change_penalties: FloatArray
) -> tuple[IntArray, FloatArray]:
    """Return the (round, 2, threshold) ranks to abstain below and to answer from, and the fractions changed."""
    penalties = change_penalties[:, :, None] * [answers, ~answers]
    cost, answered = np.ones(answers.shape), answers
    rules = []
    for scores, fraction in zip(partial_scores[::-1], sample_fractions[::-1], strict=True):
        order = np.argsort(scores)
        cuts = np.flatnonzero(np.diff(scores[order], prepend=-1, append=2))
        stopping_cost = fraction + penalties
        # The added cost of abstaining, or answering, on all runs below each cut. Abstain on the minimum-cost prefix;
        # answer on the minimum-cost suffix, which is the complement of the maximum-cost prefix.
        added_cost = np.pad((stopping_cost - cost).take(order, axis=2).cumsum(axis=2), ((0, 0), (0, 0), (1, 0)))[
            :, :, cuts
        ]
        answer_from = cuts[added_cost[1].argmax(axis=1)]
        abstain_below = np.minimum(cuts[added_cost[0].argmin(axis=1)], answer_from)
        ranks = np.argsort(order)
        abstains, passes = ranks < abstain_below[:, None], ranks >= answer_from[:, None]
        cost, answered = np.select([abstains, passes], stopping_cost, cost), (answered | passes) & ~abstains
        rules.append([abstain_below, answer_from])
    return np.array(rules[::-1]), np.mean([answers & ~answered, answered & ~answers], axis=2)


def _build_bounds(
    count: int, partial_scores: FloatArray, final: FloatArray, grid: FloatArray, rule: Sequence[IntArray]
) -> StoppingBounds:
    """Invert one round's rules into bounds. A threshold between grid points uses the higher point's rule."""
    order = np.argsort(partial_scores)
    knots = _compute_knots(partial_scores)
    first, last = (np.searchsorted(partial_scores[order], knots, side) for side in ("left", "right"))
    abstain_below, answer_from = (isotonic_regression(ranks).x for ranks in rule)
    passed, not_failed = (np.searchsorted(cutoffs, (first + last) / 2) for cutoffs in (answer_from, abstain_below))
    low, high = np.array([0, *grid[1:]])[passed], np.array([*grid[:-1], 1])[not_failed]
    mean_final = isotonic_regression(final[order]).x
    expected = np.clip([mean_final[start:end].mean() for start, end in zip(first, last, strict=True)], low, high)
    return StoppingBounds(count, knots.tolist(), low.tolist(), expected.tolist(), high.tolist())


def _compute_knots(scores: FloatArray) -> FloatArray:
    return np.unique(np.quantile(scores, _QUANTILE_GRID, method="nearest"))
