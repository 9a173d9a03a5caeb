"""The engine's batch size limits. They affect throughput and memory use, but not which tokens are sampled."""

from typing import Any, NamedTuple

import torch


class EngineConfig(NamedTuple):
    """The defaults are for a CPU, which is compute-bound: one group per KV cache means that nothing is padded."""

    batch_size: int = 64
    max_batch_tokens: int = 6144
    """The expected token count of a batch, which assumes that most replies end early."""
    cache_bytes: int = 0
    """A batch may exceed `max_batch_tokens` while its KV cache fits in this size even if no reply ends early."""
    group_tokens: int = 100
    """The token budget of a sequence group, excluding shared prefixes."""
    groups_per_cache: int = 1
    speculative_rows: int = 40
    """A decode step costs about the same for up to this many rows, so speculative sequences fill it."""
    prefill_chunk_tokens: int = 256
    """Per sequence group and forward pass. Attention also computes the masked half of the chunk's square."""
    max_prefill_tokens: int = 1024
    """Per forward pass. A CPU slows down when the activations exceed its cache."""


GPU_CONFIG = EngineConfig(
    batch_size=1024,
    max_batch_tokens=32768,
    groups_per_cache=1024,
    speculative_rows=256,
    prefill_chunk_tokens=1024,
    max_prefill_tokens=32768,
)
"""A GPU is bound by kernel launches, so it uses a few large KV cache groups.

Each batch takes a forward pass per token of its longest reply, most of them nearly empty, so batches are large too.
"""


def select_config(network: Any, model_count: int) -> EngineConfig:
    """Return the limits for the device of `network`, which it shares with `model_count - 1` other language models."""
    if network.device.type != "cuda":
        return EngineConfig() if network.device.type == "cpu" else GPU_CONFIG
    # Free memory would vary between runs, and with it the batches and their rounding errors.
    memory_share = torch.cuda.get_device_properties(network.device).total_memory // model_count
    # The rest is for padding, activations and the NLI model.
    return GPU_CONFIG._replace(cache_bytes=max(memory_share - network.get_memory_footprint(), 0) // 3)
