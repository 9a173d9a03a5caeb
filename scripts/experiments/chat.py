"""Evaluate chat replies of varying length: each EVOUNA system is scored with the other four's answers as samples.

python -m scripts.experiments.chat DATA [QUESTIONS]
"""

import sys
from itertools import groupby, islice
from pathlib import Path

from consensus import Estimator, evaluate
from scripts.common import print_table, read_jsonl, select_split


def main(data: Path, count: int = 150, split: str = "report") -> None:
    answers = select_split(read_jsonl(data / "judged" / "evouna_triviaqa.jsonl"), split)
    rows = []
    for question, group in islice(groupby(answers, lambda row: row["question"]), count):
        replies = list(group)
        for reply in replies:
            samples = [other["answer"] for other in replies if other is not reply]
            rows.append(
                {"question": question, "answer": reply["answer"], "samples": samples, "correct": reply["human"]}
            )
    result = evaluate(Estimator().score(rows), resamples=0)
    table = [[name, metrics.raw.n, metrics["auroc"]] for name, metrics in result.methods.items()]
    print_table([f"{result.failed} failed", "n", "AUROC"], table)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:3]), *sys.argv[3:])
