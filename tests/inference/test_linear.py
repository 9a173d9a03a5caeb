import pytest
import torch
from torch import nn

from consensus.inference.device import has_cpu_avx2
from consensus.inference.layers.linear import OneDNNLinear, copy_with_shared_weights, optimize_linear_layers

pytestmark = pytest.mark.skipif(not has_cpu_avx2(), reason="needs AVX2")


@pytest.fixture
def layers():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(24, 40), nn.Linear(40, 8, bias=False))
    reference[1].weight = nn.Parameter(torch.randn(40, 8).T)
    optimized = copy_with_shared_weights(reference)
    optimize_linear_layers(optimized, allow_packing=False)
    return reference, optimized


@pytest.mark.parametrize("shape", [(1,), (7,), (3, 5), (1, 0)])
@torch.no_grad()
def test_onednn_linear_matches_reference(layers, shape):
    reference, optimized = layers
    rows = torch.randn(*shape, 48)[..., ::2]
    torch.testing.assert_close(optimized(rows), reference(rows))
    assert (type(optimized[0]), type(reference[0]), optimized[0].weight is reference[0].weight) == (
        OneDNNLinear,
        nn.Linear,
        True,
    )


def test_onednn_linear_propagates_gradients(layers):
    rows = torch.randn(3, 24, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(network(rows).square().sum(), rows) for network in layers))
