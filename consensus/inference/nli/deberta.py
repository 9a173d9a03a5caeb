"""An optimized DeBERTa-v3 sequence classifier. It gives the stock model's logits, at any length.

The last layer runs only for the first token, and padding exists only inside attention.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from consensus.inference.nli.encoder import (
    StateDict,
    WordEmbeddings,
    build_classifier_head,
    build_layers,
    compute_position_buckets,
    compute_position_scores,
)


def is_supported(config: Mapping[str, Any]) -> bool:
    """Return whether `config` describes a classifier with DeBERTa-v3's architecture."""
    attention_types = config.get("pos_att_type") or ()
    return bool(
        config.get("model_type") == "deberta-v2"
        and config.get("id2label")
        and config.get("relative_attention")
        and config.get("hidden_act") == config.get("pooler_hidden_act") == "gelu"
        and config.get("share_att_key")
        and config.get("position_buckets", 0) > 0
        and set(attention_types.split("|") if isinstance(attention_types, str) else attention_types) == {"c2p", "p2c"}
        and config.get("embedding_size", config["hidden_size"]) == config["hidden_size"]
        and not config.get("position_biased_input", True)
        and not config.get("type_vocab_size")
        and not config.get("conv_kernel_size")
    )


class OptimizedDeberta(nn.Module):
    def __init__(self, weights: StateDict, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.embeddings = WordEmbeddings(weights, config)
        self.layers = build_layers(weights, config)
        self.head = build_classifier_head(weights)
        self._head_count = config["num_attention_heads"]
        self._buckets = compute_position_buckets(
            config["max_position_embeddings"], config, self.embeddings.weight.device
        )

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        mask = attention_mask.bool()
        states = self.embeddings(input_ids[mask])
        all_tokens, first_token = (
            PackedLayout.from_mask(mask, self._head_count, query_count, self._buckets, states.dtype)
            for query_count in (mask.shape[1], 1)
        )
        for layer in self.layers:
            states = layer(states, first_token if layer is self.layers[-1] else all_tokens)
        logits: Tensor = self.head(states.float())
        return logits


class PackedLayout(NamedTuple):
    """Short sequences, concatenated without padding. Attention gathers them into padded arrays and back."""

    padding_bias: Tensor
    """[batch, 1, token]: added to the attention scores."""
    query_count: int
    """The number of leading tokens of each sequence that get an output."""
    output_rows: Tensor | slice
    input_index: Tensor
    """[3 * head, batch, token]: the index of each query, key and value among the projected [row, 3 * head]."""
    output_index: Tensor
    """[output row, head]: the index of each output among attention's [head, batch, query]."""
    buckets: Tensor

    @classmethod
    def from_mask(
        cls, mask: Tensor, head_count: int, query_count: int, buckets: Tensor, dtype: torch.dtype
    ) -> PackedLayout:
        rows = mask.flatten().cumsum(0).view_as(mask) - 1
        heads = torch.arange(3 * head_count, device=mask.device)
        query_mask = mask[:, :query_count].flatten()
        return cls(
            padding_bias=torch.where(mask[:, None], 0.0, -torch.inf).to(dtype),
            query_count=query_count,
            output_rows=rows[:, 0] if query_count == 1 else slice(None),
            input_index=rows * len(heads) + heads[:, None, None],
            output_index=query_mask.nonzero() + heads[:head_count] * len(query_mask),
            buckets=buckets,
        )

    def attend(self, projected: Tensor, position_keys: Tensor, position_queries: Tensor) -> Tensor:
        head_size = projected.shape[1] // len(self.input_index)
        scale = (3 * head_size) ** -0.5
        queries, keys, values = functional.embedding(self.input_index, projected.reshape(-1, head_size)).chunk(3)
        queries = queries[:, :, : self.query_count]
        bias = compute_position_scores(queries, position_keys, self.buckets.flip(0), keys.shape[2]) + self.padding_bias
        bias += compute_position_scores(keys, position_queries, self.buckets, self.query_count).mT
        # Unfused, with a float32 softmax: on a CPU, the fused and half-precision kernels are slow on short rows.
        scores = torch.baddbmm(
            bias.flatten(0, 1), queries.flatten(0, 1), keys.flatten(0, 1).mT, beta=scale, alpha=scale
        )
        probabilities = scores.float().softmax(2).to(values.dtype).view(bias.shape)
        return functional.embedding(self.output_index, (probabilities @ values).reshape(-1, head_size)).flatten(1)
