"""The model runner with tree attention, which computes the prefixes that prompts or samples share only once.

All new tokens of a batch pass through the linear layers as one unpadded sequence. `layers.attention` computes their
attention. A sequence is one continuation of a prompt. It can pause while others decode, and resume later.
"""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from consensus.inference.engine.cached_runner import get_rope_threshold
from consensus.inference.engine.config import EngineConfig
from consensus.inference.engine.model_runner import ModelRunner
from consensus.inference.layers.attention import (
    MIN_PREFIX_TOKENS,
    AttentionMetadata,
    CachedPrefix,
    Indices,
    KVCacheGroup,
    SequenceGroup,
    compute_tree_attention,
    get_common_prefix_length,
)
from consensus.inference.loader import override_attention, patch_attribute

ATTENTION_IMPLEMENTATION = "consensus_tree"
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Excludes cuDNN, which builds a plan per shape, because the shapes differ in every forward pass."""


def supports_tree_attention(model: Any) -> bool:
    """Return whether every layer is causal attention that depends only on position ids and the mask."""
    config = model.config.get_text_config()
    unsupported_fields = ("alibi", "num_kv_shared_layers", "index_topk", "conv_kernel", "lambda_std_dev")
    supported_layer_types = {"full_attention", "sliding_attention", "chunked_attention"}
    return bool(
        model.is_backend_compatible()
        and not getattr(model, "_is_stateful", False)
        and not any(getattr(config, name, None) for name in unsupported_fields)
        and set(getattr(config, "layer_types", None) or ()) <= supported_layer_types
    )


def _get_max_sequence_length(model: Any) -> int:
    """Return the length above which the model applies rules that depend on the forward pass's total length."""
    config = model.config.get_text_config()
    limits = [get_rope_threshold(model), getattr(config, "attention_chunk_size", None) or sys.maxsize]
    if getattr(config, "attn_temperature_tuning", False):
        limits.append(config.floor_scale - 1)
    return min(limits)


class _TokenLocation(NamedTuple):
    """The KV cache location of a prompt's last token."""

    cache_group: int
    group: int
    slot: int
    length: int


