"""Measure the samples saved and the decisions changed by early stopping, with 5-fold cross-validation.

    python -m scripts.experiments.early_stopping SCORED.jsonl... [--live 64]

With --live N, the first N questions of the first file are also resampled and timed, with and without a rule fitted on
the remaining rows. That file must have been scored with the default settings, by the model named in its records.
"""

import argparse
import time
from pathlib import Path
from statistics import fmean

import numpy as np

from consensus import Estimator, Policy, calibrate
from consensus.policy.early_stopping import compute_partial_scores
from scripts.common import Row, print_table, read_jsonl

COVERAGES = (0.5, 0.8)
FOLDS = 5


def fit_policies(rows: list[Row], coverage: float) -> tuple[Policy, Policy]:
    return calibrate(rows, coverage=coverage, early_stop=True), calibrate(rows, coverage=coverage, method="confidence")


def cross_validate_stopping(rows: list[Row], coverage: float) -> list[float]:
    sample_counts, unchanged = [], []
    for fold in range(FOLDS):
        stopping, full = fit_policies([row for index, row in enumerate(rows) if index % FOLDS != fold], coverage)
        test_rows = [row for row in rows[fold::FOLDS] if not row["refused"] and not row["error"]]
        counts = np.array([len(row["samples"]) for row in test_rows])
        partial_scores = compute_partial_scores(
            test_rows, stopping.inputs[0], [band.samples for band in stopping.stopping]
        )
        for band in reversed(stopping.stopping):
            counts[band.should_stop(partial_scores[band.samples], stopping.groups["all"].threshold)] = band.samples
        early, late = (
            [record.decision for record in Estimator(policy=policy, grader="match").score(test_rows, progress=False)]
            for policy in (stopping, full)
        )
        sample_counts += counts.tolist()
        unchanged += [a == b for a, b in zip(early, late, strict=True)]
    return [fmean(sample_counts), sample_counts.count(0) / len(sample_counts), fmean(unchanged)]


def time_live_sampling(rows: list[Row], count: int) -> None:
    questions = [{"id": row["id"], "question": row["question"]} for row in rows[:count]]
    estimator, table = Estimator(rows[0]["meta"]["sampling"]["model"]), []
    policy_pairs = {coverage: fit_policies(rows[count:], coverage) for coverage in COVERAGES}
    rules = {
        "all k": policy_pairs[0.5][1],
        **{f"stopping at {coverage:.0%}": pair[0] for coverage, pair in policy_pairs.items()},
    }
    estimator.score("What warms the models up?")
    for name, policy in rules.items():
        estimator.model_pool.entailment_judge.clear_cache()
        start_time = time.perf_counter()
        records = estimator.varied(policy=policy).score(questions)
        table.append([name, fmean(record.meta["samples_used"] for record in records), time.perf_counter() - start_time])
    print_table([f"{len(questions)} questions", "samples", "seconds"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--live", type=int, default=0)
    arguments = parser.parse_args()
    sets = {path.stem: read_jsonl(path) for path in arguments.files}
    table = [
        [name, len(rows), f"{c:.0%}", *cross_validate_stopping(rows, c)]
        for name, rows in sets.items()
        for c in COVERAGES
    ]
    print_table(["set", "rows", "coverage", "samples", "share with none", "decisions unchanged"], table)
    if arguments.live:
        time_live_sampling(next(iter(sets.values())), arguments.live)


if __name__ == "__main__":
    main()
