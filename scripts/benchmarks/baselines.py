"""Benchmark consensus, UQLM and LM-Polygraph on the same questions, weights, prompt, k and token limit.

    python -m scripts.benchmarks.baselines DATA BASELINES_PYTHON [--only questions recorded sampling] [--repeats 3]
                                                    [--rows 64] [--baseline-rows 16] [--without WORD...] [--cpu-time]

scripts/baselines/worker.py documents the baselines' environment. Each repeat uses new questions, of which a baseline
samples the first few. Results are median questions per second over the repeats, excluding model loading.
--without skips the configurations whose names contain one of the words.
--cpu-time measures process CPU time, for a machine with other load. Use it with OMP_NUM_THREADS=1.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers

from consensus import Estimator
from consensus.core.config import Settings
from consensus.core.records import Record
from consensus.core.requests import Request
from consensus.data.templates import load_generation_template
from consensus.inference.device import format_dtype, select_dtype
from scripts.baselines.client import BaselineClient
from scripts.common import Row, measure_seconds, print_table, read_jsonl

DEFAULTS = Settings()
FASTEST_DTYPE = format_dtype(select_dtype(torch.device("cpu")))
"""The fastest dtype on this CPU that the baselines support."""
BenchmarkCase = tuple[int, Callable[[list[Row]], float]]
"""A row count, and a function that returns the elapsed seconds for those rows."""


def compare_throughput(
    title: str, rows: list[Row], cases: dict[str, BenchmarkCase], options: argparse.Namespace
) -> None:
    cases = {name: case for name, case in cases.items() if not any(word in name for word in options.without)}
    step = max(count for count, _ in cases.values())
    rates: dict[str, list[float]] = {name: [] for name in cases}
    for repeat in range(options.repeats):
        for name, (count, time_rows) in cases.items():
            rates[name].append(count / time_rows(rows[repeat * step :][:count]))
    consensus_rate = median(next(iter(rates.values())))
    table = [
        [name, cases[name][0], median(rate), f"{consensus_rate / median(rate):.1f}x"] for name, rate in rates.items()
    ]
    print_table([title, "rows", "a second", "we are"], table)


def build_timer(estimator: Estimator, warm_up: Row, options: argparse.Namespace) -> Callable[[list[Row]], float]:
    estimator.score([warm_up])
    return lambda rows: measure_seconds(lambda: estimator.score(rows, progress=False), read_clock=options.clock)


def build_requests(rows: list[Row], shots: int | None = None) -> list[Request]:
    template = load_generation_template("short", Settings(shots=shots))
    records = [Record(id=row["id"], question=row["question"]) for row in rows]
    return [
        Request(template.render_prompt(record), True, range(DEFAULTS.k), 1000 * n) for n, record in enumerate(records)
    ]


def benchmark_pipeline(rows: list[Row], client: BaselineClient, options: argparse.Namespace) -> None:
    def time_baseline(function: str, dtype: str, batch_size: int, rows: list[Row]) -> float:
        requests = build_requests(rows)
        chats = [row | {"messages": request.prompt.messages} for row, request in zip(rows, requests, strict=True)]
        settings = {"model": DEFAULTS.model, "nli_model": DEFAULTS.nli_model, "k": DEFAULTS.k}
        return client.call_function(
            function,
            rows=chats,
            dtype=dtype,
            batch_size=batch_size,
            max_tokens=requests[0].prompt.max_tokens,
            **settings,
        )

    cases = {
        "consensus": (64, build_timer(Estimator(), rows[-1], options)),
        "UQLM, defaults": (options.baseline_rows, partial(time_baseline, "time_uqlm_pipeline", "float32", 32)),
        "LM-Polygraph, defaults": (
            options.baseline_rows,
            partial(time_baseline, "time_polygraph_pipeline", "float32", 1),
        ),
        **{
            f"LM-Polygraph, {FASTEST_DTYPE}, batch {size}": (
                options.baseline_rows,
                partial(time_baseline, "time_polygraph_pipeline", FASTEST_DTYPE, size),
            )
            for size in (4, 16)
        },
    }
    if FASTEST_DTYPE != "float32":
        cases[f"UQLM, {FASTEST_DTYPE}"] = (
            options.baseline_rows,
            partial(time_baseline, "time_uqlm_pipeline", FASTEST_DTYPE, 32),
        )
    compare_throughput("questions to scores", rows, cases, options)


def benchmark_clustering(rows: list[Row], client: BaselineClient, options: argparse.Namespace) -> None:
    def time_baseline(function: str, dtype: str, batch_size: int, rows: list[Row]) -> float:
        return client.call_function(
            function, rows=rows, nli_model=DEFAULTS.nli_model, dtype=dtype, batch_size=batch_size
        )

    rows = [{name: row[name] for name in ("id", "question", "samples")} for row in rows]
    cases = {
        "consensus": (options.rows, build_timer(Estimator(methods="discrete_entropy"), rows[-1], options)),
        "UQLM, defaults": (options.rows, partial(time_baseline, "time_uqlm_clustering", "float32", 32)),
        "LM-Polygraph, defaults": (options.rows, partial(time_baseline, "time_polygraph_clustering", "float32", 10)),
        **{
            f"LM-Polygraph, {FASTEST_DTYPE}, batch {size}": (
                options.rows,
                partial(time_baseline, "time_polygraph_clustering", FASTEST_DTYPE, size),
            )
            for size in (16, 32, 100)
        },
    }
    if FASTEST_DTYPE != "float32":
        cases[f"UQLM, {FASTEST_DTYPE}"] = (
            options.rows,
            partial(time_baseline, "time_uqlm_clustering", FASTEST_DTYPE, 32),
        )
    compare_throughput("recorded samples to entropy", rows, cases, options)


def benchmark_sampling(rows: list[Row], options: argparse.Namespace) -> None:
    backend = Estimator().model_pool.backend
    backend.generate(build_requests(rows[-1:]), 1.0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULTS.model)
    baseline_model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULTS.model, dtype=FASTEST_DTYPE)

    def generate_samples(shots: int, rows: list[Row]) -> None:
        for request in build_requests(rows, shots):
            inputs = tokenizer.apply_chat_template(
                request.prompt.messages, add_generation_prompt=True, return_tensors="pt"
            )
            limit = request.prompt.max_tokens
            baseline_model.generate(
                **inputs, do_sample=True, top_k=0, num_return_sequences=DEFAULTS.k, max_new_tokens=limit
            )

    for shots in (5, 0):
        cases = {
            "consensus": (
                64,
                lambda rows, shots=shots: measure_seconds(
                    lambda: backend.generate(build_requests(rows, shots), 1.0), read_clock=options.clock
                ),
            ),
            f"generate, {FASTEST_DTYPE}": (
                4,
                lambda rows, shots=shots: measure_seconds(
                    lambda: generate_samples(shots, rows), read_clock=options.clock
                ),
            ),
        }
        compare_throughput(f"sampling, {shots} shots", rows, cases, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("peers")
    parser.add_argument("--only", nargs="+", default=["questions", "recorded", "sampling"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, default=64, help="Rows of recorded samples per repeat.")
    parser.add_argument("--baseline-rows", type=int, default=16, help="Questions that a baseline samples per repeat.")
    parser.add_argument(
        "--cpu-time", dest="clock", action="store_const", const=time.process_time, default=time.perf_counter
    )
    parser.add_argument("--without", nargs="+", default=[])
    arguments = parser.parse_args()
    questions = read_jsonl(arguments.data / "questions" / "triviaqa.jsonl")[1600:]
    recorded = read_jsonl(arguments.data / "recorded" / "triviaqa_mistral-7b-instruct_k10.jsonl")[::-1]
    with BaselineClient(arguments.peers) as client:
        client.call_function("select_clock", name=arguments.clock.__name__)
        if "questions" in arguments.only:
            benchmark_pipeline(questions, client, arguments)
        if "recorded" in arguments.only:
            benchmark_clustering(recorded, client, arguments)
    if "sampling" in arguments.only:
        benchmark_sampling(questions, arguments)


if __name__ == "__main__":
    main()
