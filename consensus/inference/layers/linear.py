"""Linear layers that use oneDNN kernels on the CPU."""

import copy
from itertools import chain

import torch
from torch import Tensor, nn

from consensus.inference.device import has_cpu_avx2, has_cpu_bfloat16


class PackedLinear(nn.Module):
    """Packs its weights once. `nn.Linear` repacks them per call, which dominates the cost for small batches."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), None)
        self._bias = None if bias is None else bias.detach()

    def forward(self, rows: Tensor) -> Tensor:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, self._packed, self._bias, "none", [], "")
        return product


class OneDNNLinear(nn.Linear):
    """Calls oneDNN for float32. torch uses MKL, which is twice as slow for small batches on some CPUs."""

    def forward(self, rows: Tensor) -> Tensor:
        if torch.is_grad_enabled() or rows.dtype != self.weight.dtype or not rows.numel():
            return super().forward(rows)
        product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, self.weight, self.bias, "none", [], "")
        return product


def copy_with_shared_weights[T: nn.Module](network: T) -> T:
    """Return a deep copy of `network` that shares its parameters and buffers."""
    return copy.deepcopy(network, {id(tensor): tensor for tensor in chain(network.parameters(), network.buffers())})


def optimize_linear_layers(model: nn.Module, allow_packing: bool = True) -> None:
    """Replace the CPU linear layers of `model` with oneDNN layers, in place.

    Packing copies the weights into an opaque format, so it is used only for bfloat16 with native CPU support.
    """
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) is not nn.Linear or not layer.weight.is_cpu:
                continue
            if layer.weight.dtype == torch.bfloat16 and allow_packing and has_cpu_bfloat16():
                setattr(parent, name, PackedLinear(layer.weight, layer.bias))
            elif layer.weight.dtype == torch.float32 and has_cpu_avx2() and type(layer.weight) is nn.Parameter:
                layer.__class__ = OneDNNLinear  # Preserves the layer's hooks and tied weights.
