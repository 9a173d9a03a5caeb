"""Selects a cut-off on a score, counts its confusion matrix, and recommends it in non-technical language."""

import math
from typing import NamedTuple

import numpy as np

from consensus.data.scaling import ScoreScaler
from consensus.data.score_table import ScoreTable
from consensus.stats.threshold_counts import SortedScores


class Cutoff(NamedTuple):
    """A threshold on a score, and its confusion matrix over the labeled rows.

    Attributes:
        score: The name of the score.
        threshold: The least confident value that is shown, in the score's original range.
        lower_is_surer: Whether `threshold` is an upper bound.
        meets_risk: Whether this is the threshold with the highest coverage within the risk limit. If every row is
            within the limit or no threshold is, it is the one with the highest balanced accuracy instead.
        shown_correct: The number of correct answers that pass the threshold.
        shown_incorrect: The number of incorrect answers that pass it.
        withheld_correct: The number of other correct answers.
        withheld_incorrect: The number of other incorrect answers. Refusals and unscored rows are withheld.
    """

    score: str
    threshold: float
    lower_is_surer: bool
    meets_risk: bool
    shown_correct: int
    shown_incorrect: int
    withheld_correct: int
    withheld_incorrect: int

    def format_condition(self) -> str:
        return f"{self.score} of at {'most' if self.lower_is_surer else 'least'} {self.threshold!r}"


def select_cutoff(score_table: ScoreTable, score: str, risk: float) -> tuple[Cutoff | None, str]:
    """Return the cut-off and a recommendation, or `(None, "")` if no labeled row has the score."""
    labeled_mask, scores = ~np.isnan(score_table.correct) & ~score_table.failed, score_table.scores[score]
    rows = labeled_mask & ~score_table.refused & ~np.isnan(scores)
    if not rows.any():
        return None, ""
    sorted_scores = SortedScores(scores[rows], score_table.correct[rows] == 1)
    shown_counts, error_counts = (counts[0].cumsum().astype(np.intp) for counts in sorted_scores.counts)
    correct_counts = shown_counts - error_counts
    within_risk = np.flatnonzero(error_counts <= (risk + 1e-12) * shown_counts).tolist()
    needs_screening = within_risk[-1:] != [len(shown_counts) - 1]
    meets_risk = needs_screening and bool(within_risk)
    separation = correct_counts * error_counts[-1] - error_counts * correct_counts[-1]  # Youden's J, unnormalized.
    index = within_risk[-1] if meets_risk else int(np.flatnonzero(separation == separation.max())[-1])
    scale = score_table.scales.get(score, ScoreScaler())
    correct_total = int(np.count_nonzero(score_table.correct[labeled_mask]))
    cutoff = Cutoff(
        score,
        _round_threshold([scale.inverse_transform(value) for value in sorted_scores.values[index : index + 2]], scale),
        scale.lower_is_surer,
        meets_risk,
        shown_correct=int(correct_counts[index]),
        shown_incorrect=int(error_counts[index]),
        withheld_correct=correct_total - int(correct_counts[index]),
        withheld_incorrect=int(labeled_mask.sum()) - correct_total - int(error_counts[index]),
    )
    subject = "these answers" if rows.sum() == labeled_mask.sum() else "the answers that have a score and do not refuse"
    opening = f"{error_counts[-1] / shown_counts[-1]:.0%} of {subject} are wrong"
    if not needs_screening:
        return cutoff, f"{opening}, which is within a limit of {risk:.0%} with no screening."
    if not meets_risk:
        return cutoff, (
            f"{opening}, and no cut-off on {score} brings that down to {risk:.0%}: have a person check them all."
        )
    return cutoff, (
        f"{opening}. Show only those with {cutoff.format_condition()}, which is "
        f"{shown_counts[index] / shown_counts[-1]:.0%} of them, and {error_counts[index] / shown_counts[index]:.0%} of "
        "what you show is wrong. `consensus calibrate` finds a cut-off that will hold on new answers."
    )


def _round_threshold(values: list[float], scale: ScoreScaler) -> float:
    """Return the shortest decimal that passes the first of `values` and not the second, if there is one."""
    sign = -1 if scale.lower_is_surer else 1
    # Rounding to 12 significant digits undoes the error of the inverse transform.
    last_shown, *first_withheld = (
        sign * float(f"{value:.12g}" if scale != ScoreScaler() else value) for value in values
    )
    for decimals in range(2, 13):
        rounded: float = math.floor(round(last_shown * 10**decimals, 6)) / 10**decimals
        if max(first_withheld, default=-math.inf) < rounded <= last_shown:
            return sign * rounded + 0.0
    return sign * last_shown
