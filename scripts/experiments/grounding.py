"""Measure how well `context_support` detects answers that annotators marked as unsupported by their context.

    python -m scripts.experiments.grounding DATA RUNS [--rows 900] [--sets NAME...] [--cluster exact]

RUNS caches the records. An answer is flagged below a confidence of 0.5, and a refusal is never flagged.
"""

import argparse
import random
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.metrics import f1_score, roc_auc_score

from consensus import Estimator, evaluate
from scripts.common import Row, load_or_score, print_table, read_jsonl

SETS = ("ragtruth_qa", "ragtruth_summary", "ragtruth_data2txt", "summedits", "expertqa", "refchecker_dolly")


def sample_rows(path: Path, row_count: int) -> list[Row]:
    """A smaller sample is a prefix of a larger one."""
    rows = [{key: row[key] for key in ("question", "context", "answer", "correct")} for row in read_jsonl(path)]
    random.Random(0).shuffle(rows)
    return rows[:row_count]


def compute_metrics(records: list[Row]) -> list[object]:
    correct = np.array([record["correct"] for record in records])
    confidence = np.array([1.0 if record.get("refused") else record["confidence"] for record in records])
    metrics = evaluate(confidence={"default": confidence}, correct=correct, resamples=0).methods["default"]
    length_auroc = roc_auc_score(~correct, [len(record["answer"]) for record in records])
    return [len(records), metrics["auroc"], length_auroc, f1_score(~correct, confidence < 0.5), metrics["ece"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--rows", type=int, default=900)
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--cluster", default="nli")
    arguments = parser.parse_args()
    estimator, records = Estimator(cluster=arguments.cluster), {}
    for name in arguments.sets:
        rows = sample_rows(arguments.data / "grounded" / f"{name}.jsonl", arguments.rows)
        cache_path = arguments.runs / f"{name}-{arguments.cluster}-{len(rows)}.jsonl"
        records[name] = load_or_score(cache_path, partial(estimator.score, rows))
    records["all of RAGTruth"] = [record for name in records if name.startswith("ragtruth") for record in records[name]]
    table = [[name, *compute_metrics(part)] for name, part in records.items() if part]
    print_table(["set", "n", "AUROC", "by length alone", "F1", "ECE"], table)


if __name__ == "__main__":
    main()
