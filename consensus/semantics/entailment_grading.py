"""The entailment grader: rules propose whether an answer states a gold answer, and the judge can veto the proposal."""

from collections.abc import Sequence

from consensus.core.records import Record
from consensus.semantics.judge import Judge
from consensus.semantics.proposals import VETO_ENTAILMENT
from consensus.semantics.zero_shot import (
    Classification,
    classify_order_sensitivity,
    classify_person,
    classify_range,
    classify_refusal,
)
from consensus.text.extraction.main_claim import has_contrast
from consensus.text.matching.equivalence import check_equivalence_by_rule, is_list, is_reordered
from consensus.text.matching.mentions import (
    find_mention,
    has_mention,
    has_other_name,
    is_partial_answer,
    list_alternatives,
)
from consensus.text.matching.reference import compare_values, find_enclosing_range, find_value, propose_verdict
from consensus.text.refusals import is_refusal
from consensus.text.segmentation import split_sentences
from consensus.text.tokenization import extract_content_words
from consensus.text.values.formula_workers import create_row_context
from consensus.text.values.parsing import parse_value

_MAX_ENTAILMENT_GOLDS = 2
"""Only the first gold answers are tested for entailment, since later ones are mostly obscure aliases."""
_MAX_PROPOSALS = 3
_VETO_CONTRADICTION = 0.9
"""High, since NLI models also report contradictions between a gold answer and a correct answer's other details."""
_SHORT_ANSWER_LENGTH = 120
_MAX_TERM_WORDS = 3


def verify_answer(judge: Judge, record: Record) -> Classification:
    """Return whether `record.answer` states one of `record.answers`, or is a refusal if that list is empty."""
    question, answer, golds = record.question, record.answer or "", record.answers or []
    if not golds or is_refusal(answer):
        is_refused = (
            (yield from classify_refusal(judge.format_claim, question, answer))
            if judge.supports_zero_shot
            else is_refusal(answer)
        )
        if is_refused or not golds:
            return is_refused and not golds
    reordered = [gold for gold in golds if judge.supports_zero_shot and is_reordered(answer, gold)]
    if reordered and (yield from classify_order_sensitivity(question)):
        golds = [gold for gold in golds if gold not in reordered]

    context = create_row_context()
    by_value = {gold: context.run(compare_values, question, answer, gold) for gold in golds}
    if any(by_value.values()):
        return True
    proposals = {
        gold: context.run(propose_verdict, question, answer, gold, golds) for gold in golds if by_value[gold] is None
    }
    matches = sorted(
        filter(proposals.get, proposals), key=lambda gold: (gold not in answer, find_mention(answer, gold) is None)
    )
    for gold in matches[:_MAX_PROPOSALS]:
        if (yield from _verify_match(judge, question, answer, gold)):
            return True
    candidates = [
        gold
        for gold in golds[:_MAX_ENTAILMENT_GOLDS]
        if gold in proposals
        and not proposals[gold]
        and not (proposals[gold] is False and parse_value(gold))  # Models overlook a different number.
        and context.run(check_equivalence_by_rule, question, answer, gold) is not False
    ]
    return (yield from _entails_any_gold(judge, question, answer, candidates, False in proposals.values()))


def _entails_any_gold(
    judge: Judge, question: str, answer: str, golds: Sequence[str], is_rejected: bool
) -> Classification:
    """Test entailment. Overriding a rule's rejection (`is_rejected`) requires strong, bidirectional entailment."""
    if not golds:
        return False
    # Including the question in both the premise and the hypothesis reduces false positives.
    pairs = [(judge.format_claim(question, answer), judge.format_claim(question, gold)) for gold in golds]
    for (premise, hypothesis), relation in zip(pairs, (yield pairs), strict=True):
        if not is_rejected and relation.entailment > 0.5:
            return True
        if is_rejected and relation.entailment >= VETO_ENTAILMENT and (yield [(hypothesis, premise)])[0].entails:
            return True
    return False


def _verify_match(judge: Judge, question: str, answer: str, gold: str) -> Classification:
    """Return whether the judge accepts the proposal that `answer` states `gold`."""
    alternatives = [form for form in sorted(list_alternatives(gold)) if has_mention(question, answer, form)]
    gold = min(alternatives, key=lambda form: (find_mention(answer, form) is None, len(form)), default=gold)
    mention, value = find_mention(answer, gold), find_value(question, answer, gold)
    if judge.supports_zero_shot and not (mention or value) and (bounds := find_enclosing_range(answer, gold)):
        return (yield from classify_range(judge.format_claim, question, gold, bounds))
    if not value and is_partial_answer(question, answer, gold):
        [relation] = yield [(judge.format_claim(question, answer), judge.format_claim(question, gold))]
        if relation.entails or relation.contradiction > _VETO_CONTRADICTION:
            return relation.entails
        if is_list(gold):
            return False
        # A partial match is accepted for a description or a person's name (a surname), but not for another term.
        is_term = len(gold.split()) <= _MAX_TERM_WORDS and "," not in gold
        return not (is_term and judge.supports_zero_shot) or (
            yield from classify_person(judge.format_claim, question, gold)
        )
    # Use the answer's spelling, since the model treats another spelling as a different entity.
    candidate = value or (mention.text if mention and len(mention.text) < 2 * len(gold) else gold)
    if (yield from _contradicts_candidate(judge, question, answer, candidate)):
        return False
    is_short = len(answer) <= _SHORT_ANSWER_LENGTH
    if value or not mention or not is_short or not mention.name.istitle():
        return True
    if len(extract_content_words(mention.name)) <= len(extract_content_words(gold)):
        return True
    # A longer name entails the shorter one even for a different person, so the reverse is classified too.
    [relation] = yield [(judge.format_claim(question, gold), f"Answer: {mention.name}")]
    if relation.entails or relation.contradiction > 0.5:
        return relation.entails
    if sum(len(word) > 1 for word in extract_content_words(mention.name)) <= len(extract_content_words(gold)):
        return True  # It adds only initials.
    return not (
        judge.supports_zero_shot and " " in gold and (yield from classify_person(judge.format_claim, question, gold))
    )


def _contradicts_candidate(judge: Judge, question: str, answer: str, candidate: str) -> Classification:
    """Return whether `answer` contradicts `candidate`, using three formulations of the NLI pair.

    Each formulation has false negatives and false positives. One suffices if the answer contains a contrast or an
    alternative name; otherwise all must agree.
    """
    text = _select_sentences(answer, candidate)
    premise, is_short = judge.format_claim(question, text), len(answer) <= _SHORT_ANSWER_LENGTH
    pairs = [(premise, f"Answer: {candidate}"), (premise, judge.format_claim(question, candidate)), (text, candidate)]
    is_other_name = answer.istitle() and candidate not in answer
    is_contrastive = (has_contrast(answer) and not has_contrast(question)) or len(split_sentences(answer)) > 1
    if is_short and (is_other_name or is_contrastive):
        return any(relation.contradiction > _VETO_CONTRADICTION for relation in (yield pairs))
    has_alternative = candidate not in answer or (is_short and has_other_name(answer, f"{question} {candidate}"))
    for pair in pairs[:2] if has_alternative else pairs:
        if (yield [pair])[0].contradiction <= _VETO_CONTRADICTION:
            return False
    return True


def _select_sentences(answer: str, candidate: str) -> str:
    """Reduce a long answer to its first sentence that contains `candidate`. The rest adds latency and NLI errors."""
    if len(answer) <= _SHORT_ANSWER_LENGTH:
        return answer
    return next((sentence for sentence in split_sentences(answer) if candidate in sentence), answer)
