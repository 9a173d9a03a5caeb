"""Compare candidates for the default NLI model, all in bfloat16.

python -m scripts.experiments.nli_models DATA [--rows 300]
"""

import argparse
import time
from pathlib import Path

from consensus import Estimator, evaluate
from consensus.core.records import Record
from consensus.core.relations import Pair
from consensus.text.matching.equivalence import compute_answer_key
from scripts.common import Row, print_table, read_jsonl, select_split

MODELS = (
    "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli",
    "cross-encoder/nli-deberta-v3-small",
    "facebook/bart-large-mnli",
)


def compare_with_human_labels(estimator: Estimator, judged: list[Row]) -> list[object]:
    """Compare entailment with human correctness labels, which approximate equivalence to the reference."""
    pairs = [Pair(row["question"], row["answer"], row["answers"][0]) for row in judged]
    forward, backward = (
        estimator.model_pool.entailment_judge.relate(side) for side in (pairs, [p.swap_order() for p in pairs])
    )
    min_entailment = [min(a.entailment, b.entailment) for a, b in zip(forward, backward, strict=True)]
    merged = [row["human"] for row, a, b in zip(judged, forward, backward, strict=True) if a.entails and b.entails]
    auroc = evaluate(confidence=min_entailment, correct=[row["human"] for row in judged], resamples=0).methods[
        "confidence"
    ]["auroc"]
    return [auroc, f"{sum(merged)} of {len(merged)}"]


def compute_aurocs(records: list[Record]) -> list[float]:
    methods = evaluate(records, resamples=0).methods
    return [methods[name]["auroc"] for name in ("discrete_entropy", "confidence")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=300)
    arguments = parser.parse_args()
    rows = select_split(read_jsonl(arguments.data / "recorded" / "triviaqa_mistral-7b-instruct_k10.jsonl"), "choose")[
        : arguments.rows
    ]
    judged = [
        row
        for row in read_jsonl(arguments.data / "judged" / "nq301.jsonl")
        if len(row["answers"]) == 1 and len(row["answer"].split()) < 7
        if compute_answer_key(row["answer"]) != compute_answer_key(row["answers"][0])
    ]
    table = []
    for name in MODELS:
        estimator = Estimator(nli_model=name, dtype="bfloat16", grader="match")
        classifier = estimator.model_pool.entailment_judge.classifier
        start_time = time.perf_counter()
        records = estimator.score(rows, progress=False)
        rate = classifier.pair_count / (time.perf_counter() - start_time)
        table.append([name, round(rate), *compute_aurocs(records), *compare_with_human_labels(estimator, judged)])
    print_table(
        ["model", "pairs/s", "AUROC entropy", "AUROC default", f"AUROC on {len(judged)} judged", "right merges"], table
    )


if __name__ == "__main__":
    main()
