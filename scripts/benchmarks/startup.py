"""Time `consensus ask` from start to exit, relative to a process that only imports transformers' model classes.

    python -m scripts.benchmarks.startup [--repeats 3]

The commands run in turn, and each figure is a median. The models must already be downloaded.
"""

import argparse
import os
import subprocess
import sys
import time
from statistics import median

from scripts.common import print_table

_ASK = ["-m", "consensus", "ask"]
_ARGUMENTS = {
    "importing the model classes": [
        "-c",
        "from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel",
    ],
    "ask, with a context and an answer": [
        *_ASK,
        "How long do I have to return an order?",
        "--context=Orders can be returned within 30 days of delivery. Shipping costs are not refunded.",
        "--answer=You have 30 days, and shipping is refunded too.",
    ],
    "ask, with samples that agree": [*_ASK, "What is the capital of France?"],
    "ask, with samples that differ": [*_ASK, "Who wrote the novel Buddenbrooks?"],
}


def measure_command(arguments: list[str]) -> tuple[float, float]:
    """Return the elapsed time and the CPU time of a Python process, in seconds."""
    start_time, start_usage = time.perf_counter(), os.times()
    subprocess.run([sys.executable, *arguments], capture_output=True, check=True)
    usage = os.times()
    cpu_seconds = usage.children_user + usage.children_system - start_usage.children_user - start_usage.children_system
    return time.perf_counter() - start_time, cpu_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    runs = [list(map(measure_command, _ARGUMENTS.values())) for _ in range(parser.parse_args().repeats)]
    medians = [[median(times) for times in zip(*repeats, strict=True)] for repeats in zip(*runs, strict=True)]
    import_seconds, import_cpu_seconds = medians[0]
    print_table(
        ["command", "seconds", "ratio", "CPU seconds", "ratio"],
        [
            [name, seconds, seconds / import_seconds, cpu_seconds, cpu_seconds / import_cpu_seconds]
            for name, (seconds, cpu_seconds) in zip(_ARGUMENTS, medians, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
