"""Reject candidate pairs by running NLI without the question, which makes up most of a pair's tokens.

Most pairs in clustering are distinct answers, such as Paris and Lyon, which the model separates without the question.
"""

from collections.abc import Callable, Sequence

from consensus.core.errors import RowError
from consensus.core.relations import CandidatePair, Pair, Relation
from consensus.text.extraction.main_claim import is_yes_no_question, propose_equivalence
from consensus.text.normalization import normalize_text

_MIN_ENTAILMENT = 0.04
"""A pair below this entailment without its question is almost never equivalent with it."""
_MAX_LENGTH_RATIO = 1.25
"""The two answers' total length divided by the question's. Above this, the prefilter saves too few tokens."""


def prefilter_pairs(
    pairs: Sequence[Pair], classify: Callable[[list[tuple[str, str]]], list[Relation | RowError]]
) -> list[Relation | None]:
    """Return the relation of each pair that the prefilter rejects, and None for the others."""
    candidates = {index: (pair.first, pair.second) for index, pair in enumerate(pairs) if _should_prefilter(pair)}
    relation_by_index = dict(zip(candidates, classify(list(candidates.values())), strict=True))
    relations = map(relation_by_index.get, range(len(pairs)))
    return [
        relation if isinstance(relation, Relation) and relation.entailment < _MIN_ENTAILMENT else None
        for relation in relations
    ]


def _should_prefilter(pair: Pair) -> bool:
    """Exclude answers that share a word, which often match, and yes/no answers, which depend on the question."""
    return (
        isinstance(pair, CandidatePair)
        and len(pair.first) + len(pair.second) < _MAX_LENGTH_RATIO * len(pair.question)
        and _get_word_prefixes(pair.first).isdisjoint(_get_word_prefixes(pair.second))
        and not is_yes_no_question(pair.question)
        and not propose_equivalence(*pair)
    )


def _get_word_prefixes(text: str) -> set[str]:
    return {word[:4] for word in normalize_text(text).split() if len(word) > 2}
