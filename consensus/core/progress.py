"""A progress bar on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm


@contextmanager
def show_progress(total: int, initial: int = 0, enabled: bool = True) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances the bar. The bar appears only after one second."""
    with tqdm(total=total, initial=initial, unit=" rows", delay=1, mininterval=1, disable=not enabled) as bar:
        yield bar.update
