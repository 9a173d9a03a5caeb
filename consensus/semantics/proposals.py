"""Rule-based proposals about a pair of answers, and the thresholds at which the judge vetoes them."""

from consensus.core.relations import DIFFERENT, SAME, CandidatePair, Pair, Relation
from consensus.text.extraction.main_claim import is_yes_no_question, propose_equivalence
from consensus.text.matching.equivalence import propose_difference

_YES_NO_VETO_CONTRADICTION = 0.5
_NAME_VETO_CONTRADICTION = 0.8
"""Higher, since two sentences that give one name often contradict each other in a lesser detail."""
VETO_ENTAILMENT = 0.95
"""The minimum entailment that vetoes a proposed difference. It is high, since the rules target known model errors."""
_MIN_MATCH_ENTAILMENT = 0.7
"""The entailment floor for sentences with matching main claims. It is below 1, since a relevant detail may differ."""


def apply_proposals(pair: Pair, relation: Relation, tells_entailment: bool) -> Relation:
    """Return what the rules propose for `pair`, or the judge's `relation` if they propose nothing or it vetoes them."""
    if relation in (SAME, DIFFERENT):
        return relation
    is_yes_no = is_yes_no_question(pair.question)
    # Sentences with matching main claims rarely entail each other, since each adds different details.
    can_match = tells_entailment and (is_yes_no or relation.contradiction < _NAME_VETO_CONTRADICTION)
    is_match = propose_equivalence(*pair) if can_match else None
    if isinstance(pair, CandidatePair) and not (is_match or relation.entails):
        return relation
    if is_match is False or propose_difference(pair.first, pair.second):
        return relation if relation.entailment >= VETO_ENTAILMENT else DIFFERENT
    if not is_match:
        return relation
    if is_yes_no:
        return relation if relation.contradiction >= _YES_NO_VETO_CONTRADICTION else SAME
    entailment = max(relation.entailment, _MIN_MATCH_ENTAILMENT)
    return Relation(entailment, min(relation.contradiction, 1 - entailment), True)
