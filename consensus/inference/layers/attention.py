"""Tree attention and its KV cache.

A sequence group holds a few prompts and their continuations, with an append-only KV cache and a mask that limits each
token to its ancestors. Small groups keep the attention cost per token independent of the batch size. Groups of similar
length form a KV cache group, which takes one attention call per layer.
"""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

Indices = NDArray[np.intp]

MIN_PREFIX_TOKENS = 16
"""A shorter shared prefix is recomputed instead of cached."""
_ALIGNMENT = 16
"""The attention kernels need the key count to be a multiple of this."""


def get_common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


class CachedPrefix(NamedTuple):
    """The keys and values of a prompt prefix, by layer, each `[2, head, 1, token, head size]`."""

    ids: Sequence[int]
    cache: dict[int, Tensor]
    """May hold more tokens than `ids`."""


class SequenceGroup:
    """A trie of sorted prompts in depth-first order. Slot `j` is an ancestor of slot `i` if `j <= i < ends[j]`."""

    def __init__(self, prompts: Sequence[Sequence[int]]) -> None:
        self.prompts = prompts
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.leaves = []
        ends: dict[int, int] = {}
        path: list[int] = []
        for previous, prompt in pairwise([(), *prompts]):
            shared = get_common_prefix_length(previous, prompt)
            ends |= dict.fromkeys(path[shared:], len(self.ids))
            path[shared:] = range(len(self.ids), len(self.ids) + len(prompt) - shared)
            self.ids += prompt[shared:]
            self.positions += range(shared, len(prompt))
            self.leaves.append(path[-1])
        self.ends = [ends.get(slot, len(self.ids)) for slot in range(len(self.ids))]


