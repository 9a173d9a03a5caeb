"""The detector's forward pass: a frozen DeBERTa-v3 NLI model, input features, LoRA and a token-level head."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from consensus.inference.detector.encoding import FEATURE_SIZES, Window
from consensus.inference.layers.lora import AdaptedNetwork, add_lora
from consensus.inference.nli.encoder import (
    ConvertedWeights,
    StateDict,
    WordEmbeddings,
    build_classifier_head,
    build_layers,
    compute_position_buckets,
    compute_position_scores,
)

_LORA_DROPOUT = 0.1
_LENGTH_MULTIPLE = 16
"""CUDA's fused attention needs aligned rows."""


class Batch(NamedTuple):
    features: Tensor
    """[channel, window, token], padded with zeros."""
    answer_rows: Tensor
    """The answer tokens' indices in the flattened [window, token]."""


class DetectorNetwork(AdaptedNetwork):
    """Gives each answer token two logits: that it is unsupported, and, if so, that the context contradicts it."""

    def __init__(
        self, weights: StateDict, config: Mapping[str, Any], rank: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.device, self._dtype, self._config = device, dtype, config
        weights = ConvertedWeights(weights, device, dtype)
        self.embeddings = WordEmbeddings(weights, config)
        self.layers = build_layers(weights, config)
        add_lora(self.layers, rank, _LORA_DROPOUT)
        self.nli_head = build_classifier_head(weights)
        self._labels = [config["label2id"][label] for label in ("entailment", "neutral", "contradiction")]
        size = config["hidden_size"]
        self.feature_embeddings = nn.Parameter(torch.zeros(sum(FEATURE_SIZES), size, device=device))
        self.head_weight = nn.Parameter(torch.zeros(2, size, device=device))
        self.head_bias = nn.Parameter(torch.zeros(2, device=device))

    def collate(self, windows: Sequence[Window]) -> Batch:
        lengths = [window.features.shape[1] for window in windows]
        padded_length = -(-max(lengths) // _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE
        features, rows = np.zeros((len(windows[0].features), len(windows), padded_length), np.int64), []
        for index, (window, length) in enumerate(zip(windows, lengths, strict=True)):
            features[:, index, :length] = window.features
            rows.append(index * padded_length + np.arange(length - 1 - len(window.offsets), length - 1))
        return Batch(*(torch.from_numpy(array).to(self.device) for array in (features, np.concatenate(rows))))

    def forward(self, features: Tensor, answer_rows: Tensor) -> Tensor:
        ids, *channels = features
        states = self.embeddings(ids.flatten())
        indicators = torch.cat([functional.one_hot(*pair) for pair in zip(channels, FEATURE_SIZES, strict=True)], 2)
        states = states + (indicators.flatten(0, 1).float() @ self.feature_embeddings).to(self._dtype)
        layout = _PaddedLayout(
            torch.where(ids == self._config["pad_token_id"], -1e4, 0.0).to(self._dtype)[:, None],
            compute_position_buckets(ids.shape[1], self._config, self.device),
            self._config["num_attention_heads"],
        )
        for layer in self.layers:
            states = layer(states, layout._replace(output_rows=answer_rows) if layer is self.layers[-1] else layout)
        states = states.float()
        # The pretrained NLI head, applied to each token, is the prior. The adapter's head learns the residual.
        entailment, neutral, contradiction = self.nli_head(states)[:, self._labels].T
        prior = torch.stack([torch.logaddexp(neutral, contradiction) - entailment, contradiction - neutral], 1)
        return prior + functional.linear(states, self.head_weight, self.head_bias)


class _PaddedLayout(NamedTuple):
    """Long sequences of similar length, padded to one length."""

    padding_bias: Tensor
    """[batch, 1, token]: added to the attention scores."""
    buckets: Tensor
    head_count: int
    output_rows: Tensor | slice = slice(None)

    def attend(self, projected: Tensor, position_keys: Tensor, position_queries: Tensor) -> Tensor:
        batch_size, _, length = self.padding_bias.shape
        heads = projected.view(batch_size, length, 3, self.head_count, -1).permute(2, 3, 0, 1, 4).contiguous()
        # All heads' position scores take up to 200 MB. On a CPU, one head's at a time stay in the cache.
        group_count = self.head_count if projected.is_cpu else 1
        groups = (
            heads.chunk(group_count, 1),
            position_keys.chunk(group_count, 1),
            position_queries.chunk(group_count, 1),
        )
        attended = torch.cat(list(map(self._attend_heads, *groups, strict=True)))
        return attended.permute(1, 2, 0, 3).reshape(len(projected), -1)[self.output_rows]

    def _attend_heads(self, heads: Tensor, position_keys: Tensor, position_queries: Tensor) -> Tensor:
        queries, keys, values = heads.unbind()
        length, scale = queries.shape[2], (3 * queries.shape[3]) ** -0.5
        bias = compute_position_scores(queries, position_keys * scale, self.buckets.flip(0), length) + self.padding_bias
        bias += compute_position_scores(keys, position_queries * scale, self.buckets, length).mT
        return functional.scaled_dot_product_attention(queries, keys, values, bias, scale=scale)
