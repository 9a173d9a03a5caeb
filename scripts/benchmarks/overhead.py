"""Measure the rows per CPU second of consensus's own code, with instant models, against another checkout.

    git worktree add BASELINE f296362
    python -m scripts.benchmarks.overhead DATA BASELINE [--rows 2048]

One process for each checkout scores the same batches in turn, so that a change in the machine's speed affects both.
Each row is scored once, so no result comes from a cache of an earlier repeat.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import batched
from pathlib import Path

from scripts.common import Row, print_table, read_jsonl

_FILES = {
    "TriviaQA, Mistral-7B": "recorded/triviaqa_mistral-7b-instruct_k10",
    "TriviaQA, SmolLM2-1.7B": "recorded/triviaqa_smollm2-1.7b_k10",
    "NQ, Llama-2-7B": "recorded/nq_llama2-7b-chat_k10",
    "NQ, Mistral-7B": "recorded/nq_mistral-7b-instruct_k10",
    "NQ, GPT-3.5": "recorded/nq_gpt-3.5_k10",
    "RAGTruth QA": "grounded/ragtruth_qa",
    "RAGTruth summaries": "grounded/ragtruth_summary",
}
_FIELDS = ("question", "context", "answer", "samples", "answer_logprobs", "sample_logprobs")
_BATCH_SIZE = 256
_WARM_UP_ROWS: list[Row] = [
    {"question": "Wie weit?", "answer": "3 km", "samples": ["2 miles", "3 mai 2020", "4 pm", "x+1", "2x"]},
    {"question": "Who wrote it?", "answer": "Ann wrote it in 1990.", "context": "It was written by Ann."},
]
"""These import the libraries for languages, units, dates and formulas, which is a cost of start-up."""


@contextmanager
def start_worker(checkout: Path) -> Iterator[subprocess.Popen[str]]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("overhead_worker.py"))]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as worker:
        measure_batch(worker, _WARM_UP_ROWS)
        yield worker


def measure_batch(worker: subprocess.Popen[str], rows: list[Row]) -> list[float]:
    """Return the CPU seconds without and with the detector's tokenizer."""
    assert worker.stdin and worker.stdout
    print(json.dumps(rows), file=worker.stdin, flush=True)
    return list(map(float, worker.stdout.readline().split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("baseline", type=Path)
    parser.add_argument("--rows", type=int, default=2048, help="The maximum for each workload.")
    parser.add_argument("--only", default="", help="Run only the workloads whose name contains this text.")
    arguments = parser.parse_args()
    table = []
    with start_worker(Path(__file__).parents[2]) as current, start_worker(arguments.baseline) as baseline:
        for name in (name for name in _FILES if arguments.only in name):
            stored_rows = read_jsonl(arguments.data / f"{_FILES[name]}.jsonl")[: arguments.rows]
            rows = [{field: row[field] for field in _FIELDS if field in row} for row in stored_rows]
            times = [
                measure_batch(current, list(batch)) + measure_batch(baseline, list(batch))
                for batch in batched(rows, _BATCH_SIZE, strict=False)
            ]
            rate, tokenized_rate, baseline_rate, _ = (len(rows) / sum(seconds) for seconds in zip(*times, strict=True))
            speedups = [f"{value / baseline_rate:.1f}x" for value in (rate, tokenized_rate)]
            table.append([name, len(rows), round(rate), round(baseline_rate), *speedups])
    print_table(["workload", "rows", "rows per second", "baseline's", "speedup", "with our tokenizer"], table)


if __name__ == "__main__":
    main()
