"""The model runner for models that do not support tree attention, such as those with recurrent layers.

Padding would corrupt a recurrent state, so all rows of a batch are at the same position.
"""

import copy
import inspect
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from consensus.inference.engine.gated_delta import enable_inplace_step
from consensus.inference.engine.model_runner import ModelRunner
from consensus.inference.layers.attention import MIN_PREFIX_TOKENS, Indices, get_common_prefix_length


def get_cache_argument_name(model: Any) -> str:
    accepted = inspect.signature(model.forward).parameters
    return next(name for name in ("cache", "cache_params", "past_key_values") if name in accepted)


def get_last_logits_options(model: Any) -> dict[str, int]:
    return {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}


def fork_cache_rows(rows: Indices, sequences: Indices, branches: Indices, count: int) -> Tensor:
    """Return the source cache row of each of `count` branches, and update `rows`, each sequence's row, in place."""
    parents = np.empty(count, np.intp)
    parents[branches] = rows[sequences]
    rows[sequences] = branches
    return torch.from_numpy(parents)


def get_rope_threshold(model: Any) -> int:
    """Return the length above which LongRoPE rescales all positions, which invalidates any cached prefix."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    layer_parameters = [parameters for parameters in rope.values() if isinstance(parameters, dict)] or [rope]
    return min(
        int(parameters["original_max_position_embeddings"])
        if parameters.get("rope_type") == "longrope"
        else sys.maxsize
        for parameters in layer_parameters
    )


class CachedRunner(ModelRunner):
    """Prefills each prompt once, and reorders the cache as beam search does.

    `use_prefix_cache` requires a model that can append several tokens to a non-empty cache in one forward pass.
    """

    max_length_spread = 24
    """Each token by which a prompt exceeds the shortest one costs a decode step."""

    def __init__(self, model: Any, use_prefix_cache: bool = False) -> None:
        self._model, self._use_prefix_cache, self._rope_threshold = model, use_prefix_cache, get_rope_threshold(model)
        self._cache_name, self._options = get_cache_argument_name(model), get_last_logits_options(model)
        self._cache: Any = None
        self._prefix: tuple[Sequence[int], Any] = (), None
        self._previous_prompt: Sequence[int] = ()
        enable_inplace_step(model)

    def run_prefill(self, prompts: Sequence[Sequence[Sequence[int]]], prompt_indices: Indices) -> Tensor:
        rows = [prompt for group in prompts for prompt in group]
        self._cache, self._rows, self._row_count = None, prompt_indices.copy(), len(rows)
        if cached_length := self._load_prefix(rows):
            self._cache.reorder_cache(torch.zeros(len(rows), dtype=torch.long, device=self._model.device))
        return self._compute_logits(torch.tensor([row[cached_length:] for row in rows]))

    def run_decode(self, sequences: Indices, branches: Indices, tokens: Indices) -> Tensor:
        parents = fork_cache_rows(self._rows, sequences, branches, len(tokens))
        if not parents.equal(torch.arange(self._row_count)):
            self._cache.reorder_cache(parents.to(self._model.device))
        self._row_count = len(tokens)
        return self._compute_logits(torch.from_numpy(tokens)[:, None])

    def release_batch(self) -> None:
        self._cache = None

    def _load_prefix(self, rows: Sequence[Sequence[int]]) -> int:
        """Load a common prefix of `rows` into the cache, and return its length.

        A recurrent state cannot be truncated, so a prefix that the previous batch also shares is preferred.
        """
        if not self._use_prefix_cache or len(rows[0]) > self._rope_threshold:
            return 0
        batch_prefix = rows[0][: min(get_common_prefix_length(rows[0][:-1], row) for row in rows)]
        recurring_prefix, self._previous_prompt = (
            batch_prefix[: get_common_prefix_length(batch_prefix, self._previous_prompt)],
            rows[0],
        )
        prefers_batch_prefix = len(rows) > 1 and len(batch_prefix) > len(recurring_prefix) + MIN_PREFIX_TOKENS
        prefix = batch_prefix if prefers_batch_prefix else recurring_prefix
        ids, cache = self._prefix
        if (
            not ids
            or get_common_prefix_length(ids, batch_prefix) < len(ids)
            or len(prefix) > len(ids) + MIN_PREFIX_TOKENS
        ):
            if len(prefix) <= MIN_PREFIX_TOKENS or self._compute_logits(torch.tensor([prefix])).isnan().any():
                self._cache = None
                return 0
            self._prefix = ids, cache = prefix, self._cache
        self._cache = copy.deepcopy(cache)
        return len(ids)

    def _compute_logits(self, ids: Tensor) -> Tensor:
        options = self._options | {self._cache_name: self._cache}
        output = self._model(input_ids=ids.to(self._model.device), use_cache=True, **options)
        self._cache = getattr(output, self._cache_name)
        logits: Tensor = output.logits[:, -1]
        return logits
