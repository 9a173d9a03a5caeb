"""Compare the default confidence with each UQLM score, on the same samples and NLI probabilities.

    python -m scripts.experiments.baseline_ranking DATA OUTPUT_DIR BASELINES_PYTHON [--more 300]

It reads the rows cached in OUTPUT_DIR by second_model.py, and adds --more rows from the two largest datasets.
UQLM's best score is selected per dataset by 2-fold cross-validation. A pooled metric is the size-weighted mean over
datasets; its interval resamples questions, which some datasets share.
"""

import argparse
import json
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score

from consensus import Estimator
from scripts.baselines.client import BaselineClient
from scripts.common import Row, load_or_score, print_table, read_jsonl, select_split

LARGEST_DATASETS = ("triviaqa_mistral-7b-instruct_k10", "nq_llama2-7b-chat_k10")
RESAMPLES = 1000


class PairedScores(NamedTuple):
    """Rows of one set, with two scores for each."""

    rows: Sequence[Row]
    consensus_scores: Sequence[float]
    baseline_scores: Sequence[float]


def filter_valid_rows(rows: list[Row]) -> list[Row]:
    return [row for row in rows if not row["refused"] and not row["error"]]


def add_uqlm_scores(rows: list[Row], path: Path, score: Callable[[list[Row]], dict[str, list[float]]]) -> list[Row]:
    if not path.exists():
        scores = score(rows)
        by_row = (dict(zip(scores, values, strict=True)) for values in zip(*scores.values(), strict=True))
        path.write_text("\n".join(map(json.dumps, by_row)))
    return [row | {"uqlm": uqlm_scores} for row, uqlm_scores in zip(rows, read_jsonl(path), strict=True)]


def pair_scores(rows: list[Row], name: str, score_name: str = "confidence") -> PairedScores:
    return PairedScores(rows, [row[score_name] for row in rows], [row["uqlm"][name] for row in rows])


def pair_with_best_baseline(rows: list[Row]) -> dict[int, tuple[str, PairedScores]]:
    folds = [[row for row in rows if zlib.crc32(row["question"].encode()) // 2 % 2 == fold] for fold in (0, 1)]

    def select_best_score(rows: list[Row]) -> str:
        return max(rows[0]["uqlm"], key=lambda name: compute_auroc(rows, pair_scores(rows, name).baseline_scores))

    return {fold: (name := select_best_score(folds[1 - fold]), pair_scores(folds[fold], name)) for fold in (0, 1)}


def compute_auroc(rows: Sequence[Row], scores: Sequence[float], weights: np.ndarray | None = None) -> float:
    return float(roc_auc_score([row["correct"] for row in rows], scores, sample_weight=weights))


def compute_pooled_comparison(parts: Sequence[PairedScores]) -> list[object]:
    """Return the row count, the baseline's AUROC, and the AUROC difference with its bootstrap interval."""
    questions, question_indices = np.unique(
        [row["question"] for part in parts for row in part.rows], return_inverse=True
    )
    sizes = [len(part.rows) for part in parts]

    def compute_difference(counts: np.ndarray) -> float:
        weighted = zip(parts, np.split(counts[question_indices], np.cumsum(sizes)[:-1]), strict=True)
        return np.average(
            [
                compute_auroc(p.rows, p.consensus_scores, w) - compute_auroc(p.rows, p.baseline_scores, w)
                for p, w in weighted
            ],
            weights=sizes,
        )

    draws = np.random.default_rng(0).multinomial(len(questions), [1 / len(questions)] * len(questions), RESAMPLES)
    low, high = np.quantile([compute_difference(counts) for counts in draws], [0.025, 0.975])
    baseline_auroc = float(
        np.average([compute_auroc(part.rows, part.baseline_scores) for part in parts], weights=sizes)
    )
    return [sum(sizes), baseline_auroc, f"{compute_difference(np.ones(len(questions))):+.3f} [{low:+.3f}, {high:+.3f}]"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("peers")
    parser.add_argument("--more", type=int, default=300)
    options = parser.parse_args()
    estimator, sets, paired = Estimator(methods="support", grader="match"), {}, []
    with BaselineClient(options.peers) as client:

        def compute_uqlm_scores(rows: list[Row]) -> dict[str, list[float]]:
            return client.call_function("compute_uqlm_scores", rows=rows, nli_model=estimator.settings.nli_model)

        for path in sorted(options.output_dir.glob("report-*-10-0.jsonl")):
            name = path.name.removeprefix("report-").removesuffix("-10-0.jsonl")
            sets[name] = rows = add_uqlm_scores(
                filter_valid_rows(read_jsonl(path)), path.with_name(f"report-{name}-uqlm.jsonl"), compute_uqlm_scores
            )
            if "smollm" not in name:  # Its second model is the weak one.
                fewer = filter_valid_rows(read_jsonl(path.with_name(f"report-{name}-3-2.jsonl")))
                paired.append([row | {"3 and 2": entry["confidence"]} for row, entry in zip(rows, fewer, strict=True)])
        for name in LARGEST_DATASETS:
            used_questions = {row["question"] for row in sets[name]}
            all_rows = select_split(read_jsonl(options.data / "recorded" / f"{name}.jsonl"), "report")
            others = [row for row in all_rows if row["question"] not in used_questions][: options.more]
            more = filter_valid_rows(
                load_or_score(options.output_dir / f"more-{name}.jsonl", lambda others=others: estimator.score(others))
            )
            sets[name] = sets[name] + add_uqlm_scores(
                more, options.output_dir / f"more-{name}-uqlm.jsonl", compute_uqlm_scores
            )

    best_baselines = {name: list(pair_with_best_baseline(rows).values()) for name, rows in sets.items()}
    table = [
        [name, ", ".join(n for n, _ in entry), *compute_pooled_comparison([part for _, part in entry])]
        for name, entry in best_baselines.items()
    ]
    table.append(
        ["pooled", "", *compute_pooled_comparison([part for entry in best_baselines.values() for _, part in entry])]
    )
    print_table(["set", "UQLM's best", "n", "its AUROC", "the default, less that"], table)
    table = [
        [
            name,
            *compute_pooled_comparison([pair_scores(rows, name) for rows in sets.values()]),
            *compute_pooled_comparison([pair_scores(rows, name, "3 and 2") for rows in paired]),
        ]
        for name in paired[0][0]["uqlm"]
    ]
    print_table(["UQLM's score", "n", "AUROC", "the default, less that", "n", "AUROC", "3 and 2, less that"], table)


if __name__ == "__main__":
    main()
