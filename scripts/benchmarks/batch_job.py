"""Benchmark a batch job on the mock backend: throughput, peak memory and crash recovery.

python -m scripts.benchmarks.batch_job [--only scale kills]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scripts.common import measure_peak_memory, measure_seconds, print_table


def build_command(source: Path, output: Path, *options: str) -> list[str | Path]:
    return [
        sys.executable,
        "-m",
        "consensus",
        "score",
        source,
        "-o",
        output,
        "--backend",
        "mock",
        "--cluster",
        "exact",
        *options,
    ]


def write_questions(path: Path, count: int) -> Path:
    with path.open("w") as file:
        for n in range(count):
            print(
                json.dumps({"question": f"Which town lies {n} miles up the river?", "answers": [f"Town {n}"]}),
                file=file,
            )
    return path


def benchmark_scaling(directory: Path) -> None:
    table = []
    for count in (100_000, 1_000_000):
        source, start_time = write_questions(directory / f"{count}.jsonl", count), time.perf_counter()
        memory = measure_peak_memory(build_command(source, directory / f"{count}.out.jsonl"))
        elapsed = time.perf_counter() - start_time
        table.append([f"{count:,}", round(elapsed, 1), round(count / elapsed), memory])
    print_table(["rows", "seconds", "rows a second", "peak MB"], table)


def benchmark_crash_recovery(directory: Path, target_kill_count: int = 100) -> None:
    """Kill jobs at random times between start-up and the final rename, and rerun each until it completes."""
    source, generator = write_questions(directory / "in.jsonl", 3000), random.Random(0)
    full_run_seconds = measure_seconds(
        lambda: subprocess.run(
            build_command(source, directory / "whole.jsonl", "--batch-size", "50"), capture_output=True
        )
    )
    kill_count = job_count = identical_count = 0
    while kill_count < target_kill_count:
        output = directory / f"job{job_count}.jsonl"
        while True:
            try:
                timeout = generator.uniform(0.1, 1) * full_run_seconds if kill_count < target_kill_count else None
                subprocess.run(
                    build_command(source, output, "--batch-size", "50"),
                    capture_output=True,
                    check=True,
                    timeout=timeout,
                )
                break
            except subprocess.TimeoutExpired:  # subprocess.run has already sent SIGKILL.
                kill_count += 1
        job_count += 1
        identical_count += output.read_bytes() == (directory / "whole.jsonl").read_bytes()
    print(
        f"{kill_count} kills over {job_count} jobs; {identical_count} outputs are identical to an uninterrupted run's."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=["scale", "kills"])
    with tempfile.TemporaryDirectory() as directory:
        for name in parser.parse_args().only:
            {"scale": benchmark_scaling, "kills": benchmark_crash_recovery}[name](Path(directory))


if __name__ == "__main__":
    main()
