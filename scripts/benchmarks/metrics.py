"""Benchmark `evaluate` against scikit-learn, and time its cold start.

python -m scripts.benchmarks.metrics
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from consensus import Estimator, evaluate
from scripts.common import measure_peak_memory, measure_seconds, print_table


def generate_rows(count: int) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(0)
    scores = generator.random(count)
    return scores, generator.random(count) < scores


def resample_scikit_learn(scores: np.ndarray, correct: np.ndarray, resamples: int) -> None:
    """Bootstrap the five metrics that scikit-learn also implements."""
    from sklearn import calibration, metrics

    generator = np.random.default_rng(0)
    functions = (metrics.roc_auc_score, metrics.average_precision_score, metrics.brier_score_loss, metrics.log_loss)
    for _ in range(resamples):
        indices = generator.integers(len(scores), size=len(scores))
        for function in (*functions, calibration.calibration_curve):
            function(correct[indices], scores[indices])


def main() -> None:
    if "--memory-only" in sys.argv:  # The subprocess whose peak memory is measured below.
        scores, correct = generate_rows(10_000_000)
        evaluate(confidence=scores, correct=correct, resamples=0)
        return
    from sklearn.metrics import roc_auc_score

    scores, correct = generate_rows(100_000)
    resample_scikit_learn(scores, correct, 1)
    consensus_seconds = measure_seconds(lambda: evaluate(confidence=scores, correct=correct), 3)
    sklearn_seconds = 10 * measure_seconds(lambda: resample_scikit_learn(scores, correct, 100))
    table = [
        [
            "100,000 rows, 1,000 resamples (theirs: 100, times 10)",
            consensus_seconds,
            sklearn_seconds,
            f"{sklearn_seconds / consensus_seconds:.1f}x",
        ]
    ]
    scores, correct = generate_rows(10_000_000)
    consensus_seconds = measure_seconds(lambda: evaluate(confidence=scores, correct=correct, resamples=0), 3)
    sklearn_seconds = measure_seconds(lambda: roc_auc_score(correct, scores), 3)
    table.append(
        [
            "10 million rows, against one roc_auc_score",
            consensus_seconds,
            sklearn_seconds,
            f"{sklearn_seconds / consensus_seconds:.1f}x",
        ]
    )
    print_table(["seconds", "ours", "scikit-learn", "we are"], table)
    print(f"Peak memory for 10 million rows: {measure_peak_memory([*sys.orig_argv, '--memory-only']):,} MB")

    with tempfile.TemporaryDirectory() as directory:
        questions = [{"question": f"Q{n}?", "answers": ["A"]} for n in range(1000)]
        records = Estimator(backend="mock", cluster="exact").score(questions)
        files = {"records.jsonl": [json.dumps(record.to_dict()) for record in records]}
        files["table.csv"] = ["confidence,correct", *(f"{record.confidence},{record.correct}" for record in records)]
        for name, lines in files.items():
            Path(directory, name).write_text("\n".join(lines))
            command = [sys.executable, "-m", "consensus", "evaluate", Path(directory, name)]
            elapsed = measure_seconds(
                lambda command=command: subprocess.run(command, check=True, capture_output=True), 5
            )
            print(f"`consensus evaluate` on 1,000 rows of {name}: {elapsed:.2f} s")


if __name__ == "__main__":
    main()
