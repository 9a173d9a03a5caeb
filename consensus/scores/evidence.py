"""The inputs of the scores, gathered once per record and only to the extent that the selected methods require."""

from collections.abc import Callable, Collection, Sequence
from enum import Enum
from functools import cached_property, partial
from itertools import compress
from typing import Any

import msgspec

from consensus.core.errors import RowError
from consensus.core.records import Meta, ModelInternals, Record, Sentence, get_internals, replace
from consensus.core.relations import Pair, Relation
from consensus.semantics.answers import (
    compute_merge_key,
    get_cluster_text,
    get_comparable_answer,
    get_comparable_samples,
    substitute_second_samples,
)
from consensus.semantics.batching import ComparisonCoroutine, run_batched
from consensus.semantics.clustering import UniqueTexts, cluster_texts, find_answer_cluster
from consensus.semantics.formula_budget import limit_formula_time
from consensus.semantics.judge import Judge
from consensus.semantics.judges.exact import ExactJudge
from consensus.text.refusals import is_refusal
from consensus.text.values.parsing import parse_value


class Requirement(Enum):
    """An input that a method can require. The value describes it in error messages."""

    SAMPLES = "samples"
    PARAGRAPHS = "long answers (--kind long)"
    CLAIMS = "claim verification"
    CLUSTERS = "clusters"
    FROM_ANSWER = "the answer compared with each sample"
    TO_ANSWER = "each sample compared with the answer"
    ALL_PAIRS = "each sample compared with each other"
    ENTAILMENT = "an NLI model (--cluster nli)"
    ANSWER_LOGPROBS = "the answer's token log-probabilities"
    SAMPLE_LOGPROBS = "the samples' token log-probabilities"
    CHOICE_PROBS = "choices, and a model that gives log-probabilities"
    FREE_TEXT = "answers in free text, not choices"
    CONTEXT = "a context"
    SECOND = "second_samples, or --second-model"
    STATES = "an answer and its hidden states (--model, on the transformers back end)"
    SAMPLE_STATES = "the samples' hidden states (--model, on the transformers back end)"
    ATTENTION = "an answer and its attention weights (--model, on the transformers back end)"
    MODEL = "a language model (--model)"
    MODEL_LOGPROBS = "a model that gives log-probabilities"

    __hash__ = object.__hash__  # Enum.__hash__ is slow Python code, and sets of members are built for every row.


COMPARISON_REQUIREMENTS = frozenset(
    {Requirement.CLUSTERS, Requirement.FROM_ANSWER, Requirement.TO_ANSWER, Requirement.ALL_PAIRS}
)
COMPUTED_REQUIREMENTS = COMPARISON_REQUIREMENTS | {Requirement.CLAIMS}
"""Requirements that are computed on demand, so that every row satisfies them."""
SAMPLE_DERIVED_REQUIREMENTS = COMPARISON_REQUIREMENTS | {Requirement.SAMPLE_LOGPROBS, Requirement.SAMPLE_STATES}
INTERNALS_REQUIREMENTS = frozenset({Requirement.STATES, Requirement.SAMPLE_STATES, Requirement.ATTENTION})
SAMPLING_REQUIREMENTS = frozenset({Requirement.SAMPLES, Requirement.PARAGRAPHS})
"""Requirements that trigger sampling."""
JUDGE_REQUIREMENTS = COMPUTED_REQUIREMENTS | {Requirement.ENTAILMENT, Requirement.SECOND}
"""Requirements that make a method depend on the judge."""


