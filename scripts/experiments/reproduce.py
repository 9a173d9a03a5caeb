"""Reproduce published results, and check the grader and the confidence parser against public labels.

python -m scripts.experiments.reproduce DATA
"""

import sys
from pathlib import Path
from statistics import fmean

from consensus import calibrate, evaluate, parse_confidence
from consensus.core.config import Settings
from consensus.data.record_parser import parse_records
from consensus.jobs.grading_task import GradingTask
from consensus.scores.entropy import compute_discrete_entropy
from scripts.common import print_table, read_jsonl, select_split

GRADERS = ("entailment", "match")
PUBLISHED_ECE = {"cifar10_resnet110": 4.75, "cifar100_densenet40": 21.16, "birds_resnet50": 1.42, "snacks": 2.44}
PUBLISHED_SCALED = {"logits_cifar10_resnet-20": (3.9, 0.9), "logits_agnews_gpt2": (18.4, 11.5)}


def main(data: Path) -> None:
    table = []
    for name, published in PUBLISHED_ECE.items():
        ece = evaluate(data / "classifier" / f"{name}.csv", resamples=0).methods["confidence"]["ece"]
        table.append([name, "ECE, 10 bins", f"{published}%", f"{ece:.2%}"])
    for name, published in PUBLISHED_SCALED.items():
        held_out = calibrate(data / "classifier" / f"{name}.parquet", calibrator="temperature").held_out
        for stage, published_value in zip(("raw", "temperature"), published, strict=True):
            table.append([name, f"ECE, 15 bins, {stage}", f"{published_value}%", f"{held_out[stage]['ece']:.2%}"])
    print_table(["file", "figure", "published", "ours"], table)

    rows = read_jsonl(data / "recorded" / "cluster_entropies.jsonl")
    largest = max(abs(compute_discrete_entropy(row["cluster_ids"]) - row["cluster_assignment_entropy"]) for row in rows)
    print(f"Cluster entropies: {len(rows)} rows, largest difference {largest:.1e}\n")

    table = []
    for name in ("nq301", "evouna_triviaqa"):
        rows = select_split(read_jsonl(data / "judged" / f"{name}.jsonl"), "report")
        records = parse_records(rows, Settings(answer_is="model"))
        graded = (
            next(GradingTask(Settings.from_options(grader=grader)).score_batches([records])) for grader in GRADERS
        )
        table.append(
            [
                name,
                len(rows),
                *(fmean(r.correct == r.extra["human"] for r in graded_records) for graded_records in graded),
            ]
        )
    print_table(["agreement with people", "n", *GRADERS], table)

    table = []
    for name in ("math_qwen_8", "gsm8k_openai"):
        rows = read_jsonl(data / "reasoning" / f"{name}.jsonl")
        solutions = [
            {"question": row["question"], "answer": solution, "answers": row["answers"], "theirs": verdict}
            for row in rows
            for solution, verdict in zip([row["answer"], *row["samples"]], row["all_correct"], strict=True)
        ]
        graded = next(
            GradingTask(Settings.from_options(grader="match", kind="reasoning")).score_batches(
                [parse_records(solutions, Settings())]
            )
        )
        differing = [record.answers for record in graded if record.correct != record.extra["theirs"]]
        table.append([name, len(graded), len(differing), differing])
    print_table(["against the source's grader", "solutions", "differ", "their gold answers"], table)

    rows = read_jsonl(data / "recorded" / "verbalized_replies.jsonl")
    pairs = [(parse_confidence(row["reply"]), row["parsed_confidence"]) for row in rows]
    matches = [abs(actual - expected) < 1e-6 for actual, expected in pairs if None not in (actual, expected)]
    print(f"Verbalized: reads {fmean(actual is not None for actual, _ in pairs):.2%}; agrees on {fmean(matches):.2%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