class TreeRunner(ModelRunner):
    """Keeps a small prefix cache across batches, so that few-shot examples are prefilled once."""

    shares_prompt_cache = True

    def __init__(self, model: Any, engine_config: EngineConfig) -> None:
        AttentionInterface.register(ATTENTION_IMPLEMENTATION, compute_tree_attention)
        self._model, self.max_sequence_length = model, _get_max_sequence_length(model)
        self._temperature_tuned_layers = [
            module for module in model.modules() if getattr(module, "attn_temperature_tuning", False)
        ]
        """Llama 4 layers that scale by token index, not position id. This is a no-op up to `max_sequence_length`."""
        self._device, self._dtype, self._config = model.device, model.dtype, engine_config
        config = model.config.get_text_config()
        self._queries_per_kv_head = config.num_attention_heads // (
            getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        )
        self._sliding_window = getattr(config, "sliding_window", None) or 0
        layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
        self._sliding_layers = {
            layer
            for layer, layer_type in enumerate(layer_types)
            if layer_type == "sliding_attention" and self._sliding_window
        }
        self._prefix_cache: deque[CachedPrefix] = deque(maxlen=4)
        self.release_batch()

    @contextmanager
    def open_batch(self) -> Iterator[None]:
        with super().open_batch(), override_attention(self._model, ATTENTION_IMPLEMENTATION), ExitStack() as patches:
            for module in self._temperature_tuned_layers:
                patches.enter_context(patch_attribute(module, "attn_temperature_tuning", False))
            yield

    def run_prefill(self, prompts: Sequence[Sequence[Sequence[int]]], prompt_indices: Indices) -> Tensor:
        first, last = prompts[0][0], prompts[-1][-1]
        common = first[: get_common_prefix_length(first, last)]
        if len(prompts) > 1 and len(common) - len(self._find_cached_prefix(common, common).ids) > MIN_PREFIX_TOKENS:
            self.run_prefill([[common]], prompt_indices[:0])
        locations = np.array(self._allocate_cache_groups([SequenceGroup(group) for group in prompts]))
        logits = self._prefill_chunks(*locations.T[:3])
        self.cache_bytes_per_token = sum(cache[:, :, 0, 0].nbytes for cache in self._cache_groups[0].cache.values())
        if not logits[0].isnan().any():  # A NaN in a cached prefix would propagate to every later prompt.
            self._cache_prefix(first, self._cache_groups[0])
        self._cache_group_indices, self._group_indices, slots, self._lengths = locations[prompt_indices].T
        width = max(cache_group.capacity for cache_group in self._cache_groups)
        self._visible_slots = torch.zeros(len(prompt_indices), width, dtype=torch.bool, device=self._device)
        for cache_group, sequences in self._split_by_cache_group(self._cache_group_indices):
            ancestors = cache_group.build_ancestor_mask(self._group_indices[sequences], slots[sequences])
            self._visible_slots[self._to_tensor(sequences), : ancestors.shape[1]] = ancestors
        return logits

    def run_decode(self, sequences: Indices, branches: Indices, tokens: Indices) -> Tensor:
        representatives = np.empty_like(tokens)
        representatives[branches] = sequences
        parts = list(self._split_by_cache_group(self._cache_group_indices[representatives]))
        slots = np.empty_like(tokens)
        for cache_group, members in parts:
            slots[members] = cache_group.allocate_slots(self._group_indices[representatives[members]])
        if (
            padding := max(cache_group.capacity for cache_group in self._cache_groups) - self._visible_slots.shape[1]
        ) > 0:
            self._visible_slots = functional.pad(self._visible_slots, (0, padding))
        self._visible_slots[self._to_tensor(sequences), self._to_tensor(slots[branches])] = True
        attention_metadata = []
        for cache_group, members in parts:
            visible = self._visible_slots[self._to_tensor(representatives[members]), : slots[members].max() + 1]
            attention_metadata.append(
                AttentionMetadata(
                    cache_group,
                    self._group_indices[representatives[members]],
                    slots[members],
                    visible,
                    self._queries_per_kv_head,
                    self._dtype,
                )
            )
        order = np.concatenate([members for _, members in parts])
        positions = self._lengths[representatives]
        self._lengths[sequences] += 1
        return self._compute_logits(attention_metadata, tokens[order], positions[order], np.argsort(order))

    def release_batch(self) -> None:
        self._cache_groups: list[KVCacheGroup] = []
        self._visible_slots = torch.empty(0)
        """`[sequence, slot]`: the slots of its sequence group that each sequence attends to."""

    def _allocate_cache_groups(self, groups: Sequence[SequenceGroup]) -> list[_TokenLocation]:
        """Assign `groups` to KV cache groups by cached prefix and by length, within a factor of two."""
        buckets: dict[object, list[SequenceGroup]] = {}
        for group in groups:
            cached_ids = self._find_cached_prefix(group.prompts[0], group.prompts[-1]).ids
            start = tuple(cached_ids[: len(cached_ids) - len(cached_ids) % MIN_PREFIX_TOKENS])
            buckets.setdefault((start, len(group.ids).bit_length()), []).append(group)
        max_groups = self._config.groups_per_cache
        partitions = [
            partition[start : start + max_groups]
            for partition in buckets.values()
            for start in range(0, len(partition), max_groups)
        ]
        self._cache_groups = [
            KVCacheGroup(
                partition, self._find_cached_prefix(partition[0].prompts[0], partition[-1].prompts[-1]), self._device
            )
            for partition in partitions
        ]
        locations = {
            group: (cache_index, row)
            for cache_index, partition in enumerate(partitions)
            for row, group in enumerate(partition)
        }
        return [
            _TokenLocation(*locations[group], leaf, group.positions[leaf] + 1)
            for group in groups
            for leaf in group.leaves
        ]

    def _prefill_chunks(self, cache_indices: Indices, leaf_groups: Indices, leaves: Indices) -> Tensor:
        """Prefill the prompts in chunks, and return the logits at each prompt's last token."""
        logits, completed_prompts = [], []
        while any(
            (cache_group.cached_lengths < cache_group.prompt_lengths).any() for cache_group in self._cache_groups
        ):
            attention_metadata: list[AttentionMetadata] = []
            tokens, outputs = [], []
            for cache_group, prompts in self._split_by_cache_group(cache_indices):
                group_budget = max(self._config.max_prefill_tokens // len(cache_group.prompt_lengths), 1)
                chunk_tokens = min(self._config.prefill_chunk_tokens, group_budget)
                counts = np.minimum(cache_group.prompt_lengths - cache_group.cached_lengths, chunk_tokens)
                if (
                    not counts.any()
                    or sum(metadata.token_count for metadata in attention_metadata) >= self._config.max_prefill_tokens
                ):
                    continue
                # Each leaf's offset from its group's cached tokens determines its index in this forward pass.
                offsets = leaves[prompts] - cache_group.cached_lengths[leaf_groups[prompts]]
                in_chunk = (offsets >= 0) & (offsets < chunk_tokens)
                starts = sum(metadata.token_count for metadata in attention_metadata) + counts.cumsum() - counts
                outputs.append((starts[leaf_groups[prompts]] + offsets)[in_chunk])
                completed_prompts.append(prompts[in_chunk])
                groups = np.repeat(np.arange(len(counts)), counts)
                slots = cache_group.allocate_slots(groups)
                attention_metadata.append(
                    AttentionMetadata(
                        cache_group,
                        groups,
                        slots,
                        cache_group.build_ancestor_mask(groups, slots),
                        self._queries_per_kv_head,
                        self._dtype,
                    )
                )
                tokens.append([cache_group.ids[groups, slots], cache_group.positions[groups, slots]])
            ids, positions = np.hstack(tokens)
            logits.append(self._compute_logits(attention_metadata, ids, positions, np.concatenate(outputs)))
        return torch.cat(logits)[self._to_tensor(np.argsort(np.concatenate(completed_prompts)))]

    def _split_by_cache_group(self, cache_indices: Indices) -> Iterator[tuple[KVCacheGroup, Indices]]:
        return (
            (self._cache_groups[cache_index], np.flatnonzero(cache_indices == cache_index))
            for cache_index in np.unique(cache_indices)
        )

    def _find_cached_prefix(self, first: Sequence[int], last: Sequence[int]) -> CachedPrefix:
        """Return the longest cached prefix of all prompts from `first` to `last`, excluding a prompt's last token."""
        common = first[: min(get_common_prefix_length(first, last), len(first) - 1)]
        longest_prefix = max(
            self._prefix_cache,
            key=lambda prefix: get_common_prefix_length(prefix.ids, common),
            default=CachedPrefix([], {}),
        )
        return longest_prefix._replace(ids=common[: get_common_prefix_length(longest_prefix.ids, common)])

    def _cache_prefix(self, prompt: Sequence[int], cache_group: KVCacheGroup) -> None:
        """Cache the group's first prompt. It evicts prefixes that it shares half of, which leaves one per template."""
        cache = {
            layer: layer_cache[:, :, :1, : len(prompt)].clone() for layer, layer_cache in cache_group.cache.items()
        }
        retained = [
            prefix
            for prefix in self._prefix_cache
            if 2 * get_common_prefix_length(prefix.ids, prompt) < len(prefix.ids)
        ]
        self._prefix_cache = deque([*retained, CachedPrefix(prompt, cache)], maxlen=self._prefix_cache.maxlen)

    def _compute_logits(
        self, attention_metadata: Sequence[AttentionMetadata], ids: Indices, positions: Indices, outputs: Indices
    ) -> Tensor:
        if self._sliding_layers:
            for metadata, group_positions in zip(
                attention_metadata,
                np.split(positions, np.cumsum([metadata.token_count for metadata in attention_metadata])),
                strict=False,
            ):
                metadata.apply_sliding_window(self._sliding_window, group_positions)
        with sdpa_kernel(_SDPA_BACKENDS):
            logits: Tensor = self._model(
                input_ids=self._to_tensor(ids[None]),
                position_ids=self._to_tensor(positions[None]),
                logits_to_keep=outputs,  # A NumPy array, so it works on whichever device holds the last layer.
                use_cache=False,
                attention_metadata=attention_metadata,
                sliding_layers=self._sliding_layers,
            ).logits[0]
        return logits

    def _to_tensor(self, indices: Indices) -> Tensor:
        return torch.from_numpy(indices).to(self._device)
