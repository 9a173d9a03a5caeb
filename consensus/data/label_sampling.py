"""Estimate how the labeled rows of a file were selected: at random, by score, or by correctness."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np

from consensus.data.score_table import ScoreTable, assign_cluster_ids
from consensus.stats.numerics import BoolArray, FloatArray, IntArray
from consensus.stats.stratification import estimate_label_rates

_MAX_AUDIT_FRACTION = 0.2
"""Single-class labels are accepted as a random audit only below this fraction of the rows."""
_SHIFT_SIGNIFICANCE = 0.1
"""Set high: a false positive only prompts the user about blank labels, but a false negative voids the guarantee."""
_MAX_NEGATIVE_FRACTION = 0.02
"""Maximum fraction of negative labels in a file whose incorrect rows are considered to have been left blank."""


@dataclass(frozen=True)
class LabelSampling:
    """Label selection probabilities for the scored rows of a file or group."""

    scores: FloatArray
    correct: FloatArray
    rates: FloatArray
    """Each row's probability of being labeled. All are equal if the labels are consistent with random sampling."""

    @classmethod
    def estimate(cls, score_table: ScoreTable, rows: IntArray, scores: FloatArray) -> Self:
        """Estimate label rates of `rows` from every score and any earlier decision. `scores` is the score in use."""
        correct = score_table.correct[rows]
        is_labeled = ~np.isnan(correct)
        if is_labeled.all() or not is_labeled.any():
            return cls(scores[rows], correct, is_labeled.astype(np.float64))
        selected = score_table.select_rows(rows)
        features = list(selected.scores.values())
        if score_table.has_records:
            features += [
                np.array([row.get("decision") == decision for row in selected.rows], np.float64)
                for decision in ("answer", "abstain")
            ]
        # Rows of one question may be labeled together, so the test uses one of them, chosen independently of labels.
        [cluster_ids], _ = assign_cluster_ids([selected])
        order = np.random.default_rng(0).permutation(len(rows))
        is_independent = np.zeros(len(rows), np.bool_)
        is_independent[order[np.unique(cluster_ids[order], return_index=True)[1]]] = True
        rates = estimate_label_rates(np.nan_to_num(np.column_stack(features), nan=-np.inf), is_labeled, is_independent)
        return cls(scores[rows], correct, rates)

    @property
    def is_labeled(self) -> BoolArray:
        return ~np.isnan(self.correct)

    @property
    def is_random(self) -> bool:
        return not len(self.rates) or bool(self.rates.min() == self.rates.max())

    def describe_rates(self) -> str:
        low, high = (self.scores[self.rates == rate] for rate in (self.rates.min(), self.rates.max()))
        return (
            f"the labelled rows are not a random sample: {self.rates.max():.0%} of {len(high):,} rows with a mean "
            f"score of {high.mean():.2f} have a label, but {self.rates.min():.0%} of {len(low):,} rows with a mean "
            f"score of {low.mean():.2f}"
        )

    def sample_min_thresholds(self, generator: np.random.Generator) -> FloatArray:
        """Subsample the labels for each threshold, and return the minimum threshold at which each row is retained.

        For each threshold, the labels of the answered rows are thinned to the lowest label rate among those rows, which
        makes them a uniform random sample. Sparse labels at low scores therefore do not affect a high threshold.
        """
        if self.is_random:
            return np.full(len(self.scores), -np.inf)
        order = np.argsort(self.scores)
        thresholds, first_indices = np.unique(self.scores[order], return_index=True)
        min_rates = np.minimum.accumulate(self.rates[order][::-1])[::-1][first_indices]
        indices = np.searchsorted(min_rates, generator.random(len(self.rates)) * self.rates, "right")
        min_thresholds: FloatArray = np.append(-np.inf, np.nextafter(thresholds, np.inf))[indices]
        return min_thresholds

    def is_selected_by_correctness(self) -> bool:
        """Return whether the label rate increases with the score, as accuracy would, and almost no label is 0."""
        scores, rates = self.scores[self.is_labeled], self.rates[self.is_labeled]
        if len(set(rates.tolist())) < 2 or scores[rates == rates.max()].mean() <= scores[rates == rates.min()].mean():
            return False
        return bool(np.average(self.correct[self.is_labeled] == 0, weights=1 / rates) <= _MAX_NEGATIVE_FRACTION)

    def may_omit_one_class(self) -> bool:
        """Return whether all labels have one value and the blanks plausibly represent the other class."""
        labels = self.correct[self.is_labeled]
        if len(labels) in (0, len(self.correct)) or labels.min() != labels.max():
            return False
        if len(labels) >= _MAX_AUDIT_FRACTION * len(self.correct):
            return True
        # One-sided rank-sum test: if only correct rows were labeled, they would score higher than the blank rows.
        sorted_scores = np.sort(self.scores)
        ranks = np.searchsorted(sorted_scores, self.scores) + np.searchsorted(sorted_scores, self.scores, "right")
        shift = (ranks[self.is_labeled].mean() - ranks.mean()) * (1 if labels[0] else -1)
        error = ranks.std() * np.sqrt(1 / len(labels) - 1 / len(ranks))
        return bool(error) and bool(NormalDist().cdf(-shift / error) < _SHIFT_SIGNIFICANCE)

    def describe_blanks(self) -> str:
        labels = self.correct[self.is_labeled]
        marked, omitted, value = ("right", "wrong", 0) if labels.mean() > 0.5 else ("wrong", "right", 1)
        return (
            f"{int((labels != value).sum()):,} of the {len(labels):,} labels are {marked} and "
            f"{len(self.correct) - len(labels):,} scored rows are blank, as if only {marked} answers were marked. "
            f"A blank means not labelled: set correct to {value} for each {omitted} answer, or, if the labelled rows "
            "are a random sample, remove the others from the file"
        )
