"""Compare the HTTP server's throughput on loopback with the batch command's on the same questions.

python -m scripts.benchmarks.serving DATA [--rows 128] [-- OPTIONS FOR BOTH]
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.request import urlopen

from consensus import Estimator
from scripts.common import Row, measure_seconds, read_jsonl

CONSENSUS_COMMAND = [sys.executable, "-m", "consensus"]


@contextmanager
def start_server(options: list[str]) -> Iterator[str]:
    with subprocess.Popen(
        [*CONSENSUS_COMMAND, "serve", "--port", "0", *options], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield next(line for line in process.stderr if line.startswith("serving on")).split()[-1]
        finally:
            process.terminate()


def post_row(url: str, row: Row) -> None:
    urlopen(f"{url}/score", json.dumps(row).encode()).read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=128)
    arguments, options = parser.parse_known_args()
    source = arguments.data / "questions" / "nq_open.jsonl"
    rows = read_jsonl(source)[: arguments.rows]
    with tempfile.TemporaryDirectory() as directory:
        command = [
            *CONSENSUS_COMMAND,
            "score",
            source,
            "-o",
            f"{directory}/out.jsonl",
            "--limit",
            str(len(rows)),
            *options,
        ]
        summary = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    batch_throughput = float(re.search(r"([\d,.]+) rows a second", summary)[1].replace(",", ""))
    with start_server(options) as url, ThreadPoolExecutor(32) as clients:
        server_throughput = len(rows) / measure_seconds(lambda: list(clients.map(partial(post_row, url), rows)))
    print(
        f"32 clients: {server_throughput:.2f} rows a second, {server_throughput / batch_throughput:.0%} of the batch "
        f"command's {batch_throughput:.2f}."
    )

    mock = Estimator(backend="mock", cluster="exact")
    with start_server(["--backend", "mock", "--cluster", "exact"]) as url:
        overhead_seconds = measure_seconds(lambda: post_row(url, rows[0]), 200) - measure_seconds(
            lambda: mock.score(rows[:1]), 200
        )
    print(f"A lone request takes {overhead_seconds * 1000:.1f} ms longer than its scoring, HTTP included.")


if __name__ == "__main__":
    main()
