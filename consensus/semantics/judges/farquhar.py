"""The clustering of Farquhar et al. 2024: NLI on complete answers, without rules."""

from collections.abc import Sequence

from consensus.core.errors import RowError
from consensus.core.relations import Pair, Relation
from consensus.semantics.judges.nli import NLIJudge


class FarquharJudge(NLIJudge):
    compares_raw_samples = True
    compares_values = False

    def __init__(self, name: str, device: str | None = None, dtype: str | None = None) -> None:
        super().__init__(name, device, dtype)
        self.name = f"farquhar:{name}"

    def relate(self, pairs: Sequence[Pair]) -> list[Relation | RowError]:
        return self.classify_statements(
            [(f"{question} {first}", f"{question} {second}") for question, first, second in pairs]
        )

    def relate_answers(self, pairs: Sequence[Pair]) -> list[Relation | RowError]:
        return self.relate(pairs)
