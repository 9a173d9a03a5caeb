"""Trains a shipped grounding detector on the rows of build_data.py, and calibrates it on the development rows.

    python scripts/grounding/train.py ROWS_DIRECTORY OUTPUT.safetensors [--initial ADAPTER] [--crop]

The whole set is meant for a GPU. --crop selects a small part of it, which takes about three hours on one CPU core.
Run again, it resumes from its checkpoint.
"""

import argparse
import json
import logging
import multiprocessing
import random
from functools import partial
from pathlib import Path
from typing import Any

import cropping
import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from consensus.core.config import Settings
from consensus.inference.detector.adapter import AdapterMetadata, read_metadata, save_adapter
from consensus.inference.detector.encoding import CONTEXT_TOKENS, GroundingInput, WindowEncoder
from consensus.inference.detector.model import load_detector
from consensus.inference.detector.training import (
    Example,
    LabeledSpan,
    TrainingConfig,
    build_example,
    compute_answer_logits,
    train_adapter,
)
from consensus.inference.device import select_device, select_dtype
from consensus.stats.calibrators import PlattCalibrator
from consensus.stats.numerics import compute_sigmoid

Row = dict[str, Any]
CONFIG = TrainingConfig(epochs=1, learning_rate=5e-4, batch_tokens=16384, checkpoint_interval=250)
CROPPED_CONFIG = TrainingConfig(epochs=1, learning_rate=4e-4, batch_tokens=1400, checkpoint_interval=20)
TRAINING_CONTEXT_TOKENS: tuple[int, ...] = (640, 960, 1280, 1280)
CROPPED_CONTEXT_TOKENS = (256,)
encoder: WindowEncoder
"""Inherited by forked workers."""


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def encode_row(budgets: tuple[int, ...], row: Row) -> Example:
    item = GroundingInput(row["question"], row["context"], row["answer"])
    windows = encoder.encode(item, random.Random(row["answer"]).choice(budgets))
    return build_example(windows, row["correct"], [LabeledSpan(*span) for span in row["spans"]])


def encode_rows(rows: list[Row], budgets: tuple[int, ...]) -> list[Example]:
    with multiprocessing.get_context("fork").Pool() as pool:
        return pool.map(partial(encode_row, budgets), rows, 128)


def main() -> None:
    global encoder
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--base-model", default=Settings.nli_model)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--initial", type=Path, help="An adapter to continue from.")
    parser.add_argument("--crop", action="store_true")
    arguments = parser.parse_args()
    initial = arguments.initial
    metadata = read_metadata(initial) if initial else AdapterMetadata(arguments.base_model, arguments.rank)
    logging.basicConfig()
    logging.getLogger("consensus").setLevel(logging.DEBUG)
    torch.manual_seed(0)
    device = select_device()
    dtype = select_dtype(device, "bfloat16" if device.type == "cuda" else "float32")
    encoder, network = load_detector(metadata.base_model, metadata.rank, initial, device, dtype)
    rows, budgets, config = read_rows(arguments.rows / "training.jsonl"), TRAINING_CONTEXT_TOKENS, CONFIG
    if arguments.crop:
        rows, budgets, config = (
            cropping.select_short_rows(rows, random.Random(0)),
            CROPPED_CONTEXT_TOKENS,
            CROPPED_CONFIG,
        )
    examples = encode_rows(rows, budgets)
    train_adapter(network, examples, config, arguments.output.with_suffix(".checkpoint"), lambda _: None)

    rows = read_rows(arguments.rows / "development.jsonl")
    logits = compute_answer_logits(network, encode_rows(rows, (CONTEXT_TOKENS,)))
    correct, sets = (np.array([row[key] for row in rows]) for key in ("correct", "set"))
    for name in np.unique(sets):
        print(f"{name}: AUROC {roc_auc_score(correct[sets == name], -logits[sets == name]):.3f}")
    is_ragtruth = np.strings.startswith(sets, "ragtruth")
    platt = PlattCalibrator.fit(compute_sigmoid(-logits[is_ragtruth]), correct[is_ragtruth])
    metadata = AdapterMetadata(metadata.base_model, metadata.rank, platt.slope, platt.offset)
    save_adapter(arguments.output, network.get_adapter(), metadata)


if __name__ == "__main__":
    main()
