"""A judge's input and output types."""

from typing import NamedTuple


class Pair(NamedTuple):
    """Two answers to `question`: `first` is the premise and `second` the hypothesis."""

    question: str
    first: str
    second: str

    def swap_order(self) -> Pair:
        return Pair(self.question, self.second, self.first)


class CandidatePair(Pair):
    """A pair for which only `Relation.entails` is needed, so that a judge may reject it with a cheap prefilter."""


class Relation(NamedTuple):
    """A judge's result for an ordered pair of answers.

    Attributes:
        entailment: The probability that the first answer entails the second.
        contradiction: The probability that the first answer contradicts the second.
        entails: The judge's verdict. Two answers share a cluster if it is true in both directions.
    """

    entailment: float
    contradiction: float
    entails: bool


SAME = Relation(1.0, 0.0, True)
DIFFERENT = Relation(0.0, 1.0, False)
