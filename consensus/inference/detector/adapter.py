"""The file that stores a detector: the adapter's tensors, with its metadata in the safetensors header."""

from collections.abc import Mapping
from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from consensus.core.errors import ConsensusError, summarize_error
from consensus.data.writers import atomic_write

ADAPTER_FILENAME = "grounding.safetensors"
_FORMAT, _METADATA_KEY = 1, "consensus"
_PRETRAINED_DIRECTORY = Path(__file__).parent / "pretrained"


class AdapterMetadata(msgspec.Struct, frozen=True):
    base_model: str
    rank: int
    slope: float = 1.0
    offset: float = 0.0
    """Platt scaling: the log-odds that a text is supported are `offset - slope * its largest token logit`."""
    format: int = _FORMAT


def read_metadata(path: Path) -> AdapterMetadata:
    try:
        with safe_open(path, "numpy") as file:
            metadata = msgspec.json.decode((file.metadata() or {})[_METADATA_KEY], type=AdapterMetadata)
    except (OSError, KeyError, SafetensorError, msgspec.DecodeError) as error:
        raise ConsensusError(
            f"expected a detector from `consensus train --kind grounding` at {path}: {summarize_error(error)}"
        ) from error
    if metadata.format > _FORMAT:
        raise ConsensusError(f"{path} has format {metadata.format}, expected at most {_FORMAT}; upgrade consensus")
    return metadata


def find_adapter(base_model: str, directory: str | Path | None) -> Path | None:
    """Return the adapter in the user's `directory` if that is set, or else the one that ships for `base_model`."""
    if directory:
        return Path(directory, ADAPTER_FILENAME)
    paths = _PRETRAINED_DIRECTORY.glob("*.safetensors")
    return next((path for path in paths if read_metadata(path).base_model == base_model), None)


def compute_checksum(path: Path) -> str:
    return blake2b(path.read_bytes(), digest_size=4).hexdigest()


def save_adapter(path: Path, tensors: Mapping[str, Any], metadata: AdapterMetadata) -> None:
    from safetensors.torch import save_file

    half_precision = {name: tensor.detach().half().cpu() for name, tensor in tensors.items()}
    with atomic_write(path) as temporary_path:
        save_file(half_precision, temporary_path, {_METADATA_KEY: msgspec.json.encode(metadata).decode()})
