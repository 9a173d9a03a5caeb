"""Selects the chunks of a long context that fit the detector's token budget."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

type TokenIds = NDArray[np.int64]

_COVERED_TOKEN_DECAY = 0.3
"""Multiplies the weight of a query token each time that a selected chunk contains it."""
_LENGTH_PRIOR = 20
"""Added to a chunk's length before normalization, so that very short chunks are not preferred."""


def select_chunks(
    chunks: Sequence[TokenIds], headers: Sequence[int], queries: Sequence[TokenIds], token_budget: int
) -> list[int]:
    """Select chunks greedily by IDF-weighted token overlap, one for each query in round-robin order.

    Args:
        chunks: The token ids of each chunk of the context.
        headers: For each chunk, the index of its passage's first chunk, which is selected with it. That chunk holds
            the passage's number, title or table header.
        queries: The token ids of each sentence of the answer, and of the question.
        token_budget: The maximum total length of the selected chunks.

    Returns:
        The indices of the selected chunks, in ascending order.
    """
    lengths = np.array([len(chunk) for chunk in chunks])
    if lengths.sum() <= token_budget:
        return list(range(len(chunks)))
    vocabulary = np.unique(np.concatenate(queries))
    tokens, chunk_indices = np.concatenate(chunks), np.repeat(np.arange(len(chunks)), lengths)
    in_vocabulary = np.isin(tokens, vocabulary)
    incidence = np.zeros((len(chunks), len(vocabulary)), np.float32)
    incidence[chunk_indices[in_vocabulary], np.searchsorted(vocabulary, tokens[in_vocabulary])] = 1
    idf = np.log1p(len(chunks) / np.maximum(incidence.sum(0), 1))
    weights = [idf * np.isin(vocabulary, query) for query in queries]
    selected = np.zeros(len(chunks), bool)
    for step in range(len(chunks)):
        has_new_header = ~selected[headers] & (np.arange(len(chunks)) != headers)
        costs = lengths + lengths[headers] * has_new_header
        if not (candidates := ~selected & (costs <= token_budget)).any():
            break
        weight = weights[step % len(weights)]
        best = int(np.where(candidates, incidence @ weight / np.sqrt(_LENGTH_PRIOR + lengths), -1).argmax())
        selected[[best, headers[best]]] = True
        token_budget -= int(costs[best])
        weight[incidence[best] > 0] *= _COVERED_TOKEN_DECAY
    return [int(index) for index in np.flatnonzero(selected)]
