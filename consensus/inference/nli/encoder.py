"""DeBERTa-v3's encoder layers, shared by the NLI classifier and the grounding detector.

The relative position embeddings are projected once, when a layer is built, and each batch uses only the distances
that occur in it.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

type StateDict = Mapping[str, Tensor]

_WORD_EMBEDDINGS = "deberta.embeddings.word_embeddings.weight"


class AttentionLayout(Protocol):
    """The memory layout of a batch's tokens, and the attention kernel for that layout."""

    @property
    def output_rows(self) -> Tensor | slice:
        """The input rows for which `attend` returns an output."""

    def attend(self, projected: Tensor, position_keys: Tensor, position_queries: Tensor) -> Tensor:
        """Map concatenated queries, keys and values `[token, 3 * hidden]` to outputs `[output row, hidden]`."""


class ConvertedWeights(Mapping[str, Tensor]):
    """Converts each weight when it is read, so that no unused copy stays in memory.

    The word embeddings keep the checkpoint's dtype: they are half of all weights, and a batch reads few rows.
    """

    def __init__(self, weights: StateDict, device: torch.device, dtype: torch.dtype) -> None:
        self._weights, self._device, self._dtype = weights, device, dtype

    def __getitem__(self, name: str) -> Tensor:
        return self._weights[name].to(self._device, None if name == _WORD_EMBEDDINGS else self._dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)


class WordEmbeddings(nn.Module):
    def __init__(self, weights: StateDict, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.weight = nn.Buffer(weights[_WORD_EMBEDDINGS])
        self.norm = build_layer_norm(weights, "deberta.embeddings.LayerNorm", config["layer_norm_eps"])

    def forward(self, input_ids: Tensor) -> Tensor:
        states: Tensor = self.norm(functional.embedding(input_ids, self.weight).to(self.norm.weight.dtype))
        return states


class EncoderLayer(nn.Module):
    def __init__(self, weights: StateDict, prefix: str, positions: Tensor, epsilon: float) -> None:
        super().__init__()
        query, key, value = (f"{prefix}.attention.self.{name}_proj" for name in ("query", "key", "value"))
        self.project: nn.Module = build_linear(weights, query, key, value)
        self.merge: nn.Module = build_linear(weights, f"{prefix}.attention.output.dense")
        self.feed: nn.Module = nn.Sequential(
            build_linear(weights, f"{prefix}.intermediate.dense"),
            nn.GELU(),
            build_linear(weights, f"{prefix}.output.dense"),
        )
        self.attention_norm = build_layer_norm(weights, f"{prefix}.attention.output.LayerNorm", epsilon)
        self.output_norm = build_layer_norm(weights, f"{prefix}.output.LayerNorm", epsilon)
        self.position_keys = nn.Buffer(build_linear(weights, key)(positions))
        self.position_queries = nn.Buffer(build_linear(weights, query)(positions))

    def forward(self, states: Tensor, layout: AttentionLayout) -> Tensor:
        attended = layout.attend(self.project(states), self.position_keys, self.position_queries)
        states = self.attention_norm(self.merge(attended).add_(states[layout.output_rows]))
        output: Tensor = self.output_norm(self.feed(states).add_(states))
        return output


def build_classifier_head(weights: StateDict) -> nn.Module:
    """Return the head in float32, since half-precision logits cause tied probabilities."""
    return nn.Sequential(build_linear(weights, "pooler.dense"), nn.GELU(), build_linear(weights, "classifier")).float()


def build_layers(weights: StateDict, config: Mapping[str, Any]) -> nn.ModuleList:
    epsilon, positions = config["layer_norm_eps"], weights["deberta.encoder.rel_embeddings.weight"]
    if "deberta.encoder.LayerNorm.weight" in weights:
        positions = build_layer_norm(weights, "deberta.encoder.LayerNorm", epsilon)(positions)
    prefixes = [f"deberta.encoder.layer.{index}" for index in range(config["num_hidden_layers"])]
    return nn.ModuleList(EncoderLayer(weights, prefix, positions, epsilon) for prefix in prefixes)


def build_linear(weights: StateDict, *names: str) -> nn.Linear:
    """Return a frozen layer whose output is the concatenation of the named layers' outputs."""
    layer = nn.Linear(1, 1)  # The meta device would import sympy, which is slow.
    for kind in ("weight", "bias"):
        tensors = [weights[f"{name}.{kind}"] for name in names]
        setattr(layer, kind, nn.Parameter(torch.cat(tensors) if names[1:] else tensors[0], requires_grad=False))
    layer.out_features, layer.in_features = layer.weight.shape
    return layer


def build_layer_norm(weights: StateDict, name: str, epsilon: float) -> nn.LayerNorm:
    layer = nn.LayerNorm(len(weights[f"{name}.weight"]), epsilon)
    layer.load_state_dict({kind: weights[f"{name}.{kind}"] for kind in ("weight", "bias")}, assign=True)
    return layer.requires_grad_(False)


def compute_position_buckets(length: int, config: Mapping[str, Any], device: torch.device) -> Tensor:
    """Return the row of the relative position table for each distance from `-length` to `length`."""
    bucket_count, max_distance = config["position_buckets"], config.get("max_relative_positions", -1)
    max_distance = max_distance if max_distance > 0 else config["max_position_embeddings"]
    distances, exact_range = torch.arange(-length, length + 1), bucket_count // 2
    fraction = (distances.abs().clamp(min=1) / exact_range).log() / math.log((max_distance - 1) / exact_range)
    logarithmic = ((fraction * (exact_range - 1)).ceil().long() + exact_range) * distances.sign()
    buckets = torch.where(distances.abs() <= exact_range, distances, logarithmic)
    return torch.clamp(buckets + bucket_count, 0, 2 * bucket_count - 1).to(device)


def compute_position_scores(tokens: Tensor, table: Tensor, buckets: Tensor, column_count: int) -> Tensor:
    """Return `[head, batch, i, j]`: `tokens[head, batch, i]` times the row of `table` for the distance `j - i`."""
    head_count, batch_size, length, head_size = tokens.shape
    center, width = len(buckets) // 2, length + column_count
    rows = functional.embedding(buckets[center - length + 1 : center + column_count + 1], table)
    products = torch.bmm(tokens.flatten(1, 2), rows.view(width, head_count, head_size).permute(1, 2, 0))
    strides = (batch_size * length * width, length * width, width - 1, 1)
    return products.as_strided((head_count, batch_size, length, column_count), strides, length - 1)
