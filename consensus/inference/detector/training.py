"""The detector's training loop."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from consensus.core.errors import NAN_OUTPUT_MESSAGE, ConsensusError, RowError
from consensus.inference.batching import batch_by_length
from consensus.inference.checkpoints import restore_checkpoint, save_checkpoint
from consensus.inference.detector.encoding import Window, find_overlapping_tokens
from consensus.inference.detector.model import compute_token_logits
from consensus.inference.detector.network import DetectorNetwork

log = logging.getLogger("consensus")

_UNKNOWN = -1.0
_WARMUP_FRACTION, _HEAD_RATE_FACTOR = 0.04, 2
_TOKEN_LOSS_WEIGHT, _VERDICT_LOSS_WEIGHT = 3.0, 0.2
_MIN_TOKEN_COUNT = 30
"""The least denominator of an answer's token loss, so that one token of a short answer does not dominate."""


class LabeledSpan(NamedTuple):
    start: int
    end: int
    is_contradicted: bool | None = None
    """False if the context does not mention the span, and None if that is unknown."""


class Example(NamedTuple):
    windows: Sequence[Window]
    token_targets: NDArray[np.float32]
    """[answer token, 2]: the target of each logit, or `_UNKNOWN`."""
    is_supported: bool

    @property
    def token_count(self) -> int:
        return len(self.windows) * max(len(window.features[0]) for window in self.windows)


class TrainingConfig(NamedTuple):
    epochs: int
    learning_rate: float
    batch_tokens: int
    checkpoint_interval: int
    """In steps."""
    seed: int = 0


def build_example(windows: Sequence[Window], is_supported: bool, spans: Sequence[LabeledSpan]) -> Example:
    """An unsupported answer without `spans` trains only the maximum of its tokens' logits."""
    offsets = np.concatenate([window.offsets for window in windows])
    targets = np.full((len(offsets), 2), _UNKNOWN, np.float32)
    if is_supported or spans:
        targets[:, 0] = 0
    for start, end, is_contradicted in spans:
        targets[find_overlapping_tokens(offsets, start, end)] = (
            1,
            _UNKNOWN if is_contradicted is None else is_contradicted,
        )
    return Example(windows, targets, is_supported)


def train_adapter(
    network: DetectorNetwork,
    examples: Sequence[Example],
    config: TrainingConfig,
    checkpoint_path: Path,
    advance: Callable[[int], object],
) -> None:
    """Train the adapter in place with AdamW, linear warmup and linear decay.

    Args:
        network: The detector, with its adapter unmerged.
        examples: The training set.
        config: The hyperparameters.
        checkpoint_path: Written periodically. If it exists, training resumes from it.
        advance: Called with the number of examples in each finished step.

    Raises:
        ConsensusError: If the loss is not finite.
    """
    parameters = network.train().get_adapter()
    lora, heads = (
        [p for name, p in parameters.items() if name.startswith("layers.") == flag] for flag in (True, False)
    )
    optimizer = torch.optim.AdamW([{"params": lora}, {"params": heads}], betas=(0.9, 0.98), weight_decay=0.01)
    batches = _plan_batches(examples, config)
    first_step = restore_checkpoint(checkpoint_path, parameters, optimizer)
    advance(sum(map(len, batches[:first_step])))
    mean_batch_size, losses = config.epochs * len(examples) / len(batches), []
    for step, batch in enumerate(batches[first_step:], first_step + 1):
        progress = (step - 0.5) / len(batches)
        for group, factor in zip(optimizer.param_groups, (1, _HEAD_RATE_FACTOR), strict=True):
            group["lr"] = config.learning_rate * factor * min(progress / _WARMUP_FRACTION, 1 - progress)
        # A batch of short examples has more of them. Its weight lies between equal batches and equal examples.
        loss = _compute_loss(network, batch) / (len(batch) * mean_batch_size) ** 0.5
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        if step % config.checkpoint_interval == 0 or step == len(batches):
            if not (mean_loss := torch.stack(losses).mean()).isfinite():
                raise ConsensusError(NAN_OUTPUT_MESSAGE)
            log.debug(f"step {step} of {len(batches)}: loss {mean_loss:.3f}")
            losses.clear()
            save_checkpoint(checkpoint_path, step, parameters, optimizer)
        advance(len(batch))
    network.eval()


def compute_answer_logits(network: DetectorNetwork, examples: Sequence[Example]) -> NDArray[np.float64]:
    """Return each answer's uncalibrated logit of being unsupported, which is its tokens' maximum."""
    logits = []
    for output in compute_token_logits(network, [example.windows for example in examples]):
        if isinstance(output, RowError):
            raise output
        logits.append(float(output.unsupported.max()))
    return np.array(logits)


def _plan_batches(examples: Sequence[Example], config: TrainingConfig) -> list[list[Example]]:
    generator, batches = np.random.default_rng(abs(config.seed)), []
    for _ in range(config.epochs):
        lengths = [example.token_count for example in examples] * generator.uniform(1, 1.05, len(examples))
        groups = list(batch_by_length(dict(enumerate(lengths.tolist())), config.batch_tokens))
        batches += [[examples[index] for index in groups[order]] for order in generator.permutation(len(groups))]
    return batches


def _compute_loss(network: DetectorNetwork, batch: Sequence[Example]) -> Tensor:
    """Return the sum over `batch` of the cross-entropies of each answer's tokens and of their maximum."""
    counts = [len(example.token_targets) for example in batch]
    targets, example_indices, answer_targets = (
        torch.from_numpy(array).to(network.device)
        for array in (
            np.concatenate([example.token_targets for example in batch]),
            np.repeat(np.arange(len(batch)), counts),
            np.array([not example.is_supported for example in batch], np.float32),
        )
    )
    logits = network(*network.collate([window for example in batch for window in example.windows]))
    is_known = (targets != _UNKNOWN).float()
    losses = functional.binary_cross_entropy_with_logits(logits, targets.clamp(min=0), is_known, reduction="none")
    sums, known_counts = (
        logits.new_zeros(len(batch), 2).index_add(0, example_indices, values) for values in (losses, is_known)
    )
    token_loss = sums[:, 0] / known_counts[:, 0].clamp(min=_MIN_TOKEN_COUNT)
    verdict_loss = sums[:, 1] / known_counts[:, 1].clamp(min=1)
    maxima = logits.new_zeros(len(batch)).scatter_reduce(0, example_indices, logits[:, 0], "amax", include_self=False)
    answer_loss = functional.binary_cross_entropy_with_logits(maxima, answer_targets, reduction="none")
    return torch.sum(answer_loss + _TOKEN_LOSS_WEIGHT * token_loss + _VERDICT_LOSS_WEIGHT * verdict_loss)
