"""Compare the default confidence with discrete semantic entropy on the held-out split.

    python -m scripts.experiments.ranking OUTPUT_DIR RECORDED.jsonl... [--rows 600]

Scored rows are cached in OUTPUT_DIR.
"""

import argparse
import random
from pathlib import Path

from consensus import Estimator, evaluate
from scripts.common import Row, load_or_score, print_table, read_jsonl, select_split


def score_dataset(path: Path, output_directory: Path, count: int, estimator: Estimator) -> list[Row]:
    rows = select_split(read_jsonl(path), "report")
    random.Random(0).shuffle(rows)
    records = load_or_score(output_directory / path.name, lambda: estimator.score(rows[:count]))
    return [row for row in records if not row["refused"] and not row["error"]]


def compare_aurocs(rows: list[Row], scores: list[float], baseline_scores: list[float]) -> list[object]:
    evaluation = evaluate(
        confidence={"ours": scores, "theirs": baseline_scores}, correct=[row["correct"] for row in rows]
    )
    difference = evaluation.difference("ours", "theirs").estimates["auroc"]
    low, high = difference.interval()
    aurocs = [evaluation.methods[name]["auroc"] for name in ("theirs", "ours")]
    return [len(rows), *aurocs, f"{difference.value:+.3f} [{low:+.3f}, {high:+.3f}]"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--rows", type=int, default=600)
    arguments = parser.parse_args()
    estimator = Estimator(cluster="nli", grader="match")  # This grader is independent of the NLI model.
    sets = {path.stem: score_dataset(path, arguments.output_dir, arguments.rows, estimator) for path in arguments.files}

    table = []
    for name, rows in sets.items():
        scores = [row["confidence_by"] for row in rows]
        candidates = {
            method: [scores_by_method.get(method) for scores_by_method in scores]
            for method in ("support", "weighted_support")
            if method in scores[0]
        }
        if "p_true" in scores[0]:
            candidates["weighted_support * p_true^2"] = [
                scores_by_method["weighted_support"] * scores_by_method["p_true"] ** 2 for scores_by_method in scores
            ]
        baseline = [scores_by_method["discrete_entropy"] for scores_by_method in scores]
        table += [[name, method, *compare_aurocs(rows, values, baseline)] for method, values in candidates.items()]
    print_table(["set", "method", "n", "discrete entropy", "ours", "difference"], table)


if __name__ == "__main__":
    main()
