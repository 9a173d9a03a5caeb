"""Helpers shared by the benchmarks, experiments and simulations."""

import json
import subprocess
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from consensus.core.formatting import TextTable
from consensus.core.records import encode

Row = dict[str, Any]


def read_jsonl(path: str | Path) -> list[Row]:
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def load_or_score(path: Path, score: Callable[[], Iterable[Any]]) -> list[Row]:
    """Return the records cached at `path`, first creating the file with `score` if it does not exist."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"\n".join(encode(record.to_dict()) for record in score()))
    return read_jsonl(path)


def select_split(rows: Iterable[Row], split: str) -> list[Row]:
    """Return one of two splits by question hash: "choose" for tuning, or "report" for reported results."""
    return [row for row in rows if zlib.crc32(row["question"].encode()) % 2 == (split == "report")]


def measure_seconds(
    function: Callable[[], object], repeats: int = 1, read_clock: Callable[[], float] = time.perf_counter
) -> float:
    times = []
    for _ in range(repeats):
        start_time = read_clock()
        function()
        times.append(read_clock() - start_time)
    return median(times)


def measure_peak_memory(command: Sequence[str | Path]) -> int:
    """Run `command` and return its peak RSS in MB (Linux). A minimal parent process excludes this one's memory."""
    parent = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(subprocess.check_output([sys.executable, "-c", parent, *command])) // 1024


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [[f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    print(TextTable(header, cells).to_text(), end="\n\n", flush=True)
