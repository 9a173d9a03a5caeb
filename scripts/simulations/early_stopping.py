"""Check the risk bound of `calibrate --max-risk --early-stop` on the mock backend's answers.

    python -m scripts.simulations.early_stopping [--draws 200] [--labels 600]

Each trial calibrates on a sample of one population, and replays the policy on the population to get its true risk.
"""

import argparse
import random

import numpy as np

from consensus import Estimator, MockBackend, calibrate
from consensus.policy.early_stopping import _clip_to_bounds, compute_partial_scores
from scripts.common import print_table

RISK, DELTA, POPULATION, METHOD = 0.2, 0.05, 10_000, "weighted_support"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--labels", type=int, default=600)
    arguments = parser.parse_args()
    questions = [{"question": f"Question {n}?", "answers": ["Oslo"]} for n in range(POPULATION)]
    records = Estimator(backend=MockBackend(accuracy=0.6), cluster="exact", methods=METHOD).score(questions)
    partial_scores = compute_partial_scores([record.to_dict() for record in records], METHOD, range(10))
    final, wrong = np.array([(record.confidence_by[METHOD], not record.correct) for record in records]).T
    outcomes = []
    for trial in range(arguments.draws):
        labeled = random.Random(trial).sample(records, arguments.labels)
        policy = calibrate(labeled, max_risk=RISK, delta=DELTA, early_stop=True, calibrator="platt")
        threshold = policy.groups["all"].threshold
        answered = _clip_to_bounds(policy.stopping, partial_scores, final) >= (2 if threshold is None else threshold)
        outcomes.append([wrong @ answered > RISK * answered.sum(), threshold is not None, answered.mean()])
    print_table(["labels", "risk exceeded", "certified", "coverage"], [[arguments.labels, *np.mean(outcomes, axis=0)]])


if __name__ == "__main__":
    main()
