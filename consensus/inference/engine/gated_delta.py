"""An in-place decode step of the gated delta rule (Yang et al. 2024), the recurrent layer of Qwen3.5 and others.

On a CPU, transformers allocates five state-sized tensors per step, which costs as much as the rest of the model.
"""

import inspect
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

_STEP_FUNCTION_NAME = "torch_recurrent_gated_delta_rule"


def enable_inplace_step(model: Any) -> None:
    """Make the gated delta layers of `model` use the in-place step, without affecting other models.

    A layer looks the step up in its module's globals, so it gets a `forward` with a private copy of them. A layer
    whose `forward` is already overridden, for example by accelerate's offloading hooks, is skipped.
    """
    for layer in model.modules():
        forward = inspect.unwrap(type(layer).forward)
        if _STEP_FUNCTION_NAME in forward.__code__.co_names and "forward" not in vars(layer):
            namespace = forward.__globals__ | {
                _STEP_FUNCTION_NAME: partial(_dispatch_step, forward.__globals__[_STEP_FUNCTION_NAME])
            }
            function = FunctionType(forward.__code__, namespace, None, forward.__defaults__, forward.__closure__)
            layer.forward = MethodType(function, layer)


def _dispatch_step(default_step: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
    is_decode = query.shape[1] == 1 and options.get("initial_state") is not None
    is_supported = query.is_cpu and options.get("use_qk_l2norm_in_kernel") and torch.is_inference_mode_enabled()
    return (_run_inplace_step if is_decode and is_supported else default_step)(query, key, value, **options)


def _run_inplace_step(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor, **_: Any
) -> tuple[Tensor, Tensor]:
    """Return the output and the state. Inputs are `[batch, 1, head, size]`.

    `initial_state` is `[batch, head, key size, value size]` and is updated in place.
    """
    state = initial_state.float().flatten(0, 1)
    vectors = torch.stack([key, query], dim=3).float().repeat_interleave(value.shape[2] // key.shape[2], dim=2)
    vectors = vectors.flatten(0, 2)
    vectors *= (vectors.square().sum(2, keepdim=True) + 1e-6).rsqrt()
    keys, queries = vectors.chunk(2, dim=1)
    decay = g.float().exp().view(-1, 1, 1)
    # Read the old state once for both key and query: the update is only a decay and one outer product.
    key_readout, query_readout = (vectors @ state * decay).chunk(2, dim=1)
    delta = (value.reshape(key_readout.shape) - key_readout) * beta.reshape(-1, 1, 1)
    state.mul_(decay).addcmul_(keys.mT, delta)
    output = (query_readout + queries @ keys.mT * delta) * key.shape[3] ** -0.5
    return output.view(value.shape).to(query.dtype), state.view(initial_state.shape)
