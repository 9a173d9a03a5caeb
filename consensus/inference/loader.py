"""Loads a language model and its tokenizer by name, or copies a model that the user has loaded."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from consensus.core.config import PreloadedModel, Settings
from consensus.core.errors import ConsensusError, summarize_error
from consensus.inference.device import (
    check_missing_weights,
    read_model_config,
    select_device,
    select_dtype,
    select_hub_options,
    wrap_model_loading,
)
from consensus.inference.layers.linear import copy_with_shared_weights

_NON_GENERATIVE_PATTERN = re.compile("For(?:MaskedLM|PreTraining|QuestionAnswering|\\w+Classification)$")
_FINGERPRINT_SAMPLE_SIZE = 1024


def load_model(settings: Settings) -> tuple[Any, Any]:
    device, name = select_device(settings.device), settings.model
    config = read_model_config(name, settings.engine)
    for architecture in filter(_NON_GENERATIVE_PATTERN.search, config.get("architectures") or ()):
        raise ConsensusError(f"model must be a text generation model, got {name!r}, a {architecture}")
    options = {"dtype": select_dtype(device, settings.dtype, config.get("model_type", "")), **(settings.engine or {})}
    with wrap_model_loading(name):
        tokenizer = load_tokenizer(settings)
        model_class = AutoModelForSeq2SeqLM if config.get("is_encoder_decoder") else AutoModelForCausalLM
        network, loading_info = model_class.from_pretrained(name, **options, output_loading_info=True)
        check_missing_weights(name, loading_info)
        if "device_map" not in options:
            network.to(device)
    return network.eval(), tokenizer


def load_tokenizer(settings: Settings) -> Any:
    # With vLLM installed, Mistral models would default to the mistral-common tokenizer, which has no chat template.
    return AutoTokenizer.from_pretrained(settings.model, **select_hub_options(settings.engine), mistral_format=False)


def copy_loaded_model(loaded: PreloadedModel) -> tuple[Any, Any]:
    """Return a weight-sharing copy and the tokenizer. The user's model keeps its training mode and attention."""
    network, tokenizer = loaded
    if not hasattr(network, "can_generate") or not network.can_generate():
        raise ConsensusError(f"model must be a name or a generative transformers model, got {type(network).__name__}")
    try:
        tokenizer = tokenizer or AutoTokenizer.from_pretrained(network.name_or_path)
    except (OSError, ValueError) as error:
        raise ConsensusError(
            f"cannot load the model's tokenizer; pass it as tokenizer= ({summarize_error(error)})"
        ) from error
    return copy_with_shared_weights(network).eval(), tokenizer


@contextmanager
def override_attention(network: Any, implementation: str) -> Iterator[None]:
    original = network.config._attn_implementation
    network.set_attn_implementation(implementation)
    try:
        yield
    finally:
        network.set_attn_implementation(original)


@contextmanager
def patch_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def compute_fingerprint(network: Any) -> str:
    """Hash a strided sample of each parameter. A model in memory may have been trained since it was loaded."""
    digest = blake2b(digest_size=20)
    for tensor in (parameter.detach().flatten() for parameter in network.parameters() if not parameter.is_meta):
        digest.update(tensor[:: len(tensor) // _FINGERPRINT_SAMPLE_SIZE + 1].float().cpu().numpy().tobytes())
    return digest.hexdigest()
