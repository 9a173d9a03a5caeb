"""Compare answers by normalized text and parsed value, without a model."""

from collections.abc import Sequence

from consensus.core.errors import RowError
from consensus.core.relations import DIFFERENT, SAME, Pair, Relation
from consensus.semantics.judge import Judge
from consensus.text.matching.equivalence import is_equal_by_text_or_value


class ExactJudge(Judge):
    name = "exact"
    is_lexical = compares_values = True

    def relate(self, pairs: Sequence[Pair]) -> list[Relation | RowError]:
        return [SAME if is_equal_by_text_or_value(*pair) else DIFFERENT for pair in pairs]
