"""Compare samples from a second model with more samples from one model, on recorded pairs of models.

    python -m scripts.experiments.second_model DATA OUTPUT_DIR [--rows 300] [--half report]

Scored rows are cached in OUTPUT_DIR. The table's last line uses a weak second model, which is sampled locally.
"""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path

from consensus import Estimator
from scripts.common import Row, load_or_score, print_table, read_jsonl, select_split
from scripts.experiments.ranking import compare_aurocs

PAIRS = {
    "TriviaQA": ("triviaqa_mistral-7b-instruct_k10", "triviaqa_llama2-7b-chat_k10"),
    "NQ": ("nq_mistral-7b-instruct_k10", "nq_llama2-7b-chat_k10"),
}
WEAK_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SINGLE_MODEL_METHODS = "weighted_support,support"
TWO_MODEL_METHODS = "joint_support,second_support,support"


def load_paired_rows(data: Path, split: str, count: int) -> Iterator[tuple[str, list[Row]]]:
    for files in PAIRS.values():
        first, second = (
            {row["question"]: row for row in read_jsonl(data / "recorded" / f"{file}.jsonl")} for file in files
        )
        shared = [row["question"] for row in select_split(first.values(), split) if row["question"] in second]
        random.Random(0).shuffle(shared)
        for file, primary_rows, secondary_rows in ((files[0], first, second), (files[1], second, first)):
            yield (
                file,
                [
                    primary_rows[question] | {"second_samples": secondary_rows[question]["samples"]}
                    for question in shared[:count]
                ],
            )


def truncate_samples(rows: list[Row], primary_count: int, second_count: int) -> list[Row]:
    return [
        row
        | {
            "samples": row["samples"][:primary_count],
            "sample_logprobs": None,
            "second_samples": row["second_samples"][:second_count] or None,
        }
        for row in rows
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--half", choices=["choose", "report"], default="report")
    options = parser.parse_args()
    estimator = Estimator(grader="match")  # This grader is independent of the NLI model.
    sets = dict(load_paired_rows(options.data, options.half, options.rows))
    strong = select_split(read_jsonl(options.data / "recorded" / "triviaqa_smollm2-1.7b_k10.jsonl"), options.half)
    weak = Estimator(second_model=WEAK_MODEL, cluster="exact", grader="match")
    sampled_rows = load_or_score(
        options.output_dir / f"{options.half}-weak.jsonl",
        lambda: weak.score(truncate_samples([r | {"second_samples": []} for r in strong], 5, 0)),
    )
    sets["smollm2-1.7b, beside 135M"] = [
        row | {"second_samples": primary["second_samples"]} for row, primary in zip(strong, sampled_rows, strict=True)
    ]

    def score_dataset(name: str, primary_count: int, second_count: int, methods: str) -> list[Row]:
        path = options.output_dir / f"{options.half}-{name.split(',')[0]}-{primary_count}-{second_count}.jsonl"
        rows = load_or_score(
            path,
            lambda: estimator.varied(methods=methods).score(truncate_samples(sets[name], primary_count, second_count)),
        )
        return [row for row in rows if not row["refused"]]

    table, pooled = [], []
    for name in sets:
        runs = [score_dataset(name, 5, 5, TWO_MODEL_METHODS)]
        if options.half == "choose":
            continue
        primary = SINGLE_MODEL_METHODS if "answer_logprobs" in runs[0][0] else "support"
        runs += [
            score_dataset(name, 3, 2, TWO_MODEL_METHODS),
            score_dataset(name, 10, 0, f"{primary},discrete_entropy"),
        ]
        five, three, ten = ([row["confidence"] for row in run] for run in runs)
        entropy = [row["confidence_by"]["discrete_entropy"] for row in runs[2]]
        columns = list(zip(runs[0], entropy, ten, five, three, strict=True))
        pooled += columns * (not name.endswith("135M"))
        table.append([name, columns])
    lines = []
    for name, columns in [*table[:-1], ["the four pooled", pooled], *table[-1:]] if table else ():
        rows, entropy, *others = map(list, zip(*columns, strict=True))
        comparisons = [compare_aurocs(rows, scores, entropy) for scores in others]
        lines.append(
            [
                name,
                *comparisons[0][:2],
                *(comparison[3] for comparison in comparisons),
                compare_aurocs(rows, others[1], others[0])[3],
            ]
        )
    print_table(
        ["answers by", "n", "entropy on 10", "default on 10", "5 and 5", "3 and 2", "5 and 5, less default on 10"],
        lines,
    )


if __name__ == "__main__":
    main()
