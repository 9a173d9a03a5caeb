"""Benchmark questions to scores on a GPU, against bare vLLM with stock batched NLI.

    python -m scripts.benchmarks.gpu [--contenders tree vllm bare-vllm] [--workloads short rag=256 long=64] [--tiny]

The contenders are consensus with its tree sampler (tree) and with its vLLM backend (vllm), and stock pipelines around
vLLM (bare-vllm) and transformers' generate (generate). Each runs in its own process, and prints each result at once.
Each workload is scored all at once, and one question at a time. The language model has random weights, with a trained
model's sharpness and reply length. Its 256-token replies have no final answer, so they need no NLI.
"""

import argparse
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from consensus.core.config import Settings
from consensus.core.formatting import TextTable
from scripts.benchmarks.gpu_worker import Job, Measurement
from scripts.benchmarks.gpu_workloads import ROOT, WORKLOADS
from scripts.common import read_jsonl

_BASELINES = ("bare-vllm", "generate")
_MIN_MEMORY_FOR_8B = 35e9
_WORKER_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING", "TQDM_DISABLE": "1"}
_TEST_ARGUMENTS = {
    "CUDA against float32": [
        "tests/inference",
        "tests/semantics/test_judges_integration.py",
        "-k",
        "(random_weights or top_p) and not cpu",
    ],
    "vLLM": ["tests/backends/test_contract.py", "-k", "vllm"],
}


def parse_workload(text: str) -> tuple[str, int | None]:
    name, _, row_count = text.partition("=")
    if name not in WORKLOADS:
        raise argparse.ArgumentTypeError(f"the name must be one of {', '.join(WORKLOADS)}, got {name!r}")
    return name, parse_row_count(row_count) if row_count else None


def parse_row_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"a row count must be an integer of at least 1, got {text!r}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=["tree", "vllm", *_BASELINES],
        default=["tree", "vllm", "bare-vllm"] if find_spec("vllm") else ["tree", "generate"],
        help="default: tree, vllm and bare-vllm; without vLLM, tree and generate",
    )
    parser.add_argument(
        "--workloads",
        nargs="+",
        type=parse_workload,
        default=[(name, None) for name in WORKLOADS],
        metavar="NAME[=ROWS]",
        help=f"default: {' '.join(WORKLOADS)}",
    )
    parser.add_argument("--rows", type=parse_row_count, help="rows per workload; default: 2000, or 4 with --tiny")
    parser.add_argument("--questions", default=str(ROOT / "examples" / "questions.jsonl"), help="a JSON Lines file")
    parser.add_argument("--shape", choices=["8b", "1b"], help="default: 8b, or 1b on a GPU with under 35 GB")
    parser.add_argument("--tiny", action="store_const", const="tiny", dest="shape", help="a model that needs no GPU")
    parser.add_argument("--tokenizer", default=Settings.model, help="the model that provides the tokenizer")
    parser.add_argument("--nli-model", default=Settings.nli_model)
    parser.add_argument("--model-directory", type=Path, help="keeps the random model, and reuses it in later runs")
    parser.add_argument("--engine", type=json.loads, default={}, help="JSON arguments for both vLLM engines")
    parser.add_argument("--timeout", type=float, help="seconds per contender")
    parser.add_argument("--profile", action="store_true", help="also profile a quarter of each workload")
    parser.add_argument("--test", action="store_true", help="first test CUDA against float32, and vLLM if installed")
    parser.add_argument("--output", type=Path, help="a Markdown file for the report")
    return parser.parse_args()


def run_cuda_tests() -> tuple[list[str], bool]:
    """Return a summary line for each test run, and whether all passed."""
    lines, all_passed = [], True
    for name, arguments in _TEST_ARGUMENTS.items():
        if name == "vLLM" and not find_spec("vllm"):
            lines.append("vLLM is not installed, and was not run.")
            continue
        command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "--tb=short", *arguments]
        result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
        print(result.stdout, flush=True)
        lines.append(f"{name}: {result.stdout.strip().rpartition('\n')[2]}")
        all_passed &= not result.returncode
    return lines, all_passed


@contextmanager
def start_worker(contender: str) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "scripts.benchmarks.gpu_worker", contender]
    environment = _WORKER_ENVIRONMENT | dict(os.environ)
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, process_group=0) as worker:
        try:
            yield worker
        finally:
            kill_worker(worker)