class Evidence(msgspec.Struct, kw_only=True, eq=False, dict=True):
    """The inputs from which a score function computes the confidence of one answer.

    Lists of clusters and relations have one entry per sample, including duplicates. An input that no selected method
    requires may be empty.

    Attributes:
        question: The question text.
        answer: The answer to score.
        context: The context supplied with the question, or None.
        refused: Whether the answer is empty or a refusal.
        samples: The sampled answers.
        unique_texts: The samples' main claims, deduplicated by normalized text.
        main_claim: The answer's main claim.
        text_indices: Each sample's index in `unique_texts`.
        answer_text_index: The answer's index in `unique_texts`, or None if no sample has its text.
        clusters: Each sample's cluster label.
        answer_cluster: The answer's cluster label, or None if no cluster is equivalent to it.
        majority_index: The index of a sample with the most frequent text in the largest cluster.
        answer_logprobs: The log-probabilities of the answer's tokens.
        entity_token: The index in `answer_logprobs` of the first token after an introductory phrase, or None if there
            is no such phrase or the tokens are unknown.
        sample_logprobs: The log-probabilities of each sample's tokens.
        choice_probability: The probability of the answer among the choices, or None.
        sentences: The answer's claims. Empty if the answer is a single short claim without a context.
        second: The evidence for the same answer from the second model's samples, or None.
        internals: Hidden states and attention weights.
        compute_similarities: A function that returns the cross-encoder similarity of text pairs. The model loads on
            the first call.
        judge: The judge that computes relations.
        relations: Relations precomputed in batches across records. Other pairs are computed on access.
        cache: The results of `compute_cached`, keyed by function.
    """

    question: str
    answer: str
    context: str | None = None
    refused: bool = False
    samples: list[str]
    unique_texts: list[str]
    main_claim: str
    text_indices: list[int]
    answer_text_index: int | None
    clusters: list[int] = []
    answer_cluster: int | None = None
    majority_index: int | None = None
    answer_logprobs: list[float] = []
    entity_token: int | None = None
    sample_logprobs: list[list[float]] = []
    choice_probability: float | None = None
    sentences: list[Sentence] = []
    second: Evidence | None = None
    internals: ModelInternals = ModelInternals()
    compute_similarities: Callable[[Sequence[tuple[str, str]]], list[float]] | None = None
    judge: Judge = ExactJudge()
    relations: dict[Pair, Relation] = {}
    cache: dict[object, Any] = {}

    @cached_property
    def from_answer(self) -> list[Relation]:
        """The relation from the answer to each sample."""
        return self._relate_per_sample(self.build_pairs(Requirement.FROM_ANSWER))

    @cached_property
    def to_answer(self) -> list[Relation]:
        """The relation from each sample to the answer."""
        return self._relate_per_sample(self.build_pairs(Requirement.TO_ANSWER))

    @cached_property
    def all_pairs(self) -> list[list[Relation]]:
        """The matrix of relations, where `all_pairs[i][j]` is from sample i to sample j."""
        relations, count = self._get_relations(self.build_pairs(Requirement.ALL_PAIRS)), len(self.unique_texts)
        return [[relations[row * count + column] for column in self.text_indices] for row in self.text_indices]

    def compute_cached[T](self, function: Callable[[Evidence], T]) -> T:
        """Compute a value that several scores share, at most once.

        Args:
            function: A function of this evidence, which is also the cache key.

        Returns:
            The result of `function(self)`.
        """
        if function not in self.cache:
            self.cache[function] = function(self)
        result: T = self.cache[function]
        return result

    def build_pairs(self, requirement: Requirement) -> list[Pair]:
        """Build the pairs of unique texts that a comparison requires.

        Args:
            requirement: `FROM_ANSWER`, `TO_ANSWER` or `ALL_PAIRS`.

        Returns:
            One pair per unique text, or for `ALL_PAIRS` every ordered pair in row-major order.
        """
        question, texts = self.question, self.unique_texts
        if requirement is Requirement.ALL_PAIRS:
            return [Pair(question, first, second) for first in texts for second in texts]
        main_claim = self.main_claim if self.answer_text_index is None else texts[self.answer_text_index]
        if requirement is Requirement.FROM_ANSWER:
            return [Pair(question, main_claim, text) for text in texts]
        return [Pair(question, text, main_claim) for text in texts]

    def _relate_per_sample(self, pairs: Sequence[Pair]) -> list[Relation]:
        return list(map(self._get_relations(pairs).__getitem__, self.text_indices))

    def _get_relations(self, pairs: Sequence[Pair]) -> list[Relation]:
        if uncached := [pair for pair in pairs if pair not in self.relations]:
            for pair, relation in zip(uncached, self.judge.relate_answers(uncached), strict=True):
                if isinstance(relation, RowError):
                    raise relation
                self.relations[pair] = relation
        return [self.relations[pair] for pair in pairs]


def gather_evidence(
    records: Sequence[Record], requirements: Sequence[Collection[Requirement]], judge: Judge
) -> list[Evidence | RowError]:
    """Return the evidence for each record's `requirements`, batching judge calls across records."""
    replies = [(record.question, get_comparable_answer(record)) for record in records]
    coroutines = [
        _gather_record_evidence(record, record_requirements, judge, None if record.answer is None else is_refused)
        for record, record_requirements, is_refused in zip(
            records, requirements, judge.detect_refusals(replies), strict=True
        )
    ]
    return run_batched(
        judge.relate_answers, list(map(limit_formula_time, coroutines)) if judge.compares_values else coroutines
    )


