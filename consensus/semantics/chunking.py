"""Split passages that exceed a model's context window into overlapping chunks."""

import re
from collections.abc import Callable, Sequence
from functools import cache

from consensus.core.errors import RowError
from consensus.core.relations import Relation

_RESERVED_TOKENS = 16
"""Reserved for special tokens, and because a chunk may tokenize differently in isolation."""


def chunk_passages(
    claims: Sequence[tuple[str, str]], get_token_offsets: Callable[[str], list[int]], context_window: int
) -> list[list[tuple[str, str]]]:
    """Return, for each (passage, claim), the (chunk, claim) pairs that fit `context_window`."""
    get_cached_offsets = cache(get_token_offsets)
    return [
        [
            (chunk, claim)
            for chunk in _split_passage(
                passage, get_cached_offsets(passage), context_window - len(get_cached_offsets(claim)) - _RESERVED_TOKENS
            )
        ]
        for passage, claim in claims
    ]


def _split_passage(passage: str, token_offsets: Sequence[int], max_tokens: int) -> list[str]:
    """Cover `passage` with overlapping chunks of at most `max_tokens` tokens, each starting at a word boundary."""
    if len(token_offsets) <= max_tokens or max_tokens < 32:
        return [passage]
    overlap = max_tokens // 4
    boundaries = [*token_offsets, len(passage)]
    return [
        re.sub(
            r"^\S+ " if start else "^",
            "",
            passage[boundaries[start] : boundaries[min(start + max_tokens, len(token_offsets))]],
        )
        for start in range(0, len(token_offsets) - overlap, max_tokens - overlap)
    ]


def select_best_relation(results: Sequence[Relation | RowError]) -> Relation | RowError:
    relations = [result for result in results if not isinstance(result, RowError)]
    if len(relations) < len(results):
        return next(result for result in results if isinstance(result, RowError))
    return max(relations, key=lambda relation: relation.entailment)
