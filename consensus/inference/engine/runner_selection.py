"""Selects the fastest model runner whose logits match a reference forward pass."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from consensus.core.errors import ConsensusError, summarize_error
from consensus.inference.device import silence_transformers
from consensus.inference.engine.cached_runner import CachedRunner
from consensus.inference.engine.config import EngineConfig
from consensus.inference.engine.model_runner import ModelRunner
from consensus.inference.engine.seq2seq_runner import Seq2SeqRunner
from consensus.inference.engine.tree_runner import TreeRunner, supports_tree_attention
from consensus.inference.engine.uncached_runner import UncachedRunner
from consensus.inference.layers.attention import MIN_PREFIX_TOKENS

log = logging.getLogger("consensus")

_PROBE_PROMPTS = [[40, 41, 42, 43, 44], [40, 41, 42, 45, 46]]
_PROBE_PROMPT_INDICES, _PROBE_TOKENS = np.array([0, 0, 1]), np.array([66, 67, 68])
_MAX_RELATIVE_ERROR = {True: 1e-3, False: 0.2}
"""The maximum RMS error relative to the logits' standard deviation, for float32 (True) and half precision."""


def select_runner(network: Any, config: EngineConfig) -> ModelRunner:
    """Test the runners on a few tokens, since a config does not describe all of a model's behavior."""
    if network.config.is_encoder_decoder:
        return Seq2SeqRunner(network)
    if supports_tree_attention(network):
        if tree := _find_matching_runner(network, _PROBE_PROMPTS, lambda: TreeRunner(network, config)):
            return tree
        log.info("tree attention does not reproduce this model's logits; falling back to a slower runner")
    return select_fallback_runner(network)


def select_fallback_runner(network: Any) -> ModelRunner:
    prefixed_prompts = [[*range(50, 50 + MIN_PREFIX_TOKENS), *prompt] for prompt in _PROBE_PROMPTS]
    cached = _find_matching_runner(
        network, prefixed_prompts, lambda: CachedRunner(network, use_prefix_cache=True), lambda: CachedRunner(network)
    )
    return cached or UncachedRunner(network)


@torch.inference_mode()
@silence_transformers()
def _find_matching_runner(
    network: Any, prompts: list[list[int]], *factories: Callable[[], ModelRunner]
) -> ModelRunner | None:
    """Return the first runner from `factories` whose logits match the reference, or None."""
    try:
        input_ids = torch.from_numpy(np.column_stack([np.array(prompts)[_PROBE_PROMPT_INDICES], _PROBE_TOKENS])).to(
            network.device
        )
        expected = network(input_ids=input_ids, use_cache=False).logits[:, -1].float()
    except Exception as error:  # Model code may raise any exception type.
        raise ConsensusError(f"transformers cannot run this model: {summarize_error(error)}") from error
    sequences = np.arange(len(_PROBE_TOKENS))
    for create_runner in factories:
        with suppress(Exception):
            runner = create_runner()
            with runner.open_batch():
                runner.run_prefill([prompts], _PROBE_PROMPT_INDICES)
                actual = runner.run_decode(sequences, sequences, _PROBE_TOKENS).float()
            relative_error = (actual - expected).square().mean().sqrt() / expected.std()
            # If the reference itself is not finite, accept the runner: each affected row then reports the NaN.
            if relative_error <= _MAX_RELATIVE_ERROR[network.dtype == torch.float32] or not expected.isfinite().all():
                return runner
    return None
