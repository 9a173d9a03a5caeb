"""Enforce one time budget per row on formula comparisons, although rows share batches."""

from consensus.core.relations import DIFFERENT, Pair, Relation
from consensus.semantics.batching import ComparisonCoroutine
from consensus.text.matching.equivalence import check_equivalence_by_rule
from consensus.text.values.formula_workers import create_row_context
from consensus.text.values.formulas import Formula
from consensus.text.values.parsing import parse_value


def limit_formula_time[T](coroutine: ComparisonCoroutine[T]) -> ComparisonCoroutine[T]:
    """Run `coroutine`, comparing its formulas under the row's budget. The judge then finds equal formulas cached."""
    context = create_row_context()
    relations: list[Relation] | None = None
    while True:
        try:
            pairs = context.run(next, coroutine) if relations is None else context.run(coroutine.send, relations)
        except StopIteration as finished:
            result: T = finished.value
            return result
        formula_pairs = [pair for pair in pairs if pair.first != pair.second and _has_formula(pair)]
        if not formula_pairs:
            relations = yield pairs
            continue
        unequal = {pair for pair in formula_pairs if context.run(check_equivalence_by_rule, *pair) is False}
        judged = iter((yield [pair for pair in pairs if pair not in unequal]))
        relations = [DIFFERENT if pair in unequal else next(judged) for pair in pairs]


def _has_formula(pair: Pair) -> bool:
    return isinstance(parse_value(pair.first), Formula) or isinstance(parse_value(pair.second), Formula)