def _gather_record_evidence(
    record: Record, requirements: Collection[Requirement], judge: Judge, is_refused: bool | None
) -> ComparisonCoroutine[Evidence]:
    """Gather one record's evidence. `is_refused` is None if the majority sample will become the answer."""
    question, samples = record.question, get_comparable_samples(record)
    answer = None if record.answer is None else get_comparable_answer(record)
    main_claim = None if answer is None else get_cluster_text(record, answer)
    texts, text_indices, answer_text_index = deduplicate_samples(record, samples, main_claim)
    if main_claim is not None and answer_text_index is not None:
        # The answer's pairs then share cache entries with clustering, and do not depend on the sample count.
        texts[answer_text_index] = main_claim

    clusters, answer_cluster, majority_index = [], None, None
    known: dict[Pair, Relation] = {}
    if samples and (Requirement.CLUSTERS in requirements or answer is None):
        compared = answer if judge.compares_raw_samples else main_claim
        members = (
            UniqueTexts.from_samples(samples, answer, str)
            if judge.compares_raw_samples
            else UniqueTexts(texts, text_indices, answer_text_index)
        )
        text_clusters = list(range(len(members.texts)))
        if record.clusters:
            text_clusters = [record.clusters[members.sample_indices.index(position)] for position in text_clusters]
        elif not judge.is_lexical or any(parse_value(text) or text[:1] in "{`" or is_refusal(text) for text in texts):
            text_clusters = yield from cluster_texts(
                question, members.texts, compared, by_value=not judge.compares_raw_samples, known=known
            )
        clusters = [text_clusters[position] for position in members.sample_indices]
        majority_index = _find_majority_index(samples, text_indices, clusters)
        if compared is None:
            answer, main_claim, answer_text_index = (
                samples[majority_index],
                get_cluster_text(record, samples[majority_index]),
                text_indices[majority_index],
            )
            answer_cluster = clusters[majority_index]
        elif members.answer_index is None:
            answer_cluster = yield from find_answer_cluster(question, compared, members.texts, text_clusters, known)
        else:
            answer_cluster = text_clusters[members.answer_index]
    answer = answer or ""
    if is_refused is None:
        [is_refused] = judge.detect_refusals([(question, answer)])

    answer_logprobs = record.answer_logprobs
    if record.answer is None and record.sample_logprobs and majority_index is not None:
        answer_logprobs = record.sample_logprobs[majority_index]
    evidence = Evidence(
        question=question,
        answer=answer,
        context=record.context,
        refused=is_refused and answer not in (record.choices or ()),
        samples=samples,
        unique_texts=texts,
        main_claim=main_claim or "",
        text_indices=text_indices,
        answer_text_index=answer_text_index,
        clusters=clusters,
        answer_cluster=answer_cluster,
        majority_index=majority_index,
        answer_logprobs=answer_logprobs or [],
        entity_token=record.meta.get("entity_token"),
        sample_logprobs=record.sample_logprobs or [],
        choice_probability=_get_choice_probability(record, answer),
        internals=get_internals(record),
        judge=judge,
    )
    for requirement in (
        (Requirement.FROM_ANSWER, Requirement.TO_ANSWER, Requirement.ALL_PAIRS)
        if samples and not evidence.refused
        else ()
    ):
        # A long answer has no main claim, so its relations are computed only if a method accesses them.
        if requirement in requirements and record.kind != "long":
            pairs = evidence.build_pairs(requirement)
            if missing := [pair for pair in pairs if pair not in known]:
                known.update(zip(missing, (yield missing), strict=True))
            evidence.relations = known
    if Requirement.SECOND in requirements and record.second_samples and not evidence.refused:
        answered = (
            record
            if record.answer is not None
            else replace(record, answer=answer, meta=record.meta | Meta(answer="greedy"))
        )
        evidence.second = yield from _gather_record_evidence(
            substitute_second_samples(answered), {Requirement.FROM_ANSWER}, judge, False
        )
    return evidence


def deduplicate_samples(record: Record, samples: list[str], main_claim: str | None) -> UniqueTexts:
    main_claims = {sample: get_cluster_text(record, sample) for sample in dict.fromkeys(samples)}
    return UniqueTexts.from_samples(
        list(map(main_claims.__getitem__, samples)), main_claim, partial(compute_merge_key, record)
    )


def _find_majority_index(samples: list[str], text_indices: list[int], clusters: list[int]) -> int:
    """Return the first sample with the most frequent text in the largest cluster. Empty samples rank last."""
    largest = max(dict.fromkeys(compress(clusters, samples)) or dict.fromkeys(clusters), key=clusters.count)
    members: dict[str, int] = {}
    for index, label in enumerate(clusters):
        if label == largest:
            members.setdefault(samples[index], index)
    return max(members.values(), key=lambda i: (text_indices.count(text_indices[i]), samples.count(samples[i])))


def _get_choice_probability(record: Record, answer: str) -> float | None:
    if record.choice_probs is None or record.choices is None:
        return None
    return sum(
        probability for choice, probability in zip(record.choices, record.choice_probs, strict=True) if choice == answer
    )
