"""Trains a score and writes it to a directory that `--methods` accepts."""

import logging
import re
from collections.abc import Sequence
from inspect import signature
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from scipy.stats import spearmanr

from consensus.api import evaluate
from consensus.core.config import Settings
from consensus.core.errors import ConsensusError
from consensus.core.formatting import TextTable
from consensus.core.records import Record
from consensus.data.record_parser import deserialize_record
from consensus.data.score_loader import ScoreLoader
from consensus.data.score_table import ScoreTable, assign_cluster_ids
from consensus.pipeline.estimator import Estimator
from consensus.scores.registry import get_builtin_methods
from consensus.scores.supervised import (
    METADATA_FILENAME,
    PROBE_FILENAME,
    TrainedScore,
    TrainedScoreKind,
    hash_question,
    hash_weights,
)
from consensus.stats.calibrators import assign_folds
from consensus.stats.numerics import FloatArray, IntArray
from consensus.training.fitters import FITTERS, TrainingConfig
from consensus.training.staging import STAGING_NAME, commit_score, install_staged_score, prepare_staging_directory

logger = logging.getLogger("consensus")

_MIN_ROWS, _MIN_CLASS_SIZE, _MAX_ROWS = 50, 10, 20_000
_SAMPLING_SCORES = ("joint_support", "weighted_support", "support")
_SCORE_FILE_PATTERN = re.compile(
    rf"{METADATA_FILENAME}|{PROBE_FILENAME}|adapter_(?:config.json|model.safetensors)|\w+\.checkpoint"
)


class TrainingResult(NamedTuple):
    """The result of `train`. Its repr is a table of held-out metrics.

    Attributes:
        output_directory: The value to pass in `methods`.
        learned: The score's metadata, including its `held_out` metrics.
    """

    output_directory: Path
    learned: TrainedScore

    def __repr__(self) -> str:
        learned, held_out = self.learned, self.learned.held_out
        metrics = list(held_out[learned.name])
        rows = [
            [name, *("-" if (x := values.get(m)) is None else f"{x:,.{0 if m == 'n' else 3}f}" for m in metrics)]
            for name, values in held_out.items()
        ]
        temperature_note = f" The temperature is {learned.temperature:g}." if learned.temperature else ""
        return (
            f"{TextTable(['held out', *metrics], rows).to_text()}\n\nTrained on {len(learned.trained_on):,} "
            f"questions.{temperature_note} Use it with --methods {self.output_directory}"
        )


def train(
    data: Any,
    output: str | Path,
    *,
    kind: TrainedScoreKind | Literal["grounding"] = "probe",
    reader: str | None = None,
    labels: Any = None,
    epochs: int = 2,
    overwrite: bool = False,
    **options: Any,
) -> TrainingResult | Any:
    """Train a score on scored records, or a grounding detector.

    Args:
        data: A path, a list of records or dicts, or a data frame.
        output: The output directory. Its name becomes the score's name.
        kind: "probe" (a linear model of hidden states), "tuned" (a LoRA adapter), "temperature", or
            "grounding" (a detector for `grounding_model`, from rows with `context`, `answer` and labels).
        reader: A local model that extracts the features. Required if the answers did not come from a local model.
        labels: A path or table with the columns `id` and `correct`, which override the records' labels.
        epochs: The number of passes over the rows, for an adapter.
        overwrite: Whether to replace an existing score in `output`.
        **options: The options of `Estimator`.

    Returns:
        The output directory and the held-out metrics: a `TrainingResult`, or a `GroundingTrainingResult`.

    Raises:
        ConsensusError: An option is invalid, `output` is in use, or the records have too few labels or several
            models.
    """
    if kind == "grounding":
        from consensus.training.grounding import train_detector

        return train_detector(data, Path(output), labels, epochs, overwrite, options)
    if kind not in get_args(TrainedScoreKind):
        raise ConsensusError(f"kind must be one of {', '.join(get_args(TrainedScoreKind))}, grounding, got {kind!r}")
    output_directory, settings = Path(output), Settings.from_options(**options)
    install_staged_score(output_directory)
    _validate_output_directory(output_directory, overwrite)
    score_table = ScoreLoader(labels=labels, encoding=settings.encoding, split=settings.split).load_table(data)
    rows, targets, is_labeled = _select_targets(score_table, kind)
    indices = np.sort(np.random.default_rng(abs(settings.seed)).permutation(len(rows))[:_MAX_ROWS])
    score_table, targets = score_table.select_rows(rows[indices]), targets[indices]
    records = [deserialize_record(row) for row in score_table.rows]

    options["cluster"] = "exact"
    estimator = Estimator(**options)
    origins = {estimator.planner.get_answer_source(record) for record in records}
    model, *others = {model for model, _ in origins}
    if others:
        raise ConsensusError(f"training requires answers by one model; {score_table.name} has {model} and {others[0]}")
    name, chat = _select_feature_extractor(records, model, reader, settings)
    backend: Any = estimator.model_pool.load_feature_extractor(name, chat)
    staging_directory = prepare_staging_directory(output_directory)
    [cluster_ids], _ = assign_cluster_ids([score_table])
    folds = assign_folds(cluster_ids, abs(settings.seed))
    fitted = FITTERS[kind](TrainingConfig(estimator, backend, records, targets, folds, staging_directory, epochs))

    score = _derive_score_name(output_directory, kind)
    training_records = [record for record, fold in zip(records, folds, strict=True) if fold or kind != "tuned"]
    learned = TrainedScore(
        name=score,
        kind=kind,
        model=model,
        prompts=sorted({prompt for _, prompt in origins}),
        reader=name,
        revision=backend.revision,
        chat=backend.chat,
        temperature=fitted.temperature,
        weights=hash_weights(staging_directory),
        held_out=_compute_held_out_metrics(score, fitted.held_out, score_table)
        if is_labeled
        else _compute_rank_correlation(score, fitted.held_out, targets),
        trained_on=sorted(set(map(hash_question, training_records))),
    )
    commit_score(output_directory, learned)
    return TrainingResult(output_directory, learned)


