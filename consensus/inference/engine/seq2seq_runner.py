"""The model runner for encoder-decoder models, such as T5."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from consensus.inference.engine.cached_runner import fork_cache_rows, get_cache_argument_name
from consensus.inference.engine.model_runner import ModelRunner
from consensus.inference.layers.attention import Indices


class Seq2SeqRunner(ModelRunner):
    """Encodes each prompt once, and reorders the decoder's KV cache as beam search does."""

    def __init__(self, model: Any) -> None:
        self._model, self._cache_name = model, get_cache_argument_name(model)
        self.release_batch()

    def run_prefill(self, prompts: Sequence[Sequence[Sequence[int]]], prompt_indices: Indices) -> Tensor:
        rows = [torch.tensor(prompt) for group in prompts for prompt in group]
        ids = pad_sequence(rows, batch_first=True, padding_value=-1).to(self._model.device)
        self._attention_mask, self._rows = ids >= 0, prompt_indices.copy()
        self._encoder_states = self._model.get_encoder()(
            input_ids=ids.clamp(min=0), attention_mask=self._attention_mask
        )[0]
        config = self._model.generation_config
        start_token_id = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
        logits = self._compute_logits(np.full(len(rows), start_token_id))
        if config.forced_bos_token_id is not None:  # Every BART output starts with this token.
            logits = self._compute_logits(np.full(len(rows), config.forced_bos_token_id))
        return logits

    def run_decode(self, sequences: Indices, branches: Indices, tokens: Indices) -> Tensor:
        parents = fork_cache_rows(self._rows, sequences, branches, len(tokens)).to(self._model.device)
        self._cache.reorder_cache(parents)
        self._encoder_states, self._attention_mask = self._encoder_states[parents], self._attention_mask[parents]
        return self._compute_logits(tokens)

    def release_batch(self) -> None:
        self._cache: Any = None
        self._encoder_states = torch.empty(0)

    def _compute_logits(self, tokens: Indices) -> Tensor:
        output = self._model(
            encoder_outputs=BaseModelOutput(last_hidden_state=self._encoder_states),
            attention_mask=self._attention_mask,
            decoder_input_ids=torch.from_numpy(tokens)[:, None].to(self._model.device),
            use_cache=True,
            **{self._cache_name: self._cache},
        )
        self._cache = getattr(output, self._cache_name)
        logits: Tensor = output.logits[:, -1]
        return logits
