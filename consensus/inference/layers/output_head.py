"""Float32 output heads. In bfloat16, logits near 20 have a resolution of 1/8, which causes tied probabilities."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class _Float32Linear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self._weight = layer.weight.detach().float()
        self._bias = None if layer.bias is None else layer.bias.detach().float()

    def forward(self, rows: Tensor) -> Tensor:
        return functional.linear(rows.float(), self._weight, self._bias)


def upcast_classifier_head(network: Any) -> None:
    """Convert the classification head to float32. `network` must already be on its device."""
    for name, layer in list(network.named_modules()):
        if type(layer) is nn.Linear and layer.out_features == network.config.num_labels:
            network.set_submodule(name, _Float32Linear(layer))


class LabelHead:
    """Recomputes the logits of label tokens in float32. A full float32 output head would take gigabytes."""

    def __init__(self, network: Any) -> None:
        self._network = network
        layer = network.get_output_embeddings()
        is_half_linear = type(layer) is nn.Linear and layer.weight.dtype in (torch.bfloat16, torch.float16)
        self._layer = layer if is_half_linear and not layer.weight.is_meta else None

    @contextmanager
    def upcast_logits(self, token_ids: Sequence[int]) -> Iterator[None]:
        if (layer := self._layer) is None:
            yield
            return
        weight = layer.weight[list(token_ids)].detach().float()
        bias = None if layer.bias is None else layer.bias[list(token_ids)].detach().float()

        def recompute_logits(_: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
            logits = logits.float()
            logits[..., list(token_ids)] = functional.linear(inputs[0].to(weight), weight, bias).to(logits.device)
            return logits

        with self._network.get_output_embeddings().register_forward_hook(recompute_logits):
            yield
