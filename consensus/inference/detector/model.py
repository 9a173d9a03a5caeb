"""Loads a detector and computes the token logits of answers."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file

from consensus.core.errors import NAN_OUTPUT_MESSAGE, ConsensusError, RowError
from consensus.inference.batching import batch_by_length
from consensus.inference.detector.encoding import Window, WindowEncoder
from consensus.inference.detector.network import DetectorNetwork
from consensus.inference.nli.checkpoint import read_deberta_checkpoint
from consensus.inference.oom import retry_on_oom


class TokenLogits(NamedTuple):
    offsets: NDArray[np.int32]
    """[token, 2]: character offsets in the answer."""
    unsupported: NDArray[np.float32]
    contradicted: NDArray[np.float32]
    """Conditional on the token being unsupported."""


def load_detector(
    base_model: str, rank: int, adapter_path: Path | None, device: torch.device, dtype: torch.dtype
) -> tuple[WindowEncoder, DetectorNetwork]:
    checkpoint = read_deberta_checkpoint(base_model)
    if not checkpoint or len(checkpoint.config["id2label"]) != 3:
        raise ConsensusError(
            "the detector needs a DeBERTa-v3 NLI model with three labels, model.safetensors and tokenizer.json, "
            f"got {base_model!r}"
        )
    network = DetectorNetwork(checkpoint.weights, checkpoint.config, rank, device, dtype)
    if adapter_path:
        network.load_adapter(load_file(adapter_path))
    return WindowEncoder(checkpoint.tokenizer_path), network.eval()


@torch.no_grad()
def compute_token_logits(network: DetectorNetwork, answers: Sequence[Sequence[Window]]) -> list[TokenLogits | RowError]:
    """Run each answer's windows, of which there is at least one, in batches of similar length."""
    windows = [window for answer in answers for window in answer]

    def forward(indices: Sequence[int]) -> list[NDArray[np.float32]]:
        batch = [windows[index] for index in indices]
        logits = network(*network.collate(batch)).cpu().numpy()
        return np.split(logits, np.cumsum([len(window.offsets) for window in batch[:-1]], dtype=int))

    outputs: dict[int, NDArray[np.float32] | RowError] = {}
    batch_tokens = 512 if network.device.type == "cpu" else 32768
    for indices in batch_by_length(dict(enumerate(window.features.shape[1] for window in windows)), batch_tokens):
        outputs.update(zip(indices, retry_on_oom(forward, indices), strict=True))
    ordered = (outputs[index] for index in range(len(windows)))
    return [_concatenate(answer, [next(ordered) for _ in answer]) for answer in answers]


def _concatenate(
    windows: Sequence[Window], outputs: Sequence[NDArray[np.float32] | RowError]
) -> TokenLogits | RowError:
    for error in (output for output in outputs if isinstance(output, RowError)):
        return error
    logits = np.concatenate([output for output in outputs if not isinstance(output, RowError)])
    if np.isnan(logits).any():
        return RowError(NAN_OUTPUT_MESSAGE)
    return TokenLogits(np.concatenate([window.offsets for window in windows]), logits[:, 0], logits[:, 1])
