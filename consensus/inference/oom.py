"""Recovery from out-of-memory errors."""

import re
from collections.abc import Callable, Sequence

import torch

from consensus.core.errors import RowError

_OOM_PATTERN = re.compile(
    r"(?i)out of memory|(?:not enough|allocate|insufficient) memory|ALLOC(?:ATION)?_FAILED|bad.alloc"
    r"|invalid buffer size"
)
"""Only the CUDA allocator has an exception class. CPU, MPS, cuBLAS and cuDNN errors are matched by message."""


def retry_on_oom[T, R](function: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T]) -> list[R | RowError]:
    """Return `function(items)`, bisecting `items` when out of memory. An item that fails alone gets a `RowError`."""
    try:
        return list(function(items))
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and not _OOM_PATTERN.search(str(error)):
            raise
    # Retry outside the `except` block, whose traceback references the failed batch's tensors.
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if len(items) == 1:
        return [RowError("out of memory, even at batch size 1", retryable=True)]
    middle = len(items) // 2
    return retry_on_oom(function, items[:middle]) + retry_on_oom(function, items[middle:])
