"""Groups requests into batches."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from consensus.inference.engine.scheduler import EncodedRequest
from consensus.inference.layers.attention import get_common_prefix_length


def scale_token_budget(items: Sequence[EncodedRequest], max_tokens: int) -> int:
    """Return the expected token count of a run of the sorted `items` that has `max_tokens` if no reply ends early."""
    common_token_count = len(items) * get_common_prefix_length(items[0].ids, items[-1].ids)
    expected_count = sum(item.expected_length for item in items) - common_token_count
    max_count = sum(item.max_total_length for item in items) - common_token_count
    return max_tokens * expected_count // max(max_count, 1)


def split_by_token_budget(
    items: Sequence[EncodedRequest], get_budget: Callable[[int, int], int]
) -> Iterator[list[EncodedRequest]]:
    """Split the sorted `items` into runs whose estimated token count, excluding the common prefix, is within budget.

    `get_budget` takes the length of the common prefix and the number of further tokens shared with the previous item.
    """
    common_length = get_common_prefix_length(items[0].ids, items[-1].ids)
    run, token_count = [items[0]], items[0].expected_length - common_length
    for previous, item in pairwise(items):
        shared_count = get_common_prefix_length(previous.ids, item.ids)
        token_count += item.expected_length - shared_count
        if token_count > get_budget(common_length, shared_count - common_length):
            yield run
            run, token_count = [], item.expected_length - common_length
        run.append(item)
    yield run


def batch_by_length(
    items: Sequence[EncodedRequest], max_tokens: int, rope_threshold: int, max_spread: int
) -> Iterator[list[EncodedRequest]]:
    """Yield batches for a runner in which each sequence has its own copy of the prompt's KV cache.

    Prompt lengths in a batch differ by at most `max_spread`. An item longer than `rope_threshold` is batched alone.
    """
    batch: list[EncodedRequest] = []
    batch_tokens = 0
    for item in sorted(items, key=lambda item: len(item.ids)):
        tokens = item.max_length * max(len(item.streams), 1)
        if item.max_length > rope_threshold:
            yield [item]
            continue
        if batch and (batch_tokens + tokens > max_tokens or len(item.ids) - len(batch[0].ids) > max_spread):
            yield batch
            batch, batch_tokens = [], 0
        batch.append(item)
        batch_tokens += tokens
    if batch:
        yield batch
