"""Inference with a trained detector."""

import threading
from collections.abc import Sequence
from pathlib import Path

import torch

from consensus.core.errors import RowError
from consensus.inference.detector.adapter import read_metadata
from consensus.inference.detector.encoding import GroundingInput
from consensus.inference.detector.model import TokenLogits, compute_token_logits, load_detector
from consensus.inference.device import convert_loading_errors, select_device, select_dtype
from consensus.inference.layers.linear import optimize_linear_layers
from consensus.inference.layers.quantization import should_use_int8
from consensus.inference.nli.int8_cascade import VALIDATED_MODELS, quantize_model

MAX_INPUT_CHARACTERS = 2_000_000
_CALIBRATION_INPUT = GroundingInput(
    "Can I bring a dog, and what does it cost?",
    [
        "| Room | Per night |\n|---|---|\n| Double | $84.50 |\nNo pets are allowed, except guide dogs (May 2019).",
        '{"name": "Hotel Aurora", "stars": 3.5, "parking": false, "url": "https://aurora.example/faq"}',
    ],
    "Sorry! According to passage 1, only guide dogs are allowed.\n- Two nights cost $169 [2], with free Wi-Fi in Oslo.",
)
"""Used only to measure each channel's activation range for int8."""


class Detector:
    def __init__(self, path: Path, device: str | None = None, dtype: str | None = None) -> None:
        self._metadata = metadata = read_metadata(path)
        torch_device = select_device(device)
        torch_dtype = select_dtype(torch_device, dtype)
        with convert_loading_errors(metadata.base_model):
            self._encoder, self._network = load_detector(
                metadata.base_model, metadata.rank, path, torch_device, torch_dtype
            )
        self._network.merge_adapter()
        if (
            dtype is None
            and metadata.base_model in VALIDATED_MODELS
            and torch_device.type == "cpu"
            and should_use_int8()
        ):
            batch = self._network.collate(self._encoder.encode(_CALIBRATION_INPUT))
            with torch.no_grad():
                self._network = quantize_model(self._network, batch._asdict())
        optimize_linear_layers(self._network)
        self._lock = threading.Lock()

    def predict(self, items: Sequence[GroundingInput]) -> list[TokenLogits | RowError]:
        """Return each answer's token logits. The maximum over a text is the calibrated logit that it is unsupported."""
        results: dict[int, TokenLogits | RowError] = {}
        windows = {}
        with self._lock:
            for index, item in enumerate(items):
                if (length := sum(map(len, (*item.passages, *item.background)))) > MAX_INPUT_CHARACTERS:
                    message = f"context and messages must have at most {MAX_INPUT_CHARACTERS:,} characters"
                    results[index] = RowError(f"{message}, got {length:,}")
                elif encoded := self._encoder.encode(item):
                    windows[index] = encoded
                else:
                    results[index] = RowError(f"answer must contain text, got {item.answer[:20]!r}")
            results.update(zip(windows, compute_token_logits(self._network, list(windows.values())), strict=True))
        return [self._calibrate_logits(results[index]) for index in range(len(items))]

    def _calibrate_logits(self, logits: TokenLogits | RowError) -> TokenLogits | RowError:
        if isinstance(logits, RowError):
            return logits
        return logits._replace(unsupported=logits.unsupported * self._metadata.slope - self._metadata.offset)
