"""Token sampling. Each sample has its own random stream, so the result does not depend on the batch."""

from math import isqrt

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from consensus.core.requests import NO_TRUNCATION, Truncation

GREEDY = -1
"""The stream id for greedy decoding."""
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_CHUNK_LOGITS = {True: 400_000, False: 100_000_000}
"""The number of logits per chunk, by `is_cpu`. On a CPU, a chunk should fit in the cache."""


def sample_tokens(
    logits: Tensor,
    rows: NDArray[np.intp],
    streams: NDArray[np.int64],
    steps: NDArray[np.intp],
    temperature: float,
    truncation: Truncation = NO_TRUNCATION,
) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """Return each stream's token from its row of `logits`, and its log-probability before temperature.

    The Gumbel-max trick selects a block of the vocabulary, then a token within it. This is exact, needs about 2√V
    random numbers instead of V, and is less sensitive to rounding errors in the logits than inverse CDF sampling.
    """
    vocabulary_size, device = logits.shape[1], logits.device
    block_size = isqrt(vocabulary_size) + 1
    chunks = logits.split(max(1, _CHUNK_LOGITS[logits.is_cpu] // vocabulary_size))
    masses, normalizers = map(
        torch.cat, zip(*(_compute_block_masses(chunk, block_size, temperature) for chunk in chunks), strict=True)
    )
    allowed_logits = logits
    if truncation != NO_TRUNCATION:
        truncated_chunks = [_apply_truncation(chunk, temperature, truncation) for chunk in chunks]
        allowed_logits, masses = (
            torch.cat(truncated_chunks),
            torch.cat([_compute_block_masses(chunk, block_size, temperature)[0] for chunk in truncated_chunks]),
        )
    # Each copy to a GPU, and each boolean index, waits for it. So there is one copy, and `greedy` holds indices.
    arrays = [rows, streams, steps, np.flatnonzero(streams == GREEDY)]
    index, stream_ids, step_indices, greedy = (
        torch.from_numpy(np.concatenate(arrays)).to(device).split(list(map(len, arrays)))
    )
    noise = _generate_gumbel_noise(stream_ids, step_indices, masses.shape[1] + block_size).to(device)
    block = (masses[index].log() + noise[:, block_size:]).argmax(1)
    block_token_ids = block[:, None] * block_size + torch.arange(block_size, device=device)
    block_scores = (
        allowed_logits[index[:, None], block_token_ids.clamp(max=vocabulary_size - 1)].float() / temperature
        + noise[:, :block_size]
    )
    tokens = block * block_size + block_scores.masked_fill(block_token_ids >= vocabulary_size, -torch.inf).argmax(1)
    tokens[greedy] = logits[index[greedy]].argmax(1)
    return tokens.cpu().numpy(), (logits[index, tokens].float() - normalizers[index]).cpu().numpy()


def _apply_truncation(logits: Tensor, temperature: float, truncation: Truncation) -> Tensor:
    """Mask the logits outside top-k and top-p. Tokens that tie with the last included token are kept."""
    top_logits = logits.topk(min(truncation.top_k or logits.shape[1], logits.shape[1])).values
    threshold = top_logits[:, -1:]
    if truncation.top_p < 1:
        cumulative = (top_logits.float() / temperature).softmax(1).cumsum(1)
        threshold = top_logits.gather(
            1, (cumulative < truncation.top_p).sum(1, keepdim=True).clamp(max=top_logits.shape[1] - 1)
        )
    return logits.masked_fill(logits < threshold, -torch.inf)


def _compute_block_masses(logits: Tensor, block_size: int, temperature: float) -> tuple[Tensor, Tensor]:
    """Return each block's unnormalized probability at `temperature`, and the log-sum-exp of the raw logits."""
    padded = functional.pad(logits.float(), (0, -logits.shape[1] % block_size), value=-torch.inf)
    max_logits = padded.amax(1, keepdim=True)
    blocks = (padded - max_logits).view(len(padded), -1, block_size)
    tempered = None if temperature == 1 else (blocks / temperature).exp_().sum(2)
    raw = blocks.exp_().sum(2)
    return raw if tempered is None else tempered, raw.sum(1).log() + max_logits[:, 0]


def _generate_gumbel_noise(streams: Tensor, steps: Tensor, count: int) -> Tensor:
    """Return `count` values for each stream at its step. They are computed on the logits' device, if it is CUDA."""
    if not streams.is_cuda:  # MPS has no float64.
        streams, steps = streams.cpu(), steps.cpu()
    counters = (steps * count)[:, None] + torch.arange(1, count + 1, device=streams.device)
    bits = _mix_bits(counters.mul_(_STRIDE).add_(_mix_bits(streams.clone())[:, None]))
    uniform = _shift_right(bits, 12).double().add_(0.5).mul_(2.0**-52)
    return uniform.log_().neg_().log_().neg_().float()


def _mix_bits(bits: Tensor) -> Tensor:
    """Apply the SplitMix64 finalizer in place. torch's generators cannot sample from many streams in one call."""
    bits.bitwise_xor_(_shift_right(bits, 30)).mul_(0xBF58476D1CE4E5B9 - 2**64)
    bits.bitwise_xor_(_shift_right(bits, 27)).mul_(0x94D049BB133111EB - 2**64)
    return bits.bitwise_xor_(_shift_right(bits, 31))


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """Shift int64 values as unsigned ones. torch has no uint64 arithmetic."""
    return (bits >> count).bitwise_and_(2 ** (64 - count) - 1)
