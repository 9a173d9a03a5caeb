"""The arguments for `vllm.LLM`: defaults that suit k + 1 short sequences per prompt, and the user's overrides."""

import re
from collections.abc import Mapping
from typing import Any

from consensus.core.config import Settings

_MIN_BLOCK_SIZE = 16
"""The prefix cache matches whole blocks, 64 tokens by default, so each sequence prefills its last block again."""
_RECURRENT_KEY_PATTERN = re.compile("linear_|mamba_|ssm_")
_FIXED_BLOCK_KEY_PATTERN = re.compile("lora_rank|index_|sparse_attention")
"""Config keys of latent and sparse attention, whose kernels need their own block sizes."""
_PREFIX_CACHE_OPTIONS = ("block_size", "prefix_match_unit", "enable_mamba_shared_prefix_checkpoint")
_BLOCK_SIZE_ERROR_PATTERN = re.compile("block.size|prefix.match.unit", re.IGNORECASE)
_STATE_BLOCKS_ERROR_PATTERN = re.compile(r"exceeds available Mamba cache blocks \((\d+)\)")
_DEPLOYMENT_OPTIONS = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "distributed_executor_backend",
    "device_ids",
    "gpu_memory_utilization",
    "enforce_eager",
    "download_dir",
    "hf_token",
)
"""The options that describe the machine instead of the model, and so apply to a second model too."""


def get_user_options(settings: Settings) -> dict[str, Any]:
    inherited = {name: value for name, value in (settings.parent_engine or {}).items() if name in _DEPLOYMENT_OPTIONS}
    return inherited | dict(settings.engine or {})


def count_engine_gpus(settings: Settings) -> int:
    options = get_user_options(settings)
    return int(options.get("tensor_parallel_size", 1) * options.get("pipeline_parallel_size", 1))


def build_engine_options(
    settings: Settings, on_cpu: bool = False, config: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return the arguments for `vllm.LLM`, given the model's `config`. `settings.engine` overrides the defaults."""
    overrides = get_user_options(settings)
    # By default the KV cache fills the GPU, which leaves no memory for the judge model.
    memory_fraction = overrides.pop("gpu_memory_utilization", None) or (0.9 if settings.cluster == "exact" else 0.8)
    defaults: dict[str, Any] = {
        "dtype": settings.dtype or "auto",
        "enable_prefix_caching": True,
        "logprobs_mode": "raw_logprobs",
        "generation_config": "vllm",
        "gpu_memory_utilization": memory_fraction / settings.model_count,
        "max_model_len": -1,  # Fit to memory. By default, the model's full context window must fit.
        "language_model_only": True,  # Prompts are text, so a vision encoder is neither loaded nor profiled.
        "scheduling_policy": "priority",
    }
    if revision := overrides.get("revision"):
        defaults["tokenizer_revision"] = revision
    if on_cpu:  # On a CPU, a seeded request crashes the engine if its prefill is chunked.
        return defaults | {"enable_chunked_prefill": False} | overrides
    if match := re.fullmatch(r"cuda:(\d+)", settings.device or ""):
        defaults["device_ids"] = [int(match[1]) + offset for offset in range(count_engine_gpus(settings))]
    if config and "quantization_config" not in config and "quantization" not in overrides:
        # Avoids tied label probabilities. vLLM rejects it for a quantized head, and it is slow on a CPU.
        overrides["hf_overrides"] = {"head_dtype": "float32"} | overrides.get("hf_overrides", {})
    return defaults | _build_prefix_cache_options(config or {}) | overrides


def _build_prefix_cache_options(config: Mapping[str, Any]) -> dict[str, Any]:
    keys = [key for key, value in (config.get("text_config") or config).items() if value]
    if "num_attention_heads" not in keys or any(map(_FIXED_BLOCK_KEY_PATTERN.search, keys)):
        return {}
    if any(map(_RECURRENT_KEY_PATTERN.match, keys)):
        # A hybrid model's block is as large as its recurrent state: hundreds of tokens, more than most prompts.
        return {"prefix_match_unit": _MIN_BLOCK_SIZE, "enable_mamba_shared_prefix_checkpoint": True}
    return {"block_size": _MIN_BLOCK_SIZE}


def revise_engine_options(
    options: Mapping[str, Any], user_options: Mapping[str, Any], startup_error: str
) -> dict[str, Any] | None:
    """Return `options` without the default that `startup_error` rejects, or None if it rejects no default.

    These limits are known only once the engine has selected its kernels and measured its free memory.
    """
    revised = dict(options)
    if match := _STATE_BLOCKS_ERROR_PATTERN.search(startup_error):
        revised["max_num_seqs"] = user_options.get("max_num_seqs", int(match[1]))
    elif _BLOCK_SIZE_ERROR_PATTERN.search(startup_error):
        revised = {n: value for n, value in options.items() if n in user_options or n not in _PREFIX_CACHE_OPTIONS}
    return None if revised == options else revised
