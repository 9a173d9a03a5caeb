"""Loads an NLI model: DeBERTa-v3 directly from its files, and any other through transformers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer
from torch import nn

from consensus.core.errors import ConsensusError
from consensus.inference.device import check_missing_weights, convert_loading_errors, wrap_model_loading
from consensus.inference.layers.output_head import upcast_classifier_head
from consensus.inference.nli import deberta
from consensus.inference.nli.checkpoint import read_deberta_checkpoint
from consensus.inference.nli.encoder import ConvertedWeights, StateDict


class NLIModel(NamedTuple):
    config: Mapping[str, Any]
    weights: StateDict
    context_window: int
    load_tokenizer: Callable[[], Tokenizer]
    stock_network: nn.Module | None = None
    """The network from transformers, for an architecture that `OptimizedDeberta` does not implement."""


def load_nli_model(name: str, device: torch.device, dtype: torch.dtype) -> NLIModel:
    with convert_loading_errors(name):
        if checkpoint := read_deberta_checkpoint(name):
            config, weights = checkpoint.config, ConvertedWeights(checkpoint.weights, device, dtype)
            load_tokenizer = partial(Tokenizer.from_file, checkpoint.tokenizer_path)
            return NLIModel(config, weights, config["max_position_embeddings"], load_tokenizer)
    return _load_with_transformers(name, device, dtype)


def _load_with_transformers(name: str, device: torch.device, dtype: torch.dtype) -> NLIModel:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    with wrap_model_loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name)
        network, loading_info = AutoModelForSequenceClassification.from_pretrained(
            name, dtype=dtype, output_loading_info=True
        )
        backend_tokenizer = tokenizer.backend_tokenizer
    config = network.config.to_dict() | {"pad_token_id": tokenizer.pad_token_id}
    find_label_indices(name, config["id2label"])  # A better error than missing weights, for a model of another task.
    check_missing_weights(name, loading_info)
    context_window = min(tokenizer.model_max_length, config.get("max_position_embeddings", 512))
    model = NLIModel(config, network.to(device).state_dict(), context_window, lambda: backend_tokenizer)
    if deberta.is_supported(config):
        return model
    upcast_classifier_head(network)
    return model._replace(stock_network=network.eval())


def find_label_indices(name: str, labels: Mapping[Any, str]) -> tuple[int, int | None]:
    """Return the indices of entailment and contradiction. A binary model has no contradiction label."""
    indices = {label.casefold()[:6]: int(index) for index, label in labels.items()}
    if "entail" not in indices:
        label_names = ", ".join(list(labels.values())[:5])
        raise ConsensusError(
            f"{name} is not an NLI model with named labels: its config has {label_names}, not entailment"
        )
    return indices["entail"], indices.get("contra")
