"""Applying a batch function to a subset of a batch."""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress


def map_selected[T, R](
    function: Callable[[list[T]], Iterable[R]], items: Sequence[T], mask: Sequence[object], defaults: Iterable[R]
) -> list[R]:
    """Call `function` once on the `items` whose `mask` is true, and merge its results into `defaults` by index.

    `function` is not called if no item is selected, so it may load a model.
    """
    results = iter(function(list(compress(items, mask))) if any(mask) else ())
    return [next(results) if is_selected else default for is_selected, default in zip(mask, defaults, strict=True)]
