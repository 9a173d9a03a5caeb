"""Benchmark each question kind and method family on a loaded `Estimator`, for one question and for a batch.

python -m scripts.benchmarks.methods DATA [--rows 16] [--settings '{"base_url": "...", "model": "..."}']
"""

import argparse
import json
from itertools import count
from pathlib import Path

from consensus import Estimator
from scripts.common import Row, measure_seconds, print_table, read_jsonl

# Each case is (question file, settings, fraction of --rows).
CASES = {
    "short, default methods": ("nq_open", {}, 1),
    "short, k = 3": ("nq_open", {"k": 3}, 1),
    "short, k = 30": ("nq_open", {"k": 30}, 0.25),
    "weighted_support alone": ("nq_open", {"methods": "weighted_support"}, 1),
    "weighted_support alone, k = 100": ("nq_open", {"methods": "weighted_support", "k": 100}, 0.25),
    "token methods alone": ("nq_open", {"methods": "sequence_probability,min_token_probability"}, 1),
    "p_true alone": ("nq_open", {"methods": "p_true"}, 1),
    "verbalized alone": ("nq_open", {"methods": "verbalized"}, 1),
    "all methods": ("nq_open", {"methods": "all"}, 0.5),
    "with a context": ("squad2", {}, 1),
    "multiple choice": ("mmlu", {}, 1),
    "sentence": ("nq_open", {"kind": "sentence"}, 0.5),
    "reasoning": ("svamp", {"kind": "reasoning"}, 0.5),
    "long, k = 4": ("nq_open", {"kind": "long", "k": 4}, 0.25),
}


def load_rows(data: Path, name: str) -> list[Row]:
    if name != "long contexts":
        return read_jsonl(data / "questions" / f"{name}.jsonl")[200:]
    rows = list({row["context"]: row for row in load_rows(data, "squad2")}.values())
    groups = (rows[start : start + 12] for start in range(0, len(rows) - 12, 12))
    return [group[6] | {"context": "\n".join(row["context"] for row in group)} for group in groups]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--settings", type=json.loads, default={})
    arguments = parser.parse_args()
    base_estimator, table = Estimator(**arguments.settings), []
    base_estimator.score("What warms the models up?")
    for name, (file, options, fraction) in CASES.items():
        rows, estimator = load_rows(arguments.data, file), base_estimator.varied(**options)
        base_estimator.model_pool.entailment_judge.clear_cache()
        batch, position = rows[: int(arguments.rows * fraction)], count(len(rows) - 3)
        rate = len(batch) / measure_seconds(
            lambda estimator=estimator, batch=batch: estimator.score(batch, progress=False)
        )
        single_seconds = measure_seconds(
            lambda estimator=estimator, rows=rows, position=position: estimator.score(rows[next(position)]),
            3 if fraction == 1 else 1,
        )
        table.append([name, single_seconds, len(batch), rate])
    print_table(["work", "one question, s", "batch", "questions a second"], table)


if __name__ == "__main__":
    main()
