"""First-match clustering by bidirectional entailment."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

from consensus.core.relations import CandidatePair, Pair, Relation
from consensus.semantics.batching import ComparisonCoroutine
from consensus.text.matching.equivalence import check_equivalence_by_rule, compute_answer_key
from consensus.text.values.parsing import extract_answer_value


class UniqueTexts(NamedTuple):
    """Samples deduplicated by normalized text. The `exact` judge needs no further clustering of plain text."""

    texts: list[str]
    """The first occurrence of each normalized text."""
    sample_indices: list[int]
    answer_index: int | None

    @classmethod
    def from_samples(
        cls, samples: Sequence[str], answer: str | None, key: Callable[[str], str] = compute_answer_key
    ) -> UniqueTexts:
        """Deduplicate `samples` by `key`. A sample with an empty key is distinct from all others."""
        positions: dict[str | int, int] = {}
        keys = {text: key(text) for text in dict.fromkeys(samples)}
        sample_indices = [
            positions.setdefault(keys[text] or index, len(positions)) for index, text in enumerate(samples)
        ]
        texts = [samples[sample_indices.index(position)] for position in positions.values()]
        return cls(texts, sample_indices, None if answer is None else positions.get(key(answer)))


def cluster_texts(
    question: str,
    texts: Sequence[str],
    answer: str | None = None,
    by_value: bool = True,
    known: dict[Pair, Relation] | None = None,
) -> ComparisonCoroutine[list[int]]:
    """Assign each text to the first cluster whose representative is equivalent to it, or to a new cluster."""
    clusters = [0] * len(texts)
    unassigned = list(range(len(texts)))
    for label in range(len(texts)):
        if not unassigned:
            break
        representative, *others = unassigned
        pairs = [_orient_pair(question, texts[representative], texts[other], answer) for other in others]
        equivalent_mask = yield from check_equivalence(pairs, {} if known is None else known)
        members = [representative]
        for other in compress(others, equivalent_mask):
            # "3" is equivalent to both "3 hours" and "3 minutes", but must not merge them into one cluster.
            members_to_check = members[1:] if by_value and extract_answer_value(question, texts[other]) else ()
            if all(
                check_equivalence_by_rule(question, texts[member], texts[other]) is not False
                for member in members_to_check
            ):
                members.append(other)
        unassigned = [other for other in others if other not in members]
        for member in members:
            clusters[member] = label
    return clusters


def find_answer_cluster(
    question: str, answer: str, texts: Sequence[str], clusters: Sequence[int], known: dict[Pair, Relation]
) -> ComparisonCoroutine[int | None]:
    """Return the first cluster whose representative is equivalent to `answer`, or None."""
    labels = sorted(set(clusters))
    equivalent_mask = yield from check_equivalence(
        [Pair(question, answer, texts[clusters.index(label)]) for label in labels], known
    )
    return next((label for label, matches in zip(labels, equivalent_mask, strict=True) if matches), None)


def _orient_pair(question: str, left: str, right: str, answer: str | None) -> Pair:
    """Choose the direction to classify first.

    Prefer `answer` as the premise, since other scores need that pair anyway. Otherwise prefer the shorter text, which
    is less likely to entail the other, so that the reverse direction can be skipped.
    """
    if answer in (left, right):
        return Pair(question, left, right) if left == answer else Pair(question, right, left)
    return CandidatePair(question, left, right) if len(left) <= len(right) else CandidatePair(question, right, left)


def check_equivalence(pairs: list[Pair], known: dict[Pair, Relation]) -> ComparisonCoroutine[list[bool]]:
    """Return whether each pair entails both ways. The reverse is classified only if the forward direction holds.

    Adds the exact forward relations to `known`, since scores need the same pairs.
    """
    if not pairs:
        return []
    forward = yield pairs
    known |= {pair: relation for pair, relation in zip(pairs, forward, strict=True) if type(pair) is Pair}
    candidates = [pair.swap_order() for pair, relation in zip(pairs, forward, strict=True) if relation.entails]
    backward = iter((yield candidates) if candidates else ())
    return [relation.entails and next(backward).entails for relation in forward]
