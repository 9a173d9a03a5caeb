"""Measure each feature's overhead through Python, the CLI and HTTP, on one row and on many.

    python -m scripts.benchmarks.interfaces DATA [--rows 10] [--probe DIR]

The mock backend and `--cluster exact` exclude model time, which approximates a GPU run. CLI times include start-up.
HTTP uses eight clients with one row per request.
With --probe, only that trained score and a token score are timed, on the default model.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from consensus import Estimator
from scripts.benchmarks.serving import CONSENSUS_COMMAND, post_row, start_server
from scripts.common import Row, measure_seconds, print_table, read_jsonl

OPTIONS = {"cluster": "exact", "grader": "match"}


def to_chat_log(row: Row) -> Row:
    replies = [{"message": {"role": "assistant", "content": text}} for text in (row["answer"], *row["samples"])]
    return {"request": {"messages": [{"role": "user", "content": row["question"]}]}, "response": {"choices": replies}}


def lengthen_field(rows: list[Row], field: str) -> list[Row]:
    return [
        row | {field: "\n\n".join(other[field] for other in rows[index::7][:10])}
        for index, row in enumerate(rows[:-70])
    ]


def build_workloads(data: Path) -> dict[str, list[Row]]:
    def read_fields(file: str, *names: str) -> list[Row]:
        rows = ({"question": "Tell me about this person."} | row for row in read_jsonl(data / f"{file}.jsonl"))
        return [{name: row[name] for name in ("question", *names)} for row in rows]

    recorded = read_fields("recorded/nq_llama2-7b-chat_k10", "answer", "samples")
    rag = [row | {"context": str(row["context"])} for row in read_fields("grounded/ragtruth_qa", "context", "answer")]
    return {
        "questions": read_fields("questions/nq_open"),
        "recorded samples": recorded,
        "those, graded": read_fields("recorded/nq_llama2-7b-chat_k10", "answer", "samples", "answers"),
        "those, with a second model's": [row | {"second_samples": row["samples"][:5]} for row in recorded],
        "chat logs": list(map(to_chat_log, read_fields("recorded/nq_gpt-3.5_k10", "answer", "samples"))),
        "paragraphs with samples": read_fields("recorded/wikibio", "answer", "samples"),
        "RAG answers": rag,
        "ten times the context": lengthen_field(rag, "context"),
        "ten times the answer": lengthen_field(rag, "answer"),
    }


def measure_row_latencies(rows: list[Row], counts: tuple[int, ...], options: dict[str, object]) -> Iterator[str]:
    estimator, flags = Estimator(**options, answer_is="model"), [f"--{name}={value}" for name, value in options.items()]
    with tempfile.TemporaryDirectory() as directory, start_server(flags) as url, ThreadPoolExecutor(8) as clients:

        def score_in_python(rows: list[Row]) -> None:
            estimator.score(rows, progress=False)

        def score_over_http(rows: list[Row]) -> None:
            list(clients.map(partial(post_row, url), rows))

        def score_with_cli(rows: list[Row]) -> None:
            Path(directory, "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            line = [
                *CONSENSUS_COMMAND,
                "score",
                "in.jsonl",
                "-o",
                "out.jsonl",
                "--overwrite",
                "--answer-is=model",
                *flags,
            ]
            subprocess.run(line, cwd=directory, capture_output=True, check=True)

        for interface in (score_in_python, score_over_http, score_with_cli):
            row_iterator = cycle(rows)
            if interface is not score_with_cli:
                interface(list(islice(row_iterator, counts[1])))
            for count in counts:
                yield f"{measure_seconds(partial(interface, list(islice(row_iterator, count)))) / count * 1000:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=10)
    parser.add_argument("--probe", type=Path)
    arguments = parser.parse_args()
    counts = (1, arguments.rows, 10 * arguments.rows)
    workloads = {
        name: (rows, OPTIONS if "answer" in rows[0] else OPTIONS | {"backend": "mock"})
        for name, rows in build_workloads(arguments.data).items()
    }
    if arguments.probe:
        scores = {"a token score": "normalised_probability", "the probe": arguments.probe.resolve()}
        workloads = {name: (workloads["questions"][0], {"methods": method}) for name, method in scores.items()}
    table = [[name, *measure_row_latencies(rows, counts, options)] for name, (rows, options) in workloads.items()]
    print_table(
        ["ms a row", *(f"{interface} {count}" for interface in ("Python", "HTTP", "command") for count in counts)],
        table,
    )


if __name__ == "__main__":
    main()
