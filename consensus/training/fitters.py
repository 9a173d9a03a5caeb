"""One fitting function per kind of score. Each returns held-out predictions, with NaN for rows that have none."""

import math
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file

from consensus.core.errors import ConsensusError, RowError
from consensus.core.progress import show_progress
from consensus.core.records import Record, ReplyInternals, compute_digest, replace
from consensus.data.templates import load_builtin_evaluation_template
from consensus.pipeline.estimator import Estimator
from consensus.scores.supervised import PROBE_FILENAME, TOKEN_FEATURE_COUNT, compute_probe_features
from consensus.semantics.answers import get_comparable_answer
from consensus.semantics.llm_queries import compute_first_label_probability
from consensus.stats.calibrators import cross_val_predict
from consensus.stats.linear_probe import fit_probe
from consensus.stats.numerics import FloatArray, IntArray

_TEMPERATURES = np.geomspace(1 / 8, 4, 41).round(3).tolist()


class TrainingConfig(NamedTuple):
    estimator: Estimator
    feature_extractor: Any
    """The transformers backend that extracts features."""
    records: Sequence[Record]
    targets: FloatArray
    folds: IntArray
    output_directory: Path
    epochs: int


class FitResult(NamedTuple):
    held_out: FloatArray
    temperature: float | None = None


def train_probe(config: TrainingConfig) -> FitResult:
    features = np.array([compute_probe_features(states) for states in _extract_hidden_states(config)])
    probe = fit_probe(features, config.targets, config.folds, TOKEN_FEATURE_COUNT)
    save_file({"weights": probe.weights, "offset": np.array([probe.offset])}, config.output_directory / PROBE_FILENAME)
    return FitResult(probe.held_out)


def train_temperature(config: TrainingConfig) -> FitResult:
    """Select the temperature at which the geometric mean of the token probabilities has the lowest log loss."""
    hidden_states, targets = _extract_hidden_states(config, _TEMPERATURES), config.targets[:, None]
    probabilities = (
        np.exp([states.tempered.mean(axis=0) for states in hidden_states]).astype(float).clip(1e-6, 1 - 1e-6)
    )
    losses = -targets * np.log(probabilities) - (1 - targets) * np.log1p(-probabilities)
    held_out = cross_val_predict(
        lambda train, test: probabilities[test, losses[train].sum(axis=0).argmin()], config.folds
    )
    return FitResult(held_out, _TEMPERATURES[losses.sum(axis=0).argmin()])


def train_adapter(config: TrainingConfig) -> FitResult:
    """Fine-tune a LoRA adapter. Cross-validation would be too slow, so it is evaluated on one held-out fold."""
    from consensus.inference.lora import Example, train_lora_adapter
    from consensus.inference.tokenizer import TokenizerWrapper

    template, sampler, held_out_mask = (
        load_builtin_evaluation_template("tuned"),
        config.feature_extractor.engine,
        config.folds == 0,
    )
    codec, examples = TokenizerWrapper(sampler.tokenizer, False, sampler.context_window), []
    for index in np.flatnonzero(~held_out_mask).tolist():
        record = config.records[index]
        prompt = template.render_prompt(replace(record, answer=get_comparable_answer(record)))
        if isinstance(ids := prompt if isinstance(prompt, RowError) else codec.encode_prompt(prompt), RowError):
            raise ConsensusError(f"row {record.id}: {ids}")
        examples.append(Example(ids, bool(config.targets[index])))
    settings = config.feature_extractor.settings
    # The checkpoint name hashes all training inputs, so that only an identical run resumes from it.
    run_digest = compute_digest([examples, config.epochs, settings.seed, config.feature_extractor.revision])
    checkpoint = config.output_directory / f"{run_digest:016x}.checkpoint"
    with show_progress(len(examples) * config.epochs) as advance:
        train_lora_adapter(
            sampler, settings, examples, codec.encode_labels(template.labels), config.epochs, checkpoint, advance
        )
    backend = config.estimator.model_pool.load_adapter(config.feature_extractor, config.output_directory)
    probabilities = compute_first_label_probability(
        backend, template, [config.records[index] for index in np.flatnonzero(held_out_mask).tolist()]
    )
    held_out = np.full(len(held_out_mask), math.nan)
    held_out[held_out_mask] = [
        probability if isinstance(probability, float) else math.nan for probability in probabilities
    ]
    return FitResult(held_out)


FITTERS = {"probe": train_probe, "temperature": train_temperature, "tuned": train_adapter}


def _extract_hidden_states(config: TrainingConfig, temperatures: Sequence[float] = ()) -> list[ReplyInternals]:
    hidden_states = []
    with show_progress(len(config.records)) as advance:
        for batch in batched(config.records, config.feature_extractor.batch_size, strict=False):
            for record, states in zip(
                batch,
                config.estimator.models.compute_answer_internals(batch, config.feature_extractor, temperatures),
                strict=True,
            ):
                if isinstance(states, RowError):
                    raise ConsensusError(f"row {record.id}: {states}")
                hidden_states.append(states)
            advance(len(batch))
    return hidden_states
