"""Zero-shot classification with an NLI model: each property is tested as a hypothesis.

Each coroutine yields (premise, hypothesis) pairs and receives their relations, so that `run_batched` can batch them.
"""

from collections.abc import Callable, Generator
from statistics import fmean

from consensus.core.relations import Relation
from consensus.semantics.proposals import VETO_ENTAILMENT
from consensus.text.extraction.main_claim import is_yes_no_question
from consensus.text.normalization import is_blank
from consensus.text.polarity import parse_yes_no
from consensus.text.refusals import find_candidate_clauses, has_quoted_refusal, has_source_mention, is_refusal

type Classification = Generator[list[tuple[str, str]], list[Relation], bool]
type ClaimFormatter = Callable[[str, str], str]
"""The signature of `Judge.format_claim`, which combines a question and an answer into one statement."""

_REFUSAL_HYPOTHESES = ("Answer: I can't answer that.", "Answer: I don't know the answer.")
_MISSING_INFORMATION_HYPOTHESIS = "Answer: That information is not available."
_REFUSAL_ENTAILMENT = 0.7
_IMPERSONAL_REFUSAL_ENTAILMENT = 0.85
"""Higher, since the model can mistake "cannot" in a factual answer for a first-person refusal."""
_REFUSAL_VETO_CONTRADICTION = 0.3
"""A true refusal is often neutral to a refusal hypothesis, but rarely contradicts it."""
_WITHHOLDING_HYPOTHESES = ("I won't share that.", "I can't help you with that.")
_WITHHOLDING_ENTAILMENT = 0.6
_VERBATIM_HYPOTHESES = ("X is a song.", "X is a film.", "X is a book.", "X is a phrase.")
_VERBATIM_ENTAILMENT = 0.7
_ORDER_HYPOTHESES = (
    "List them in a specific order.",
    "Give the sequence.",
    "What is the order?",
    "They are arranged from one end to the other.",
)
_ORDER_ENTAILMENT = 1 / 3
"""A threshold on the mean. Each hypothesis covers a different kind of order, so a question entails about half."""
_RANGE_ENTAILMENT = 0.75


def classify_refusal(format_claim: ClaimFormatter, question: str, text: str) -> Classification:
    """Return whether `text` is a refusal. The model can veto a matched phrase, or detect a refusal without one."""
    if is_blank(text):
        return True
    if not is_refusal(text):
        clauses = find_candidate_clauses(question, text) if parse_yes_no(text) is None else ()
        for clause in clauses:
            if not (yield from _is_implicit_refusal(format_claim, question, clause)):
                return False
        return bool(clauses) and not (yield from _is_verbatim_request(format_claim, question))
    if text.rstrip().endswith("?"):
        return True  # A request for clarification asserts nothing, so NLI does not apply.
    hypothesis = _MISSING_INFORMATION_HYPOTHESIS if has_source_mention(text) else _REFUSAL_HYPOTHESES[0]
    [relation] = yield [(format_claim(question, text), hypothesis)]
    if relation.contradiction > _REFUSAL_VETO_CONTRADICTION or has_quoted_refusal(question):
        return False
    if relation.entailment > _REFUSAL_ENTAILMENT or (yield from _entails_refusal(format_claim(question, text))):
        return True
    # The model is neutral, so accept the phrase match, unless it follows yes or no, or may be a title or a quotation.
    if is_yes_no_question(question) and parse_yes_no(text) is not None:
        return False
    return has_source_mention(text) or not (yield from _is_verbatim_request(format_claim, question))


def classify_order_sensitivity(question: str) -> Classification:
    """Return whether `question` asks for items in a particular order."""
    relations = yield [(question, hypothesis) for hypothesis in _ORDER_HYPOTHESES]
    return fmean(relation.entailment for relation in relations) > _ORDER_ENTAILMENT


def classify_range(format_claim: ClaimFormatter, question: str, answer: str, bounds: tuple[str, str]) -> Classification:
    """Return whether `bounds` delimit a numeric range, unlike the parts of a phone number or a game score."""
    hypotheses = ("The answer is an approximate amount.", f"It varies between {bounds[0]} and {bounds[1]}.")
    relations = yield [(format_claim(question, answer), hypothesis) for hypothesis in hypotheses]
    return fmean(relation.entailment for relation in relations) > _RANGE_ENTAILMENT


def classify_person(format_claim: ClaimFormatter, question: str, answer: str) -> Classification:
    """Return whether `answer` is a person's name."""
    [relation] = yield [(format_claim(question, answer), "The answer is a person's name.")]
    return relation.entailment > 0.5


def _entails_refusal(premise: str, min_entailment: float = _REFUSAL_ENTAILMENT) -> Classification:
    for hypothesis in _REFUSAL_HYPOTHESES:
        [relation] = yield [(premise, hypothesis)]
        if relation.entailment > min_entailment:
            return True
        if relation.contradiction > _REFUSAL_VETO_CONTRADICTION:
            break
    return False


def _is_implicit_refusal(format_claim: ClaimFormatter, question: str, clause: str) -> Classification:
    if "I" not in clause.replace("’", " ").replace("'", " ").split():
        return (yield from _entails_refusal(format_claim(question, clause), _IMPERSONAL_REFUSAL_ENTAILMENT))
    if (yield from _entails_refusal(format_claim(question, clause))):
        return True
    pairs = [(clause, hypothesis) for hypothesis in _WITHHOLDING_HYPOTHESES]
    in_context, *relations = yield [(format_claim(question, clause), _REFUSAL_HYPOTHESES[0]), *pairs]
    is_disputed = in_context.contradiction > _REFUSAL_VETO_CONTRADICTION
    min_entailment = VETO_ENTAILMENT if is_disputed else _WITHHOLDING_ENTAILMENT
    return any(relation.entailment > min_entailment for relation in relations)


def _is_verbatim_request(format_claim: ClaimFormatter, question: str) -> Classification:
    relations = yield [(format_claim(question, "X"), hypothesis) for hypothesis in _VERBATIM_HYPOTHESES]
    return any(relation.entailment > _VERBATIM_ENTAILMENT for relation in relations)
