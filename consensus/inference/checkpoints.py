"""Training checkpoints: the trainable parameters, AdamW's state and the step count, in one safetensors file."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from consensus.data.writers import atomic_write


def save_checkpoint(
    path: Path, step_count: int, parameters: Mapping[str, Tensor], optimizer: torch.optim.AdamW
) -> None:
    tensors = {
        f"{key} {name}": value for name, tensor in parameters.items() for key, value in optimizer.state[tensor].items()
    }
    with atomic_write(path) as temporary_path:
        save_file({**tensors, **parameters, "steps": torch.tensor(step_count)}, temporary_path)


def restore_checkpoint(path: Path, parameters: Mapping[str, Tensor], optimizer: torch.optim.AdamW) -> int:
    """Load `path` into `parameters` and `optimizer`, and return its step count, or 0 if it does not exist."""
    if not path.exists():
        return 0
    tensors = load_file(path)
    for name, tensor in parameters.items():
        tensor.data.copy_(tensors[name])
        moments = {key: tensors[f"{key} {name}"].to(tensor.device) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[tensor] = moments | {"step": tensors[f"step {name}"]}
    return int(tensors["steps"])
