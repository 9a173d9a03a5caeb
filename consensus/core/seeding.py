"""Random numbers as a function of (seed, row id, sample index), independent of batch size, order and workers."""

from bisect import bisect, bisect_left
from collections.abc import Sequence
from hashlib import blake2b
from itertools import accumulate

from consensus.core.requests import NO_TRUNCATION, Truncation


def derive_row_seed(seed: int, row_id: str) -> int:
    """Return a row's base seed, which fits in 32 bits for any server. Sample i uses this seed plus i."""
    return int(hash_to_uniform(f"{seed} {row_id}") * 2**30)


def hash_to_uniform(key: str) -> float:
    """Hash `key` to a uniform number in [0, 1)."""
    return int.from_bytes(blake2b(key.encode(), digest_size=6).digest()) / 2**48


def sample_indices(
    probabilities: Sequence[float],
    temperature: float,
    seed: int,
    samples: range,
    truncation: Truncation = NO_TRUNCATION,
) -> list[int]:
    """Sample from a categorical distribution, with a separate seed for each sample."""
    max_probability = max(probabilities)
    weights = [(probability / max_probability) ** (1 / temperature) for probability in probabilities]
    if truncation != NO_TRUNCATION:
        top_weights = sorted(weights, reverse=True)[: truncation.top_k or None]
        min_weight = top_weights[
            min(bisect_left(list(accumulate(top_weights)), truncation.top_p * sum(top_weights)), len(top_weights) - 1)
        ]
        weights = [weight * (weight >= min_weight) for weight in weights]
    cumulative_weights = list(accumulate(weights))
    return [
        bisect(cumulative_weights, hash_to_uniform(str(seed + index)) * cumulative_weights[-1]) for index in samples
    ]
