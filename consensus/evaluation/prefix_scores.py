"""The default sampling-based scores on the first k samples of many records, vectorized over the records.

`consensus.scores` has the definitions, which compute one record at one k. A test checks that the two agree.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import combinations

import numpy as np

from consensus.scores.claim_support import compute_secondary_support
from consensus.scores.evidence import Evidence
from consensus.scores.support import get_novel_words
from consensus.scores.token_probability import normalised_probability
from consensus.stats.numerics import FloatArray, IntArray
from consensus.text.tokenization import extract_content_words


class PrefixScorer:
    """Scores records that all have the same number of samples. A record that lacks a score's inputs gets NaN."""

    def __init__(self, evidence_list: Sequence[Evidence]) -> None:
        self._evidence_list, self._sample_count = evidence_list, len(evidence_list[0].samples)
        self._support_by_count: dict[int, FloatArray] = {}

    def compute_agreement(self, count: int) -> FloatArray:
        answer_clusters = np.array([evidence.answer_cluster for evidence in self._evidence_list], np.float64)
        fractions: FloatArray = (self._clusters[:, :count] == answer_clusters[:, None]).mean(axis=1)
        return fractions

    def compute_discrete_entropy(self, count: int) -> FloatArray:
        return self._compute_entropy_score(np.ones((len(self._evidence_list), count)))

    def compute_semantic_entropy(self, count: int) -> FloatArray:
        logprobs = self._mean_logprobs[:, :count]
        weights = np.exp(logprobs - np.fmax.reduce(logprobs, axis=1, keepdims=True))
        is_missing = np.isnan(weights)
        mean_weights = np.nansum(weights, axis=1, keepdims=True) / (~is_missing).sum(axis=1, keepdims=True)
        return self._compute_entropy_score(np.where(is_missing, mean_weights, weights))

    def compute_support(self, count: int) -> FloatArray:
        if count not in self._support_by_count:
            self._support_by_count[count] = self._compute_main_support(count) * self._secondary_support
        return self._support_by_count[count]

    def compute_weighted_support(self, count: int) -> FloatArray:
        return self.compute_support(count) ** 0.75 * self._answer_probability**0.25

    def _compute_main_support(self, count: int) -> FloatArray:
        text_indices, answer_overlaps, (rows, first, second), pair_overlaps = self._word_overlaps
        fractions = self._sum_by_label(text_indices[:, :count], np.ones((len(text_indices), count))) / count
        pairwise_overlap = np.bincount(
            rows, fractions[rows, first] * fractions[rows, second] * pair_overlaps, len(fractions)
        )
        overlap = (np.vecdot(fractions, answer_overlaps) + pairwise_overlap) / 2
        support: FloatArray = self._entailment[:, :count].mean(axis=1) ** (1 / 3) * overlap ** (2 / 3)
        return support

    @cached_property
    def _clusters(self) -> IntArray:
        labels = np.nan_to_num(self._stack_rows([evidence.clusters for evidence in self._evidence_list]))
        return np.clip(labels, 0, self._sample_count - 1).astype(np.intp)

    @cached_property
    def _mean_logprobs(self) -> FloatArray:
        return self._stack_rows(
            [
                [sum(logprobs) / len(logprobs) if logprobs else np.nan for logprobs in evidence.sample_logprobs]
                for evidence in self._evidence_list
            ]
        )

    @cached_property
    def _entailment(self) -> FloatArray:
        return self._stack_rows(
            [[relation.entailment for relation in evidence.from_answer] for evidence in self._evidence_list]
        )

    @cached_property
    def _secondary_support(self) -> FloatArray:
        return np.array(list(map(compute_secondary_support, self._evidence_list)))

    @cached_property
    def _answer_probability(self) -> FloatArray:
        return np.array(
            [
                normalised_probability(evidence) if evidence.answer_logprobs else np.nan
                for evidence in self._evidence_list
            ]
        )

    @cached_property
    def _word_overlaps(self) -> tuple[IntArray, FloatArray, IntArray, FloatArray]:
        """Each sample's text index, each text's overlap with the answer, and the overlaps between texts.

        The last are sparse: the (record, text, text) indices of each pair, and its weight in the pairwise sum.
        """
        answer_overlaps = np.zeros((len(self._evidence_list), self._sample_count))
        pair_indices, pair_overlaps = list[tuple[int, int, int]](), list[float]()
        for row, evidence in enumerate(self._evidence_list):
            answer_words, words_by_text = _extract_words(evidence)
            for text_index, words in words_by_text.items():
                answer_overlaps[row, text_index] = len(answer_words & words) / min(len(answer_words), len(words))
                pair_indices.append((row, text_index, text_index))
                pair_overlaps.append(1)
            for (first, first_words), (second, second_words) in combinations(words_by_text.items(), 2):
                if shared_words := first_words & second_words:
                    pair_indices.append((row, first, second))
                    pair_overlaps.append(4 * len(shared_words) / (len(first_words) + len(second_words)))
        text_indices = np.array([evidence.text_indices for evidence in self._evidence_list])
        return text_indices, answer_overlaps, np.array(pair_indices, np.intp).reshape(-1, 3).T, np.array(pair_overlaps)

    def _stack_rows(self, rows: Sequence[Sequence[float]]) -> FloatArray:
        missing_row = [np.nan] * self._sample_count
        return np.array([row if len(row) == self._sample_count else missing_row for row in rows], np.float64)

    def _sum_by_label(self, labels: IntArray, weights: FloatArray) -> FloatArray:
        """Return the sums of `weights`, of shape (record, label)."""
        flat_labels = labels + np.arange(len(labels))[:, None] * self._sample_count
        sums = np.bincount(flat_labels.ravel(), weights.ravel(), len(labels) * self._sample_count)
        return sums.reshape(len(labels), -1)

    def _compute_entropy_score(self, weights: FloatArray) -> FloatArray:
        masses = self._sum_by_label(self._clusters[:, : weights.shape[1]], weights)
        probabilities = masses / masses.sum(axis=1, keepdims=True)
        scores: FloatArray = np.prod(probabilities**probabilities, axis=1)  # This is exp(-entropy).
        return scores


