"""Compare sentence confidence on WikiBio with SelfCheckGPT's NLI method, using the same weights.

    python -m scripts.experiments.long_form DATA [--start 24] [--rows 95]

The first 24 paragraphs are the tuning set. SelfCheckGPT's score is the mean over samples of P(contradiction) against
P(entailment), with the sentence as the premise. Its scores come from our batched model, which gives the same logits.
"""

import argparse
from itertools import islice
from pathlib import Path
from statistics import fmean

import numpy as np
from sklearn.metrics import average_precision_score

from consensus import Estimator
from consensus.core.relations import Relation
from scripts.common import print_table, read_jsonl


def compute_selfcheck_scores(relations: list[Relation], groups: list[list[tuple[str, str]]]) -> list[float]:
    contradiction_scores = (
        relation.contradiction / (relation.contradiction + relation.entailment) for relation in relations
    )
    return [fmean(islice(contradiction_scores, len(group))) for group in groups]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--start", type=int, default=24)
    parser.add_argument("--rows", type=int, default=95)
    arguments = parser.parse_args()
    rows = read_jsonl(arguments.data / "recorded" / "wikibio.jsonl")[arguments.start :][: arguments.rows]
    estimator = Estimator(kind="long")
    classifier = estimator.model_pool.entailment_judge.classifier
    consensus_scores = [1 - claim["confidence"] for record in estimator.score(rows) for claim in record.sentences]

    groups = [[(sentence, sample) for sample in row["samples"]] for row in rows for sentence in row["sentences"]]
    pairs = [pair for group in groups for pair in group]
    selfcheck_scores = compute_selfcheck_scores(classifier.classify_pairs(pairs), groups)
    swapped = compute_selfcheck_scores(
        estimator.model_pool.entailment_judge.check_support([pair[::-1] for pair in pairs]), groups
    )

    wrong = np.array([label != "accurate" for row in rows for label in row["sentence_labels"]])
    scores_by_method = {
        "consensus": consensus_scores,
        "SelfCheckGPT-NLI": selfcheck_scores,
        "the same, with the sample as premise": swapped,
    }
    table = [
        [name, average_precision_score(wrong, scores), average_precision_score(~wrong, -np.array(scores))]
        for name, scores in scores_by_method.items()
    ]
    print_table([f"{len(wrong)} sentences", "AUC-PR, not factual", "AUC-PR, factual"], table)


if __name__ == "__main__":
    main()