def kill_worker(worker: subprocess.Popen[bytes]) -> None:
    """Kill the worker's process group, which includes vLLM's engine process."""
    with suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL)
    worker.wait()


def run_job(worker: subprocess.Popen[bytes], job: Job, timeout: float | None) -> str | None:
    """Return why the worker failed, or None."""
    try:
        worker.communicate(pickle.dumps(job), timeout)
    except subprocess.TimeoutExpired:
        return f"exceeded the timeout of {timeout:g} s"
    finally:
        kill_worker(worker)
    return f"exited with status {worker.returncode}" if worker.returncode else None


def prepare_model(arguments: argparse.Namespace, parent_directory: Path) -> tuple[Path, str]:
    """Build the random model unless it exists. Return its directory, and the name of the hardware."""
    import torch

    from scripts.benchmarks.gpu_model import build_random_model

    has_gpu = torch.cuda.is_available()
    if not has_gpu and arguments.shape != "tiny":
        sys.exit("torch finds no CUDA device; pass --tiny to check the benchmark on the CPU")
    shape = arguments.shape or ("8b" if torch.cuda.get_device_properties().total_memory > _MIN_MEMORY_FOR_8B else "1b")
    directory = parent_directory / f"random-llama-{shape}"
    if not directory.exists():
        start_time, temporary_directory = time.perf_counter(), directory.with_suffix(".tmp")
        build_random_model(shape, arguments.tokenizer, temporary_directory)
        temporary_directory.rename(directory)
        torch.cuda.empty_cache()
        print(f"built {directory} in {time.perf_counter() - start_time:.0f} s", flush=True)
    return directory, torch.cuda.get_device_name() if has_gpu else "a CPU"


def build_table(measurements: Sequence[Measurement], contenders: Sequence[str]) -> TextTable:
    """Tabulate rows per second, with each rate's ratio to the first baseline that has a result."""
    rates: dict[str, dict[str, float]] = {}
    for contender, workload, row_count, seconds in measurements:
        rates.setdefault(f"{WORKLOADS[workload].title}, {row_count:,} at once", {})[contender] = row_count / seconds

    def format_rate(contender: str, row_rates: dict[str, float]) -> str:
        if contender not in row_rates:
            return "failed"
        rate, baseline = row_rates[contender], next((name for name in _BASELINES if name in row_rates), contender)
        return f"{rate:.2f}" + ("" if contender == baseline else f" ({rate / row_rates[baseline]:.2f}x)")

    return TextTable(
        ["questions per second", *contenders],
        [[title, *(format_rate(name, row_rates) for name in contenders)] for title, row_rates in rates.items()],
    )


def main() -> None:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwinds the stack, which kills the workers.
    notes, all_passed = run_cuda_tests() if arguments.test else ([], True)
    default_row_count = arguments.rows or (4 if arguments.shape == "tiny" else 2000)
    with ExitStack() as stack:
        temporary_directory = Path(stack.enter_context(TemporaryDirectory()))
        # The workers import their libraries while the model is built.
        workers = {name: stack.enter_context(start_worker(name)) for name in dict.fromkeys(arguments.contenders)}
        model_directory, hardware = prepare_model(arguments, arguments.model_directory or temporary_directory)
        job = Job(
            str(model_directory),
            arguments.nli_model,
            arguments.engine,
            arguments.questions,
            {name: row_count or default_row_count for name, row_count in arguments.workloads},
            arguments.profile,
            temporary_directory / "results.jsonl",
        )
        job.results_path.touch()
        for name, worker in workers.items():
            if failure := run_job(worker, job, arguments.timeout):
                notes.append(f"{name} {failure}.")
                print(notes[-1], flush=True)
                all_passed = False
        measurements = [Measurement(*fields) for fields in read_jsonl(job.results_path)]
    versions = [
        f"{distribution.name} {distribution.version}"
        for name in ("torch", "transformers", "vllm")
        for distribution in metadata.distributions(name=name)
    ]
    notes.append(f"Models: {model_directory.name} and {arguments.nli_model}. vLLM overrides: {arguments.engine}.")
    report = (
        f"# {hardware}, {', '.join(versions)}\n\n"
        + "".join(f"- {note}\n" for note in notes)
        + f"\n{build_table(measurements, list(workers)).to_markdown()}"
    )
    print(report)
    if arguments.output:
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
        arguments.output.write_text(report)
    sys.exit(not all_passed)


if __name__ == "__main__":
    main()
