"""The fallback model runner, which recomputes each whole sequence at every decode step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from consensus.inference.engine.cached_runner import fork_cache_rows, get_last_logits_options
from consensus.inference.engine.model_runner import ModelRunner
from consensus.inference.layers.attention import Indices


class UncachedRunner(ModelRunner):
    """For models whose cache cannot be reordered."""

    max_length_spread = 0

    def __init__(self, model: Any) -> None:
        self._model, self._options = model, get_last_logits_options(model)

    def run_prefill(self, prompts: Sequence[Sequence[Sequence[int]]], prompt_indices: Indices) -> Tensor:
        self._ids, self._rows = torch.tensor([prompt for group in prompts for prompt in group]), prompt_indices.copy()
        return self._compute_logits()

    def run_decode(self, sequences: Indices, branches: Indices, tokens: Indices) -> Tensor:
        parents = fork_cache_rows(self._rows, sequences, branches, len(tokens))
        self._ids = torch.column_stack([self._ids[parents], torch.from_numpy(tokens)])
        return self._compute_logits()

    def _compute_logits(self) -> Tensor:
        output = self._model(input_ids=self._ids.to(self._model.device), use_cache=False, **self._options)
        logits: Tensor = output.logits[:, -1]
        return logits
