import pytest
import torch
from torch import nn

from consensus.inference.device import has_cpu_avx2
from consensus.inference.layers.quantization import Int8FeedForward, Int8Linear, should_use_int8

pytestmark = pytest.mark.skipif(not has_cpu_avx2(), reason="this CPU lacks AVX2")


@pytest.fixture(autouse=True)
def seeded_no_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def generate_inputs(count):
    """Return inputs with one offset channel, and one channel that is scaled by 100 in every tenth row."""
    rows = torch.randn(count, 256)
    rows[:, 3] += 20
    rows[::10, 7] *= 100
    return rows


def compute_p99_row_error(actual, expected):
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).quantile(0.99)


def test_outlier_channel_preserves_precision():
    layer, rows = nn.Linear(256, 96), generate_inputs(300)
    assert compute_p99_row_error(Int8Linear(layer.weight, layer.bias, generate_inputs(300))(rows), layer(rows)) < 0.02


def test_outlier_neuron_preserves_precision():
    network, rows = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 64)), torch.randn(300, 256)
    network[0].weight[5] *= 200
    network[2].weight[:, 5] /= 200
    calibration_inputs = torch.randn(300, 256)
    quantized = Int8FeedForward(network[0], network[2], calibration_inputs, network[:2](calibration_inputs))
    assert compute_p99_row_error(quantized(rows), network(rows)) < 0.06


def test_output_is_batch_invariant():
    layer, rows = nn.Linear(256, 96), generate_inputs(50)
    quantized = Int8Linear(layer.weight, layer.bias, generate_inputs(300))
    assert torch.equal(quantized(rows)[1:3], quantized(rows[1:3]))


def test_out_of_range_input_saturates():
    quantized = Int8Linear(torch.eye(256), torch.zeros(256), torch.randn(300, 256))
    assert quantized(torch.full((1, 256), 1e3)).min() > 2
    assert quantized(torch.full((1, 256), -1e3)).max() < -2


def test_int8_requires_avx2(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert not should_use_int8()


def test_max_inputs_and_weights_do_not_overflow():
    samples = torch.rand(300, 256)
    rows = torch.full((4, 256), 1.3)  # Near the top of the range.
    assert Int8Linear(torch.ones(8, 256), torch.zeros(8), samples)(rows) == pytest.approx(1.3 * 256, rel=0.02)
