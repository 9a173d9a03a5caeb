"""Reads a DeBERTa-v3 checkpoint's files directly, since importing transformers' model classes takes seconds."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file
from torch import Tensor

from consensus.inference.nli.deberta import is_supported


class Checkpoint(NamedTuple):
    config: dict[str, Any]
    tokenizer_path: str
    weights: dict[str, Tensor]


def read_deberta_checkpoint(name: str) -> Checkpoint | None:
    """Return None if the Hub model or directory `name` is no DeBERTa-v3 classifier, or has another file format."""
    config_path = _fetch_file(name, "config.json")
    if not is_supported(config := json.loads(config_path.read_bytes())):
        return None
    revision = config_path.parent.name  # With the commit hash, a cached file needs no request.
    try:
        tokenizer_path = _fetch_file(name, "tokenizer.json", revision)
        weights = load_file(_fetch_file(name, "model.safetensors", revision))
    except EntryNotFoundError, FileNotFoundError:
        return None
    return Checkpoint(config, str(tokenizer_path), weights) if "classifier.weight" in weights else None


def _fetch_file(name: str, filename: str, revision: str | None = None) -> Path:
    if Path(name).is_dir():
        return Path(name, filename).resolve(strict=True)
    return Path(hf_hub_download(name, filename, revision=revision))
