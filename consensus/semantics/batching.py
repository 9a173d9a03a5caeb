"""Interleave the comparison coroutines of many rows, so that the model receives full batches."""

from collections.abc import Callable, Generator, Sequence
from itertools import islice

from consensus.core.errors import RowError
from consensus.core.relations import Pair, Relation

type ComparisonCoroutine[T] = Generator[list[Pair], list[Relation], T]
"""A coroutine for one row, which yields lists of pairs and receives their relations."""


def run_batched[P, T](
    relate: Callable[[list[P]], Sequence[Relation | RowError]],
    coroutines: Sequence[Generator[list[P], list[Relation], T]],
) -> list[T | RowError]:
    """Return each coroutine's result. Each round advances all unfinished coroutines with one call to `relate`."""
    results: dict[int, T | RowError] = {}
    replies: dict[int, list[Relation] | None] = dict.fromkeys(range(len(coroutines)))
    while replies:
        requests = {}
        for index, reply in replies.items():
            try:
                requests[index] = next(coroutines[index]) if reply is None else coroutines[index].send(reply)
            except StopIteration as finished:
                results[index] = finished.value
            except RowError as error:
                results[index] = error
        relations = iter(relate([pair for pairs in requests.values() for pair in pairs]) if requests else ())
        replies = {}
        for index, pairs in requests.items():
            request_results = list(islice(relations, len(pairs)))
            valid_relations = [relation for relation in request_results if not isinstance(relation, RowError)]
            if len(valid_relations) == len(pairs):
                replies[index] = valid_relations
            else:
                results[index] = next(error for error in request_results if isinstance(error, RowError))
    return [results[index] for index in range(len(coroutines))]