class KVCacheGroup:
    def __init__(self, groups: Sequence[SequenceGroup], prefix: CachedPrefix, device: torch.device) -> None:
        self.prompt_lengths = np.array([len(group.ids) for group in groups])
        self.cached_lengths = np.full(len(groups), len(prefix.ids))
        self.ids, self.positions, ends = np.zeros((3, len(groups), self.prompt_lengths.max()), np.intp)
        for row, (group, size) in enumerate(zip(groups, self.prompt_lengths, strict=True)):
            self.ids[row, :size], self.positions[row, :size], ends[row, :size] = group.ids, group.positions, group.ends
        self._ends = torch.from_numpy(ends).to(device, torch.int32)
        self.cache = {layer: layer_cache[..., : len(prefix.ids), :] for layer, layer_cache in prefix.cache.items()}
        self.capacity = 0

    def allocate_slots(self, groups: Indices) -> Indices:
        """Allocate one slot for each entry of `groups`, which is sorted and may contain duplicates."""
        slots: Indices = self.cached_lengths[groups] + _rank_duplicates(groups)
        self.cached_lengths += np.bincount(groups, minlength=len(self.cached_lengths))
        if (required_capacity := int(self.cached_lengths.max())) > self.capacity:
            prompt_length = int(self.prompt_lengths.max())
            self.capacity = _align_count(
                max(required_capacity, prompt_length) + max((required_capacity - prompt_length) // 2, 64)
            )
        return slots

    def build_ancestor_mask(self, groups: Indices, slots: Indices) -> Tensor:
        """Return the `[token, slot]` mask of the slots that each of these prompt tokens attends to."""
        rows, token_slots = torch.from_numpy(np.stack([groups, slots])).to(self._ends.device)
        ends = self._ends[rows, : slots.max() + 1]
        token_slots = token_slots[:, None]
        visible: Tensor = (torch.arange(ends.shape[1], device=ends.device) <= token_slots) & (token_slots < ends)
        return visible

    def get_layer_cache(self, layer: int, key_values: Tensor) -> Tensor:
        """Return the cache of `layer`, `[2, head, group, slot, head size]`, grown to hold all allocated slots."""
        old_cache = self.cache.get(layer)
        if old_cache is not None and old_cache.shape[2:4] == (len(self.cached_lengths), self.capacity):
            return old_cache
        # Zero-initialized, because a NaN in an unused slot would propagate through the mask.
        new_cache = self.cache[layer] = key_values.new_zeros(
            *key_values.shape[:2], len(self.cached_lengths), self.capacity, key_values.shape[3]
        )
        if old_cache is not None:
            new_cache[..., : old_cache.shape[3], :] = old_cache
        return new_cache


class AttentionConfig(NamedTuple):
    """One layer's attention parameters."""

    scale: float | None
    is_sliding: bool
    softcap: float | None
    """The soft cap on attention logits (Gemma 2)."""
    sinks: Tensor | None
    """One extra attention logit per head, for a token with a zero value (GPT-OSS)."""

    def compute_output(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        if self.softcap is None and self.sinks is None:
            return functional.scaled_dot_product_attention(queries, keys, values, mask, scale=self.scale)
        scores = (queries @ keys.mT).float() * (self.scale or keys.shape[3] ** -0.5)
        scores = (scores if self.softcap is None else (scores / self.softcap).tanh() * self.softcap) + mask
        log_normalizer = scores.logsumexp(3, keepdim=True)
        if self.sinks is not None:
            by_head = self.sinks.float().view(len(keys), 1, -1)
            log_normalizer = log_normalizer.logaddexp(
                by_head.repeat(1, 1, queries.shape[2] // by_head.shape[2])[..., None]
            )
        return (scores - log_normalizer).exp().to(values.dtype) @ values


class AttentionMetadata:
    """The new tokens of one KV cache group in one forward pass, padded to the same count per sequence group."""

    def __init__(
        self,
        cache_group: KVCacheGroup,
        groups: Indices,
        slots: Indices,
        visible: Tensor,
        queries_per_kv_head: int,
        dtype: torch.dtype,
    ) -> None:
        self.token_count = len(groups)
        self._cache_group, self._slots, self._queries_per_kv_head = cache_group, (groups, slots), queries_per_kv_head
        self._group_slice = slice(groups[0], groups[-1] + 1)
        ranks = _rank_duplicates(groups)
        pad_indices = np.zeros((groups[-1] + 1 - groups[0], ranks.max() + 1), np.intp)
        unpad_indices = (groups - groups[0]) * pad_indices.shape[1] + ranks
        pad_indices.flat[unpad_indices] = range(self.token_count)
        indices = torch.from_numpy(
            np.concatenate([groups * cache_group.capacity + slots, unpad_indices, pad_indices.ravel()])
        )
        self._cache_indices, self._unpad_indices, self._pad_indices = indices.to(visible.device).split(
            [self.token_count, self.token_count, pad_indices.size]
        )
        visible = functional.pad(visible, (0, _align_count(int(slots.max()) + 1) - visible.shape[1]))
        self._visible, self._dtype, self._group_count = visible, dtype, len(pad_indices)
        self._mask = self._window_mask = self._to_additive_mask(visible)

    def apply_sliding_window(self, window: int, positions: Indices) -> None:
        """Build the mask for sliding-window layers. `positions` are the position ids of the new tokens."""
        cache_group, width = self._cache_group, self._visible.shape[1]
        if (padding := cache_group.capacity - cache_group.positions.shape[1]) > 0:
            cache_group.positions = np.pad(cache_group.positions, ((0, 0), (0, padding)))
        cache_group.positions[self._slots] = positions
        if positions.max() >= window:
            in_window = cache_group.positions[self._slots[0], :width] > positions[:, None] - window
            self._window_mask = self._to_additive_mask(
                self._visible & torch.from_numpy(in_window).to(self._visible.device)
            )

    def _to_additive_mask(self, visible: Tensor) -> Tensor:
        mask = torch.full(visible.shape, -torch.inf, dtype=self._dtype, device=visible.device).masked_fill_(visible, 0)
        rows = mask.index_select(0, self._pad_indices.repeat_interleave(self._queries_per_kv_head))
        return rows.view(1, self._group_count, -1, mask.shape[1])

    def compute_attention(self, layer: int, queries: Tensor, key_values: Tensor, config: AttentionConfig) -> Tensor:
        """Append `key_values` to the KV cache of `layer`, and return the attention output.

        `queries` and the output are `[KV head, token, query head per KV head, head size]`.
        `key_values` is `[2, KV head, token, head size]`.
        """
        mask = self._window_mask if config.is_sliding else self._mask
        # With a device map, this layer may be on a different device from the first layer.
        cache_indices, pad_indices, unpad_indices, mask = (
            tensor.to(queries.device) for tensor in (self._cache_indices, self._pad_indices, self._unpad_indices, mask)
        )
        cache = self._cache_group.get_layer_cache(layer, key_values)
        cache.flatten(2, 3).index_copy_(2, cache_indices, key_values)
        keys, values = cache[:, :, self._group_slice, : mask.shape[3]]
        # Query heads that share a KV head become extra query rows, which avoids copying the keys.
        rows = queries.index_select(1, pad_indices).view(*keys.shape[:2], -1, keys.shape[3])
        output = config.compute_output(rows, keys, values, mask)
        return output.reshape(len(queries), -1, *queries.shape[2:]).index_select(1, unpad_indices)


def compute_tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attention_metadata: Sequence[AttentionMetadata],
    sliding_layers: Collection[int],
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_unused: Any,
) -> tuple[Tensor, None]:
    """Implement transformers' attention interface: `[1, head, token, size]` in, `[1, token, head, size]` out."""
    sizes, width = [metadata.token_count for metadata in attention_metadata], value.shape[3]
    if width < key.shape[3]:  # As in DeepSeek's latent attention.
        value = functional.pad(value, (0, key.shape[3] - width))
    queries = torch.unflatten(query[0], 0, (key.shape[1], -1)).transpose(1, 2).split(sizes, dim=1)
    key_values = torch.cat([key, value]).split(sizes, dim=2)
    config = AttentionConfig(scaling, module.layer_idx in sliding_layers, softcap, s_aux)
    parts = zip(attention_metadata, queries, key_values, strict=True)
    output = [
        metadata.compute_attention(module.layer_idx, group_queries, group_key_values, config).transpose(0, 1)
        for metadata, group_queries, group_key_values in parts
    ]
    return torch.cat(output)[..., :width].flatten(1, 2)[None], None


def _rank_duplicates(sorted_values: Indices) -> Indices:
    """Return, for each element of `sorted_values`, the number of equal elements before it."""
    return np.arange(len(sorted_values)) - np.searchsorted(sorted_values, sorted_values)


def _align_count(count: int) -> int:
    return count + -count % _ALIGNMENT