# Show the options of `Estimator` in place of `**options`, for `inspect.signature` and `help`.
_PARAMETERS = dict(signature(train).parameters)
del _PARAMETERS["options"]
for _parameter in signature(Estimator).parameters.values():
    _PARAMETERS.setdefault(_parameter.name, _parameter.replace(kind=max(_parameter.kind, _parameter.KEYWORD_ONLY)))
vars(train)["__signature__"] = signature(train).replace(parameters=list(_PARAMETERS.values()))


def _validate_output_directory(output_directory: Path, overwrite: bool) -> None:
    names = [
        path.name for path in output_directory.glob("*") if not path.match(".*.draft") and path.name != STAGING_NAME
    ]
    if output_directory.is_file() or not all(map(_SCORE_FILE_PATTERN.fullmatch, names)):
        raise ConsensusError(
            f"output {output_directory} contains files that are not part of a score; use a new directory"
        )
    if (
        METADATA_FILENAME in names or (names and not any(name.endswith("checkpoint") for name in names))
    ) and not overwrite:
        raise ConsensusError(
            f"output {output_directory} already contains a score; use another directory, or pass --overwrite"
        )


def _select_targets(score_table: ScoreTable, kind: TrainedScoreKind) -> tuple[IntArray, FloatArray, bool]:
    """Return the training row indices, their targets, and whether the targets are labels."""
    if not score_table.has_records:
        raise ConsensusError(f"{score_table.name} has no scored records; run `consensus score` first")
    has_answer = np.array([bool(row.get("answer")) for row in score_table.rows])
    usable, targets = has_answer & ~score_table.failed & ~score_table.refused, score_table.correct
    is_labeled = not np.isnan(targets[usable]).all()
    if not is_labeled:
        sampled = next((name for name in _SAMPLING_SCORES if name in score_table.scores), None)
        if kind != "probe" or not sampled:
            raise ConsensusError(f"{score_table.name} has no labels; only --kind probe trains without them, on samples")
        logger.info(f"{score_table.name} has no labels, so the probe learns {sampled}")
        targets = score_table.scores[sampled]
    rows = np.flatnonzero(usable & ~np.isnan(targets))
    minority_count = min(targets[rows].sum(), (1 - targets[rows]).sum())
    if len(rows) < _MIN_ROWS or (is_labeled and minority_count < _MIN_CLASS_SIZE):
        raise ConsensusError(
            f"training requires at least {_MIN_ROWS} answers, with {_MIN_CLASS_SIZE} in each class; "
            f"{score_table.name} has {len(rows)}, with {minority_count:.0f} in the smaller class"
        )
    return rows, targets[rows], is_labeled


def _select_feature_extractor(
    records: Sequence[Record], model: str | None, reader: str | None, settings: Settings
) -> tuple[str, bool | None]:
    sampling = records[0].meta.get("sampling")
    if sampling and sampling["backend"] in ("transformers", "vllm") and reader in (None, model):
        return sampling["model"], sampling["chat"]
    if reader is None:
        raise ConsensusError("the answers did not come from a local model; pass one as --reader to extract features")
    return reader, settings.chat


def _derive_score_name(output_directory: Path, kind: TrainedScoreKind) -> str:
    name = re.sub(r"\W+", "_", output_directory.resolve().name)
    return (
        name if name.isidentifier() and name not in (*get_builtin_methods(), "all", "confidence") else f"{kind}_{name}"
    )


def _compute_held_out_metrics(
    name: str, held_out: FloatArray, score_table: ScoreTable
) -> dict[str, dict[str, float | None]]:
    """Return the held-out metrics of the new score and of each stored answer-level score, on the same rows."""
    rows = ~np.isnan(held_out)
    stored_names = [
        score_name
        for score_name in score_table.scores
        if score_name in get_builtin_methods() and get_builtin_methods()[score_name].about_answer
    ]
    scores = {name: held_out[rows]} | {score_name: score_table.scores[score_name][rows] for score_name in stored_names}
    methods = evaluate(confidence=scores, correct=score_table.correct[rows], resamples=0).methods
    return {
        score_name: {metric: methods[score_name][metric] for metric in ("n", "auroc", "brier", "ece")}
        for score_name in methods
    }


def _compute_rank_correlation(
    name: str, held_out: FloatArray, targets: FloatArray
) -> dict[str, dict[str, float | None]]:
    return {name: {"n": len(targets), "rank correlation": float(np.nan_to_num(spearmanr(held_out, targets).statistic))}}
