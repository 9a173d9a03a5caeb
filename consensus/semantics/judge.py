"""The `Judge` interface, which computes the semantic relation between two answers."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import compress
from typing import TYPE_CHECKING, Self

from consensus.core.config import Settings
from consensus.core.errors import RowError
from consensus.core.registry import call_user_code, get_object_name, hash_source
from consensus.core.relations import DIFFERENT, SAME, Pair, Relation
from consensus.semantics.batching import run_batched
from consensus.semantics.proposals import apply_proposals
from consensus.semantics.zero_shot import classify_order_sensitivity, classify_refusal
from consensus.text.matching.equivalence import check_equivalence_by_rule, compute_answer_key, is_reordered
from consensus.text.normalization import is_blank
from consensus.text.refusals import is_refusal

if TYPE_CHECKING:
    from consensus.inference.detector.detector import Detector


class Judge:
    """Base class for comparing two answers to a question.

    A subclass must implement `relate`. Keep the constructor cheap, and do slow initialization in `load`.

    Attributes:
        tells_entailment: Whether relations are directional and distinguish contradiction from neutrality. This enables
            the methods that require NLI. If false, relations express only equivalence.
        is_lexical: Whether the judge compares only characters, so that plain-text answers can bypass it.
        compares_values: Whether `relate` compares typed values by rule, as `relate_by_rule` does.
        supports_zero_shot: Whether `check_support` can test an arbitrary hypothesis, such as that a reply is a refusal.
            If false, the rules decide those properties alone.
        precision: The numeric precision of the judge's model, set when the model loads.
        compares_raw_samples: Whether to cluster complete samples, without normalization or value rules.
        models: The names of the models that the judge loads in this process, keyed by setting name.
    """

    tells_entailment = False
    is_lexical = False
    compares_values = False
    supports_zero_shot = False
    precision: str | None = None
    compares_raw_samples = False
    models: dict[str, str] = {}  # noqa: RUF012

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Create the judge. Override this to read options such as a model name.

        Args:
            settings: The estimator's settings.

        Returns:
            A judge that is not yet loaded.
        """
        return cls()

    @cached_property
    def name(self) -> str:
        """The identifier stored in records and policies. Stored clusters are reused only while it is unchanged."""
        return f"{get_object_name(self)}:{hash_source(self)}"

    @property
    def detector(self) -> Detector | None:
        """The grounding detector that checks answers against a context instead of `check_support`, if there is one."""
        return None

    def load(self) -> None:
        """Load models and other expensive resources. Called before the first call to `relate`."""

    def relate(self, pairs: Sequence[Pair]) -> list[Relation | RowError]:
        """Compute the relation from the first answer of each pair to the second.

        Args:
            pairs: (question, first, second) tuples.

        Returns:
            A `Relation` for each pair, in order. A `RowError` in its place fails only that pair's row.

        Raises:
            NotImplementedError: If the subclass does not override this method.
        """
        raise NotImplementedError

    def relate_answers(self, pairs: Sequence[Pair]) -> list[Relation | RowError]:
        """Call `relate`, and apply the rule-based proposals that its relations do not veto.

        Args:
            pairs: (question, first, second) tuples.

        Returns:
            A `Relation` or a `RowError` for each pair, in order.
        """
        return fill_missing_relations(pairs, self._resolve_refusals_and_order(pairs), self._relate_with_proposals)

    def detect_refusals(self, replies: Sequence[tuple[str, str]]) -> list[bool]:
        """Classify replies as refusals. The rule-based verdict is used for a reply on which the model fails.

        Args:
            replies: (question, reply) tuples.

        Returns:
            Whether each reply is a refusal.
        """
        if not self.supports_zero_shot:
            return [is_refusal(reply) for _, reply in replies]
        verdicts = run_batched(self.check_support, [classify_refusal(self.format_claim, *reply) for reply in replies])
        return [
            is_refusal(reply) if isinstance(verdict, RowError) else verdict
            for (_, reply), verdict in zip(replies, verdicts, strict=True)
        ]

    def detect_ordered_questions(self, questions: Sequence[str]) -> list[bool]:
        """Classify whether questions ask for items in a particular order.

        Args:
            questions: The question texts.

        Returns:
            A verdict for each question. All are false unless `supports_zero_shot` is set.
        """
        if not self.supports_zero_shot:
            return [False] * len(questions)
        return [
            verdict is True
            for verdict in run_batched(self.check_support, list(map(classify_order_sensitivity, questions)))
        ]

    def _resolve_refusals_and_order(self, pairs: Sequence[Pair]) -> list[Relation | None]:
        """Treat all refusals as equivalent, and reordered lists as different if the question asks for an order."""
        distinct_pairs = [pair for pair in pairs if pair.first != pair.second]
        replies = [
            (question, text)
            for question, first, second in distinct_pairs
            for text in (first, second)
            if is_refusal(text)
        ]
        replies = list(dict.fromkeys(replies))
        refusals = set(compress(replies, self.detect_refusals(replies)))
        reordered = [
            pair for pair in distinct_pairs if self.supports_zero_shot and is_reordered(pair.first, pair.second)
        ]
        is_ordered = self.detect_ordered_questions([pair.question for pair in reordered])
        resolved = dict.fromkeys(compress(reordered, is_ordered), DIFFERENT)
        for pair in distinct_pairs if refusals else ():
            if refusal_count := ((pair.question, pair.first) in refusals) + ((pair.question, pair.second) in refusals):
                resolved[pair] = SAME if refusal_count == 2 and not any(map(is_blank, pair[1:])) else DIFFERENT
        return list(map(resolved.get, pairs))

    def _relate_with_proposals(self, pairs: Sequence[Pair]) -> list[Relation | RowError]:
        relations = self.relate(pairs)
        if not (self.tells_entailment or self.compares_values):
            return relations
        return [
            relation if isinstance(relation, RowError) else apply_proposals(pair, relation, self.tells_entailment)
            for pair, relation in zip(pairs, relations, strict=True)
        ]

    def format_claim(self, question: str, answer: str) -> str:
        """Combine a question and an answer into a self-contained statement.

        Args:
            question: The question text.
            answer: The answer text.

        Returns:
            Text to use as an NLI premise or hypothesis.
        """
        return f"{question} Answer: {answer}"

    def check_support(self, claims: Sequence[tuple[str, str]]) -> list[Relation | RowError]:
        """Compute whether passages entail claims.

        Args:
            claims: (passage, claim) tuples.

        Returns:
            The `Relation` from each passage to its claim, or a `RowError`, in order.
        """
        return self.relate([Pair("", passage, claim) for passage, claim in claims])


