"""Int8 linear layers, which run twice as fast as floating point on some CPUs.

Quantization is static, from calibration inputs, so a row's output does not depend on its batch. A few outlier channels
have 100 times the range of the others, which a shared scale would round to zero, so they are handled separately.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from consensus.inference.device import has_cpu_avx2

_UINT8_MAX = 255
_RANGE_MARGIN = 1.75
"""The ratio of the representable range to the calibration range. Values outside it are clipped."""
_OUTLIER_CHANNELS = 64
"""Constant across layers, so that all layers reuse the same oneDNN kernels."""
_GELU_MIN = -0.17


def should_use_int8() -> bool:
    """Return whether int8 is faster on this CPU. With AMX, bfloat16 matrix products are not the bottleneck."""
    return has_cpu_avx2() and not torch.cpu.get_capabilities().get("amx_tile")


def _get_max_weight() -> int:
    """Return the weight limit. Without VNNI, pairs of products accumulate in int16, which overflows above 64."""
    return 127 if torch.cpu.get_capabilities().get("avx512_vnni") else 64


class Int8Linear(nn.Module):
    """Quantizes each input channel to a uint8 column. An outlier channel's range is split over several columns."""

    def __init__(self, weight: Tensor, bias: Tensor, calibration_inputs: Tensor) -> None:
        super().__init__()
        weight = weight.float()
        low, high = calibration_inputs.float().aminmax(dim=0)
        span = (high - low).clamp(min=(high - low).median()) * _RANGE_MARGIN
        range_min = (low + high - span) / 2
        # A channel with smaller weights tolerates a larger quantization step.
        channel, rank = _allocate_columns(span * torch.linalg.vector_norm(weight, dim=0))
        step = (span / channel.bincount() / _UINT8_MAX)[channel]
        self._extra_channels = channel[len(span) :]
        self._inverse_scale, self._offset = 1 / step, 0.5 - range_min[channel] / step - rank * _UINT8_MAX
        self.matmul = _Int8Matmul(
            self._append_extra_columns(weight).mul_(step),
            bias + weight @ range_min,
            self.quantize_input(calibration_inputs),
        )

    def _append_extra_columns(self, rows: Tensor) -> Tensor:
        return torch.cat([rows, rows.gather(1, self._extra_channels.expand(len(rows), -1))], 1)

    def quantize_input(self, rows: Tensor) -> Tensor:
        steps = torch.addcmul(self._offset, self._append_extra_columns(rows), self._inverse_scale)
        return steps.clamp_(0, _UINT8_MAX).int().to(torch.uint8)  # Only these two casts are vectorized.

    def forward(self, rows: Tensor) -> Tensor:
        return self.matmul.multiply(self.quantize_input(rows), rows.dtype)


class Int8FeedForward(nn.Module):
    """Fused linear, GELU and linear layers. The first matrix product outputs the quantized input of the second.

    That output has a single scale, so the outlier neurons that would enlarge it are computed in floating point.
    """

    def __init__(
        self, up_projection: nn.Linear, down_projection: nn.Linear, calibration_inputs: Tensor, gelu_outputs: Tensor
    ) -> None:
        super().__init__()
        high = gelu_outputs.amax(0).float()
        outliers, inliers = high.argsort(descending=True).split([_OUTLIER_CHANNELS, len(high) - _OUTLIER_CHANNELS])
        self._scale = (float(high[inliers].max()) * _RANGE_MARGIN - _GELU_MIN) / _UINT8_MAX
        self._zero_point = round(-_GELU_MIN / self._scale)
        self._up_projection = Int8Linear(up_projection.weight[inliers], up_projection.bias[inliers], calibration_inputs)
        weight = (
            down_projection.weight.gather(1, inliers.expand(down_projection.out_features, -1)).float().mul_(self._scale)
        )
        self._down_projection = _Int8Matmul(
            weight,
            down_projection.bias - weight.sum(1) * self._zero_point,
            self._compute_activations(calibration_inputs),
        )
        self._outlier_weights = (
            up_projection.weight[outliers],
            up_projection.bias[outliers],
            down_projection.weight[:, outliers].T.contiguous(),
        )

    def forward(self, rows: Tensor) -> Tensor:
        up_weight, bias, down_weight = self._outlier_weights
        outlier_activations = functional.gelu(functional.linear(rows, up_weight, bias))
        return self._down_projection.multiply(self._compute_activations(rows), rows.dtype).addmm_(
            outlier_activations, down_weight
        )

    def _compute_activations(self, rows: Tensor) -> Tensor:
        return self._up_projection.matmul.multiply(
            self._up_projection.quantize_input(rows), None, self._scale, self._zero_point, "gelu"
        )


class _Int8Matmul:
    """An int8 matrix product. The bias corrects the weight rounding error at the mean calibration input."""

    def __init__(self, weight: Tensor, bias: Tensor, calibration_inputs: Tensor) -> None:
        self._scales = torch.maximum(weight.amax(1), -weight.amin(1)).clamp(min=1e-12) / _get_max_weight()
        mean_input = calibration_inputs.float().mean(0)
        exact_output = weight @ mean_input
        rounded_weight = weight.div_(self._scales[:, None]).round_()
        self._bias = bias + exact_output - rounded_weight @ mean_input * self._scales
        self._packed = torch.ops.onednn.qlinear_prepack(rounded_weight.to(torch.int8), None)
        self._zero_points = torch.zeros(len(rounded_weight), dtype=torch.long)

    def multiply(
        self,
        columns: Tensor,
        dtype: torch.dtype | None,
        scale: float = 1,
        zero_point: int = 0,
        activation: str = "none",
    ) -> Tensor:
        """Return the product as `dtype`, or, if that is None, as uint8 with the given `scale` and `zero_point`."""
        product: Tensor = torch.ops.onednn.qlinear_pointwise(
            columns,
            1.0,
            0,
            self._packed,
            self._scales,
            self._zero_points,
            self._bias,
            scale,
            zero_point,
            dtype,
            activation,
            [],
            "none",
        )
        return product


def _allocate_columns(sensitivities: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's channel and its rank there. Extra columns go greedily to the largest `sensitivities`."""
    extra_indices = (sensitivities / torch.arange(1, _OUTLIER_CHANNELS + 1)[:, None]).flatten().topk(
        _OUTLIER_CHANNELS
    ).indices + len(sensitivities)
    indices = torch.cat([torch.arange(len(sensitivities)), extra_indices])
    return indices % len(sensitivities), indices // len(sensitivities)
