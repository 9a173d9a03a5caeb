"""Low-rank adapters (LoRA) for the encoder layers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

LORA_SCALE = 2.0


class LoraLinear(nn.Module):
    def __init__(self, base: nn.Linear, rank: int, dropout: float, generator: torch.Generator) -> None:
        super().__init__()
        self.base, self._dropout, device = base, dropout, base.weight.device
        initial = nn.init.kaiming_uniform_(torch.empty(rank, base.in_features), 5**0.5, generator=generator)
        self.down = nn.Parameter(initial.to(device))
        self.up = nn.Parameter(torch.zeros(base.out_features, rank, device=device))

    def forward(self, rows: Tensor) -> Tensor:
        reduced = rows @ self.down.to(rows.dtype).T
        output = self.base(rows).addmm_(reduced, self.up.to(rows.dtype).T, alpha=LORA_SCALE)
        return functional.dropout(output, self._dropout, self.training)

    @torch.no_grad()
    def merge_weights(self) -> nn.Linear:
        """Return the base layer with the low-rank update added to its weight, in place if that is float32."""
        merged = self.base.weight.float().addmm_(self.up, self.down, alpha=LORA_SCALE)
        self.base.weight = nn.Parameter(merged.to(self.base.weight.dtype), requires_grad=False)
        return self.base


class AdaptedNetwork(nn.Module):
    """A frozen network with `LoraLinear` layers. Its adapter is the parameters that require gradients, in float32."""

    def get_adapter(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def load_adapter(self, tensors: Mapping[str, Tensor]) -> None:
        for name, parameter in self.get_adapter().items():
            parameter.data.copy_(tensors[name])

    def merge_adapter(self) -> None:
        for name, module in list(self.named_modules()):
            if isinstance(module, LoraLinear):
                self.set_submodule(name, module.merge_weights())


def add_lora(layers: nn.ModuleList, rank: int, dropout: float) -> None:
    """Adapt the linear layers of each `EncoderLayer`. `dropout` applies where the base model has it."""
    generator = torch.Generator().manual_seed(0)
    for layer in layers:
        for name, probability in {"project": 0.0, "merge": dropout, "feed.0": 0.0, "feed.2": dropout}.items():
            base: Any = layer.get_submodule(name)
            layer.set_submodule(name, LoraLinear(base, rank, probability, generator))