VECTORIZED_METHODS: dict[str, Callable[[PrefixScorer, int], FloatArray]] = {
    "agreement": PrefixScorer.compute_agreement,
    "discrete_entropy": PrefixScorer.compute_discrete_entropy,
    "semantic_entropy": PrefixScorer.compute_semantic_entropy,
    "support": PrefixScorer.compute_support,
    "weighted_support": PrefixScorer.compute_weighted_support,
}


def _extract_words(evidence: Evidence) -> tuple[frozenset[str], dict[int, frozenset[str]]]:
    """Return the answer's words, and those of each non-empty unique text by its index."""
    is_equivalent_by_text = {
        text_index: evidence.from_answer[first].entailment == 1
        for text_index in range(len(evidence.unique_texts))
        if evidence.samples[first := evidence.text_indices.index(text_index)]
    }
    if all(is_equivalent_by_text.values()):  # Every overlap is 1 whatever the words are, so skip tokenization.
        return frozenset({""}), dict.fromkeys(is_equivalent_by_text, frozenset({""}))

    def get_words(question_words: frozenset[str]) -> tuple[frozenset[str], dict[int, frozenset[str]]]:
        answer_words = get_novel_words(evidence.main_claim, question_words)
        return answer_words, {
            index: answer_words if is_equivalent else get_novel_words(evidence.unique_texts[index], question_words)
            for index, is_equivalent in is_equivalent_by_text.items()
        }

    answer_words, words_by_text = get_words(frozenset())
    word_sets = {answer_words, *words_by_text.values()}
    if sum(map(len, word_sets)) == len(frozenset[str]().union(*word_sets)):
        return answer_words, words_by_text  # Sets that are equal or disjoint remain so without the question's words.
    return get_words(frozenset(extract_content_words(evidence.question)))
