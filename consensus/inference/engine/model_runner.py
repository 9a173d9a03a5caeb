"""The interface between the engine and a model's forward pass."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from consensus.inference.layers.attention import Indices


class ModelRunner:
    max_sequence_length = sys.maxsize
    """The limit on the total token count of a prompt and its reply."""
    shares_prompt_cache = False
    """Whether a prompt's sequences share its KV cache, instead of each holding a copy."""
    cache_bytes_per_token = sys.maxsize
    """The KV cache size of one token, if a prefill has measured it."""
    max_length_spread: int | None = None
    """The maximum difference between prompt lengths, if all rows of a batch must be at the same position."""

    @contextmanager
    def open_batch(self) -> Iterator[None]:
        """Set up the model for one batch, and release the batch's memory on exit."""
        try:
            yield
        finally:
            self.release_batch()

    def run_prefill(self, prompts: Sequence[Sequence[Sequence[int]]], prompt_indices: Indices) -> Tensor:
        """Return each prompt's next-token logits.

        `prompts` is sorted and split into sequence groups. `prompt_indices` maps each sequence to its prompt.
        """
        raise NotImplementedError

    def run_decode(self, sequences: Indices, branches: Indices, tokens: Indices) -> Tensor:
        """Append one of `tokens` to each branch, and return each branch's next-token logits.

        `branches` maps each of `sequences` to its branch. A branch's sequences are identical so far, and branches are
        ordered by prompt. A sequence omitted from one call can resume later only if `shares_prompt_cache` is true.
        """
        raise NotImplementedError

    def release_batch(self) -> None:
        """Free the batch's KV cache."""
