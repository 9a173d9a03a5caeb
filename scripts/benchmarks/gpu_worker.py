"""Times one contender of the GPU benchmark, in a process that `scripts.benchmarks.gpu` starts.

It imports its libraries at once, and loads its models when it receives a pickled `Job` on standard input.
"""

import cProfile
import json
import pickle
import sys
import time
from pathlib import Path
from pstats import Stats
from statistics import mean
from typing import Any, NamedTuple

from scripts.benchmarks.gpu_workloads import WORKLOADS

_WARM_UP_ROW_COUNT = 32
_PROFILE_LINE_COUNT = 50


class Job(NamedTuple):
    model: str
    nli_model: str
    engine_options: dict[str, Any]
    questions_path: str
    row_counts: dict[str, int]
    """The number of rows that are scored at once, by workload name."""
    profiles: bool
    results_path: Path


class Measurement(NamedTuple):
    contender: str
    workload: str
    row_count: int
    seconds: float


def main(contender: str) -> None:
    from scripts.benchmarks.gpu_contenders import CONTENDERS

    if "vllm" in contender:
        from vllm import LLM  # noqa: F401

    job: Job = pickle.load(sys.stdin.buffer)
    start_time = time.perf_counter()
    pipeline = CONTENDERS[contender](job.model, job.nli_model, job.engine_options)

    def measure_workload(name: str, row_count: int, call_count: int, run_name: str) -> tuple[float, str]:
        """Return the mean seconds per call of `row_count` rows, and a description of the samples."""
        workload = WORKLOADS[name]
        rows = workload.build_rows(job.questions_path, row_count * call_count, f"{run_name} {row_count}")
        start_time = time.perf_counter()
        scored = [row for index in range(call_count) for row in pipeline.score_rows(rows[index::call_count], workload)]
        seconds = (time.perf_counter() - start_time) / call_count
        word_count = mean(len(sample.split()) for row in scored for sample in row.samples)
        distinct_count = mean(len(set(row.samples)) for row in scored)
        return seconds, f"{word_count:.1f} words per sample, {distinct_count:.1f} distinct samples per row"

    for row_count in (min(_WARM_UP_ROW_COUNT, max(job.row_counts.values())), 1):
        measure_workload("short", row_count, 1, "warm-up")
    print(f"{contender}: loaded and warmed up in {time.perf_counter() - start_time:.0f} s", flush=True)
    for name, bulk_count in job.row_counts.items():
        for row_count, call_count in {bulk_count: 1, 1: WORKLOADS[name].single_question_count}.items():
            seconds, description = measure_workload(name, row_count, call_count, "timed")
            print(
                f"{contender}: {name}, {row_count} at once: {seconds:.3f} s, {row_count / seconds:.1f} rows/s "
                f"({description})",
                flush=True,
            )
            with job.results_path.open("a") as results:
                print(json.dumps(Measurement(contender, name, row_count, seconds)), file=results)
        if job.profiles:
            with cProfile.Profile() as profile:
                measure_workload(name, max(bulk_count // 4, 1), 1, "profiled")
            Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(_PROFILE_LINE_COUNT)
            sys.stdout.flush()


if __name__ == "__main__":
    main(sys.argv[1])
