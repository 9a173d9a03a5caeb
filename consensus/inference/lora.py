"""Calibration tuning (Kapoor et al. 2024): trains a LoRA adapter to predict whether an answer is correct."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from consensus.core.config import PreloadedModel, Settings
from consensus.core.errors import NAN_OUTPUT_MESSAGE, ConsensusError
from consensus.inference import loader
from consensus.inference.checkpoints import restore_checkpoint, save_checkpoint
from consensus.inference.layers.linear import PackedLinear
from consensus.inference.oom import retry_on_oom

BATCH_SIZE = 8
_LEARNING_RATE, _RANK, _WARMUP_FRACTION = 4e-4, 8, 0.05
_REGULARIZED_TOKENS = 12
"""The divergence from the base model is penalized over this many final tokens, enough for a short answer."""
_CHECKPOINT_INTERVAL = 10


class Example(NamedTuple):
    ids: list[int]
    is_correct: bool


def load_adapted_model(engine: Any, settings: Settings, adapter_directory: Path) -> tuple[Any, Any]:
    network = peft.PeftModel.from_pretrained(
        _copy_base_model(engine, settings), str(adapter_directory)
    ).get_base_model()
    return network, engine.tokenizer


def train_lora_adapter(
    engine: Any,
    settings: Settings,
    examples: Sequence[Example],
    labels: Sequence[list[int]],
    epochs: int,
    checkpoint: Path,
    report_progress: Callable[[int], object],
) -> None:
    """Train the adapter, resuming from `checkpoint`, and save it in that directory. `labels` are the yes and no ids."""
    config = peft.LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear")
    with torch.random.fork_rng(devices=[]):  # peft initializes the adapter on the CPU, from the global generator.
        torch.default_generator.manual_seed(settings.seed)
        model: Any = peft.get_peft_model(_copy_base_model(engine, settings), config)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.AdamW(weights.values(), weight_decay=0)
    batches = _build_batches(examples, epochs, settings.seed)
    completed_steps = restore_checkpoint(checkpoint, weights, optimizer)
    report_progress(sum(map(len, batches[:completed_steps])))
    for step, batch in enumerate(batches[completed_steps:], completed_steps):
        progress = (step + 0.5) / len(batches)
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(
            progress / _WARMUP_FRACTION, (1 + math.cos(math.pi * progress)) / 2
        )
        for loss in retry_on_oom(lambda microbatch: _accumulate_gradients(model, microbatch, labels), batch):
            if not isinstance(loss, float) or math.isnan(loss):
                raise ConsensusError(NAN_OUTPUT_MESSAGE if isinstance(loss, float) else str(loss))
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % _CHECKPOINT_INTERVAL == 0:
            save_checkpoint(checkpoint, step + 1, weights, optimizer)
        report_progress(len(batch))
    model.peft_config["default"].save_pretrained(str(checkpoint.parent))
    save_file(peft.get_peft_model_state_dict(model), checkpoint.parent / "adapter_model.safetensors")


def _copy_base_model(engine: Any, settings: Settings) -> Any:
    """Return a weight-sharing copy of the model, or reload it if its weights are packed, which peft cannot wrap."""
    if engine.network.config.is_encoder_decoder:
        raise ConsensusError(f"a tuned score needs a decoder-only model, got {settings.model!r}; set --reader")
    if any(isinstance(module, PackedLinear) for module in engine.network.modules()):
        return loader.load_model(settings)[0]
    network, _ = loader.copy_loaded_model(PreloadedModel(engine.network, engine.tokenizer))
    # peft freezes parameters in place, so give it new `Parameter` objects that share the same storage.
    # A quantized weight is already frozen, and must keep its class, which holds its quantization state.
    for module in network.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.requires_grad:
                setattr(module, name, torch.nn.Parameter(weight.detach(), requires_grad=False))
    return network


def _build_batches(examples: Sequence[Example], epochs: int, seed: int) -> list[list[Example]]:
    """Return shuffled batches of examples of similar length, to minimize padding."""
    generator, batches = np.random.default_rng(abs(seed)), []
    for _ in range(epochs):
        order = np.argsort(
            [len(example.ids) for example in examples] * generator.uniform(1, 1.2, len(examples))
        ).tolist()
        starts = generator.permutation(range(0, len(order), BATCH_SIZE)).tolist()
        batches += [[examples[index] for index in order[start : start + BATCH_SIZE]] for start in starts]
    return batches


def _accumulate_gradients(model: Any, batch: Sequence[Example], labels: Sequence[list[int]]) -> list[float]:
    ids = pad_sequence([torch.tensor(example.ids) for example in batch], True, -1, "left").to(model.device)
    attention_mask = ids >= 0
    inputs = {
        "input_ids": ids.clamp(min=0),
        "attention_mask": attention_mask,
        "position_ids": (attention_mask.cumsum(1) - 1).clamp(min=0),
    }

    def compute_logprobs() -> Tensor:
        logits: Tensor = model(**inputs, logits_to_keep=_REGULARIZED_TOKENS + 1, use_cache=False).logits[
            :, -_REGULARIZED_TOKENS - 1 :
        ]
        return logits.float().log_softmax(2)

    with torch.no_grad(), model.disable_adapter():
        base_logprobs = compute_logprobs()[:, :-1]
    logprobs = compute_logprobs()
    yes, no = (logprobs[:, -1, tokens].logsumexp(1) for tokens in labels)
    targets = torch.tensor([float(example.is_correct) for example in batch], device=yes.device)
    # The Jensen-Shannon divergence.
    mixture_logprobs = torch.logaddexp(base_logprobs, logprobs[:, :-1]) - math.log(2)
    divergence = sum((side.exp() * (side - mixture_logprobs)).sum(2) for side in (base_logprobs, logprobs[:, :-1])) / 2
    losses = functional.binary_cross_entropy_with_logits(yes - no, targets, reduction="none")
    losses = losses + (divergence * attention_mask[:, -logprobs.shape[1] : -1]).mean(1)
    (losses.sum() / BATCH_SIZE).backward()
    return losses.tolist()
