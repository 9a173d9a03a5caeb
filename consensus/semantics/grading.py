"""Grade answers against gold answers."""

from collections.abc import Sequence

from consensus.backends.base import Backend
from consensus.core.errors import RowError
from consensus.core.records import Record
from consensus.core.relations import Relation
from consensus.data.templates import EvaluationTemplate
from consensus.semantics.batching import run_batched
from consensus.semantics.entailment_grading import verify_answer
from consensus.semantics.judge import Judge
from consensus.semantics.llm_queries import compute_first_label_probability, generate_greedy_replies
from consensus.text.matching.reference import is_exact_match, match_gold_answers
from consensus.text.normalization import is_blank
from consensus.text.polarity import parse_yes_no
from consensus.text.refusals import is_refusal
from consensus.text.values.formula_workers import create_row_context

_NEUTRAL = Relation(0.0, 0.0, False)


def grade_by_rule(record: Record, strategy: str) -> bool | None:
    """Return the verdict, or None if a model must decide. A model-based `strategy` resolves only exact matches here."""
    answer, golds = record.answer or "", record.answers or []
    if not answer.strip():
        return False
    if record.choices and answer in record.choices:
        return answer in golds
    if is_exact_match(answer, golds):
        return True
    if strategy == "entailment" and not record.choices and not is_blank(answer):
        return None
    if not golds or is_blank(answer) or (is_refusal(answer) and strategy != "judge"):
        return not golds and is_refusal(answer)  # A refusal is correct only if the question is unanswerable.
    if strategy == "judge":
        return None
    return strategy != "exact" and bool(create_row_context().run(match_gold_answers, record.question, answer, golds))


def grade_by_entailment(nli: Judge, records: Sequence[Record]) -> list[bool | RowError]:
    """Return whether each answer states a gold answer, or is a refusal if there are no gold answers."""

    def classify_pairs(pairs: list[tuple[str, str]]) -> list[Relation]:
        # A pair that exceeds the context window counts as neutral, so the rule-based verdict applies.
        return [_NEUTRAL if isinstance(relation, RowError) else relation for relation in nli.check_support(pairs)]

    return run_batched(classify_pairs, [verify_answer(nli, record) for record in records])


def grade_by_llm(judge: Backend, template: EvaluationTemplate, records: Sequence[Record]) -> list[bool | RowError]:
    no_verdict_error = RowError("expected a verdict from the grader model, but it answered neither yes nor no")
    if judge.supports_label_probabilities:
        probabilities = compute_first_label_probability(judge, template, records)
        return [
            no_verdict_error
            if probability is None
            else probability
            if isinstance(probability, RowError)
            else probability > 0.5
            for probability in probabilities
        ]
    return [
        reply
        if isinstance(reply, RowError)
        else no_verdict_error
        if (verdict := parse_yes_no(reply)) is None
        else verdict
        for reply in generate_greedy_replies(judge, template, records)
    ]
