"""Length-sorted batching for the encoder models."""

from collections.abc import Iterator, Mapping


def batch_by_length(lengths: Mapping[int, float], max_tokens: int) -> Iterator[list[int]]:
    """Yield the keys of `lengths` in batches of similar length, longest first, of at most `max_tokens` once padded."""
    order = sorted(lengths, key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        count = max(1, int(max_tokens // lengths[order[start]]))
        yield order[start : start + count]
        start += count