class FunctionJudge(Judge):
    """Adapt a user's `function(question, first, second)`, which returns a bool or a probability of equivalence."""

    def __init__(self, function: Callable[[str, str, str], float]) -> None:
        self._function = function
        self.name = f"{get_object_name(function)}:{hash_source(function)}"

    def relate(self, pairs: Sequence[Pair]) -> list[Relation | RowError]:
        return [call_user_code(get_object_name(self._function), partial(self._relate_pair, pair)) for pair in pairs]

    def _relate_pair(self, pair: Pair) -> Relation:
        keys = compute_answer_key(pair.first), compute_answer_key(pair.second)
        probability = 0.0 if "" in keys else 1.0 if keys[0] == keys[1] else float(self._function(*pair))
        if not 0 <= probability <= 1:
            raise RowError(f"the cluster function must return a bool or a probability from 0 to 1, got {probability:g}")
        return Relation(probability, 1 - probability, probability > 0.5)


def relate_by_rule(pair: Pair) -> Relation | None:
    """Return the relation if the equivalence rules decide it, otherwise None."""
    is_equivalent = check_equivalence_by_rule(*pair)
    return None if is_equivalent is None else SAME if is_equivalent else DIFFERENT


def relate_with_rules(
    pairs: Sequence[Pair], relate: Callable[[list[Pair]], list[Relation | RowError]]
) -> list[Relation | RowError]:
    """Return each pair's relation, passing the pairs that the rules do not decide to `relate` in one call."""
    return fill_missing_relations(pairs, [relate_by_rule(pair) for pair in pairs], relate)


def fill_missing_relations(
    pairs: Sequence[Pair],
    resolved: Sequence[Relation | None],
    relate: Callable[[list[Pair]], list[Relation | RowError]],
) -> list[Relation | RowError]:
    computed = iter(relate([pair for pair, relation in zip(pairs, resolved, strict=True) if not relation]))
    return [relation or next(computed) for relation in resolved]


class MultipleChoiceJudge(Judge):
    """Exact matching for multiple choice, where options are mutually exclusive however similar their text."""

    name = "exact"
    is_lexical = True

    def relate(self, pairs: Sequence[Pair]) -> list[Relation | RowError]:
        return [SAME if first and first == second else DIFFERENT for _, first, second in pairs]

    def relate_answers(self, pairs: Sequence[Pair]) -> list[Relation | RowError]:
        return self.relate(pairs)
