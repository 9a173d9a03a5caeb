"""Fine-tunes the grounding detector on a user's labeled answers."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from consensus.api import evaluate
from consensus.core.config import Settings
from consensus.core.errors import ConsensusError, RowError
from consensus.core.formatting import TextTable
from consensus.core.progress import show_progress
from consensus.core.records import Record, compute_digest
from consensus.data.cells import is_missing, parse_structure
from consensus.data.readers.files import RowReader
from consensus.data.record_parser import parse_records
from consensus.data.score_loader import ScoreLoader
from consensus.inference.detector.adapter import (
    ADAPTER_FILENAME,
    AdapterMetadata,
    compute_checksum,
    find_adapter,
    read_metadata,
    save_adapter,
)
from consensus.inference.detector.encoding import GroundingInput
from consensus.semantics.claims.conversation import get_background, get_passages, get_question
from consensus.stats.calibrators import PlattCalibrator, assign_folds
from consensus.stats.numerics import compute_sigmoid
from consensus.text.reasoning_tags import find_reply_span

_MIN_ROWS, _MIN_ROWS_PER_CLASS, _MIN_CALIBRATION_ROWS = 50, 10, 100
_RANK, _LEARNING_RATE, _BATCH_TOKENS, _CHECKPOINT_INTERVAL = 16, 2e-4, 2048, 10
_METRICS = ("n", "auroc", "brier", "ece")
_OUTPUT_FILES = re.compile(rf"{ADAPTER_FILENAME}|\w+\.checkpoint|\..*")


class GroundingTrainingResult(NamedTuple):
    """The result of `train(kind="grounding")`. Its repr is a table of the metrics.

    Attributes:
        output_directory: The value to pass as `grounding_model`.
        held_out: The metrics on the held-out rows, `"before"` and `"after"` training.
    """

    output_directory: Path
    held_out: dict[str, dict[str, float | None]]

    def __repr__(self) -> str:
        rows = [
            [name, *("-" if value is None else f"{value:.{3 * (metric != 'n')}f}" for metric, value in values.items())]
            for name, values in self.held_out.items()
        ]
        table = TextTable(["held out", *_METRICS], rows).to_text()
        return f"{table}\n\nUse it with --grounding-model {self.output_directory}"


class _LabeledAnswer(NamedTuple):
    item: GroundingInput
    is_supported: bool
    spans: list[tuple[int, int]]


def train_detector(
    data: Any, output_directory: Path, labels: Any, epochs: int, overwrite: bool, options: Mapping[str, Any]
) -> GroundingTrainingResult:
    """Continue from `grounding_model`, or else from the adapter that ships for `nli_model`, if there is one."""
    settings = Settings.from_options(**{**options, "answer_is": "model"})
    _validate_output_directory(output_directory, overwrite)
    initial_path = find_adapter(settings.nli_model, settings.grounding_model)
    metadata = read_metadata(initial_path) if initial_path else AdapterMetadata(settings.nli_model, _RANK)
    answers = _read_labeled_answers(data, labels, settings)

    from consensus.inference.detector.model import load_detector
    from consensus.inference.detector.training import (
        LabeledSpan,
        TrainingConfig,
        build_example,
        compute_answer_logits,
        train_adapter,
    )
    from consensus.inference.device import select_device, select_dtype, wrap_model_loading

    device = select_device(settings.device)
    dtype = select_dtype(device, settings.dtype or ("bfloat16" if device.type == "cuda" else "float32"))
    with wrap_model_loading(metadata.base_model):
        encoder, network = load_detector(metadata.base_model, metadata.rank, initial_path, device, dtype)
    examples = [
        build_example(encoder.encode(item), is_supported, [LabeledSpan(*span) for span in spans])
        for item, is_supported, spans in answers
    ]
    # Answers to the same passages go to the same side of the split, unless all rows share a few contexts.
    groups = np.array([compute_digest(answer.item.passages) >> 1 for answer in answers])
    if len(set(groups)) < _MIN_ROWS_PER_CLASS:
        groups = np.array([compute_digest(answer.item) >> 1 for answer in answers])
    is_held_out = assign_folds(groups, abs(settings.seed)) == 0
    training, held_out = ([examples[index] for index in np.flatnonzero(mask)] for mask in (~is_held_out, is_held_out))
    correct = np.array([example.is_supported for example in held_out])
    before = compute_sigmoid(metadata.offset - metadata.slope * compute_answer_logits(network, held_out))

    config = TrainingConfig(epochs, _LEARNING_RATE, _BATCH_TOKENS, _CHECKPOINT_INTERVAL, settings.seed)
    # The name depends on all inputs, so that a different run does not resume from this checkpoint.
    run_hash = compute_digest([answers, config, metadata, initial_path and compute_checksum(initial_path)])
    checkpoint_path = output_directory / f"{run_hash:016x}.checkpoint"
    output_directory.mkdir(parents=True, exist_ok=True)
    with show_progress(len(training) * epochs) as advance:
        train_adapter(network, training, config, checkpoint_path, advance)
    logits = compute_answer_logits(network, held_out)
    if (
        len(held_out) >= _MIN_CALIBRATION_ROWS
        and (platt := PlattCalibrator.fit(compute_sigmoid(-logits), correct)).slope > 0
    ):
        metadata = replace(metadata, slope=platt.slope, offset=platt.offset)
    save_adapter(output_directory / ADAPTER_FILENAME, network.get_adapter(), metadata)
    for path in output_directory.glob("*.checkpoint"):
        path.unlink()
    scores = {"before": before, "after": compute_sigmoid(metadata.offset - metadata.slope * logits)}
    methods = evaluate(confidence=scores, correct=correct, resamples=0).methods
    metrics = {name: {metric: methods[name][metric] for metric in _METRICS} for name in scores}
    return GroundingTrainingResult(output_directory, metrics)


def _validate_output_directory(directory: Path, overwrite: bool) -> None:
    if directory.is_file() or not all(_OUTPUT_FILES.fullmatch(path.name) for path in directory.glob("*")):
        raise ConsensusError(f"output must be a new directory or one that holds only a detector, got {directory}")
    if (directory / ADAPTER_FILENAME).exists() and not overwrite:
        raise ConsensusError(f"{directory} already holds a detector; choose another output, or pass --overwrite")


def _read_labeled_answers(data: Any, labels: Any, settings: Settings) -> list[_LabeledAnswer]:
    """Rows with no label, no context or no answer are skipped."""
    if labels is not None:
        outcomes = ScoreLoader(labels=labels, encoding=settings.encoding, split=settings.split).load_table(data)
        data = [
            {**row, "correct": None if np.isnan(label) else bool(label)}
            for row, label in zip(outcomes.rows, outcomes.correct, strict=True)
        ]
    elif isinstance(data, str | Path):
        source = RowReader(
            data, ("question", "context", "answer", "correct", "spans"), settings.encoding, split=settings.split
        )
        rows = [row for _, row in source]
        for row in (row for row in rows if row.error):
            raise ConsensusError(f"{source.name} line {row.line}: {row.error}")
        data = [row.cells for row in rows]
    answers: list[_LabeledAnswer] = []
    for number, record in enumerate(parse_records(data, settings, needs_question=False), 1):
        try:
            answers += filter(None, [_build_labeled_answer(record)])
        except RowError as error:
            raise ConsensusError(f"row {number}: {error}") from None
    supported_count = sum(answer.is_supported for answer in answers)
    if len(answers) < _MIN_ROWS or min(supported_count, len(answers) - supported_count) < _MIN_ROWS_PER_CLASS:
        raise ConsensusError(
            f"expected at least {_MIN_ROWS} rows with context, answer, and correct or spans, of which "
            f"{_MIN_ROWS_PER_CLASS} are supported and {_MIN_ROWS_PER_CLASS} are not; "
            f"got {len(answers)}, of which {supported_count} are supported"
        )
    return answers


def _build_labeled_answer(record: Record) -> _LabeledAnswer | None:
    if record.error and not record.kind:
        raise RowError(record.error)
    reply, passages, cell = record.answer or "", get_passages(record), record.extra.get("spans")
    spans = None if is_missing(cell) and cell != [] else _parse_spans(cell, len(reply))
    if spans and record.correct:
        raise RowError(f"a row with correct=true must have no spans, got {spans}")
    start, end = find_reply_span(reply)
    if passages is None or start == end or (spans is None and record.correct is None):
        return None
    item = GroundingInput(get_question(record), passages, reply[start:end], get_background(record))
    is_supported = not spans if record.correct is None else record.correct
    return _LabeledAnswer(item, is_supported, [(first - start, last - start) for first, last in spans or ()])


def _parse_spans(cell: object, answer_length: int) -> list[tuple[int, int]]:
    error = RowError(f"spans must be a list of [start, end] with 0 <= start < end <= {answer_length}, got {cell!r}")
    try:
        items = parse_structure(cell)
        pairs = [(item["start"], item["end"]) if isinstance(item, Mapping) else item for item in items]
        spans = [(int(start), int(end)) for start, end in pairs]
    except LookupError, TypeError, ValueError:
        raise error from None
    if not all(0 <= start < end <= answer_length for start, end in spans):
        raise error
    return spans
