"""Time each CLI command on a small and a large input, including start-up and model loading.

python -m scripts.benchmarks.commands DATA [--records 100000]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.common import measure_seconds, print_table, read_jsonl

MOCK = "--backend mock --cluster exact"


def time_command(command: str, directory: str) -> float:
    def run_command() -> None:
        result = subprocess.run(
            [sys.executable, "-m", "consensus", *command.split()], cwd=directory, capture_output=True
        )
        if result.returncode > 1:  # Status 1 only indicates a failed row or an alarm.
            raise SystemExit(result.stderr.decode())

    return measure_seconds(run_command)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--records", type=int, default=100_000)
    arguments = parser.parse_args()
    data, row_counts = arguments.data.resolve(), (1000, arguments.records)
    questions = read_jsonl(data / "questions" / "nq_open.jsonl")
    numbered = [
        row | {"question": f"{n}. {row['question']}", "id": n}
        for n in range(row_counts[1])
        for row in [questions[n % len(questions)]]
    ]
    random_uniform = random.Random(0).random
    confidences = [
        {"confidence": (probability := random_uniform()), "correct": random_uniform() < probability}
        for _ in range(row_counts[1])
    ]
    # Each case is (input rows, row counts, command). N in the command is replaced by the row count.
    cases = {
        "--help": ([], [1], "--help"),
        "ask": ([], [1], "ask Why?"),
        "score, questions": (questions[300:], (1, 64), "score in.jsonl -o real.jsonl --overwrite"),
        "score, recorded samples": (
            read_jsonl(data / "recorded" / "triviaqa_smollm2-1.7b_k10.jsonl"),
            (1, 256),
            "score in.jsonl -o real.jsonl --overwrite",
        ),
        "grade": (read_jsonl(data / "judged" / "nq301.jsonl"), (1, 1000), "grade in.jsonl -o real.jsonl --overwrite"),
        "score, the mock": (numbered, row_counts, f"score in.jsonl -o N.jsonl {MOCK}"),
        "score again, nothing left": (numbered, row_counts, f"score in.jsonl -o N.jsonl {MOCK}"),
        "evaluate": ([], row_counts, "evaluate N.jsonl"),
        "evaluate --report": ([], row_counts, "evaluate N.jsonl --report report.html"),
        "calibrate --max-risk": ([], row_counts, "calibrate N.jsonl -o risk.json --max-risk 0.2"),
        "calibrate --early-stop": ([], row_counts, "calibrate N.jsonl -o early.json --coverage 0.5 --early-stop"),
        "score --policy, scored rows": ([], row_counts, "score N.jsonl -o N-decided.jsonl --policy risk.json"),
        "score --policy, stopping early": (
            numbered,
            row_counts,
            f"score in.jsonl -o N-early.jsonl --policy early.json {MOCK}",
        ),
        "monitor": ([], row_counts, "monitor N-decided.jsonl --policy risk.json"),
        "evaluate --by-k --table": ([], row_counts, "evaluate N.jsonl --by-k --table table.tex"),
        "score --policy, to CSV": ([], row_counts, "score N.jsonl -o N.csv --policy risk.json"),
        "score --policy, to Parquet": ([], row_counts, "score N.jsonl -o N.parquet --policy risk.json"),
        "evaluate, from CSV": ([], row_counts, "evaluate N.csv"),
        "evaluate, from Parquet": ([], row_counts, "evaluate N.parquet"),
        "calibrate, a table of confidences": (
            confidences,
            row_counts,
            "calibrate in.jsonl -o table.json --max-risk 0.2",
        ),
        "score --policy, that table": (confidences, row_counts, "score in.jsonl -o N-table.jsonl --policy table.json"),
    }
    table = []
    with tempfile.TemporaryDirectory() as directory:
        for name, (rows, counts, command) in cases.items():
            cells = []
            for count in counts:
                Path(directory, "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:count]))
                cells += [count, time_command(command.replace("N", str(count)), directory)]
            table.append([name, *cells, "", ""][:5])
    print_table(["command", "rows", "seconds", "rows", "seconds"], table)


if __name__ == "__main__":
    main()
