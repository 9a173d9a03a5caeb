"""Check the risk bound of `calibrate --max-risk`, and compare its coverage with MAPIE's.

    python -m scripts.simulations.risk_control [--draws 1000] [--only labels sources repeats mapie]

Each score has a known probability of being correct, so a threshold's true risk and coverage are exact.
The table `mapie` needs `pip install mapie`.
"""

import argparse
import logging
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.stats import beta, binomtest

from consensus import ConsensusError, calibrate
from scripts.common import Row, print_table

RISK, DELTA = 0.15, 0.05
FINE_GRID = (np.arange(20_000) + 0.5) / 20_000
COARSE_GRID = np.arange(11) / 10
# Each population is (scores, frequencies, probabilities of being correct).
POPULATIONS = {
    "continuous": (FINE_GRID, beta.pdf(FINE_GRID, 1.6, 0.8), FINE_GRID),
    "tied": (COARSE_GRID, np.array([6, 6, 5, 5, 5, 5, 6, 7, 8, 12, 35]), 0.08 + 0.88 * COARSE_GRID**1.3),
    "not monotone": (
        FINE_GRID,
        np.ones_like(FINE_GRID),
        np.clip(0.55 + 0.4 * FINE_GRID + 0.1 * np.sin(20 * FINE_GRID), 0, 1),
    ),
    "just too risky": (FINE_GRID, np.ones_like(FINE_GRID), np.full_like(FINE_GRID, 1 - RISK - 0.002)),
}
Trial = tuple[list[Row], np.ndarray, np.ndarray, np.ndarray]
"""Calibration rows, then the population's scores, traffic weights and probabilities of being correct."""


def fit_mapie_threshold(scores: np.ndarray, correct: np.ndarray) -> float | None:
    from mapie.risk_control import BinaryClassificationController

    controller = BinaryClassificationController(
        lambda rows: np.column_stack([1 - rows[:, 0], rows[:, 0]]), "precision", 1 - RISK, confidence_level=1 - DELTA
    )
    controller.calibrate(scores[:, None], correct.astype(int))
    return float(np.min(controller.valid_predict_params)) if len(controller.valid_predict_params) else None


def sample_zipf_traffic(
    generator: np.random.Generator, scores: np.ndarray, probabilities: np.ndarray, incorrect_rank: int | None
) -> Trial:
    """Sample Zipf-distributed questions with one answer each, optionally with a confident error at a given rank."""
    traffic_weights = 1 / np.arange(1, len(scores) + 1)
    traffic_weights /= traffic_weights.sum()
    scores, correct = scores.copy(), generator.random(len(scores)) < probabilities
    scores[:10], correct[:10] = 0.99, True
    if incorrect_rank:
        correct[incorrect_rank - 1] = False
    question_indices = generator.choice(len(scores), 2000, p=traffic_weights)
    return (
        build_rows(question_indices, scores[question_indices], correct[question_indices]),
        scores,
        traffic_weights,
        correct,
    )


def sample_repeated_questions(
    generator: np.random.Generator, scores: np.ndarray, probabilities: np.ndarray, reuse_probability: float
) -> Trial:
    """Sample 400 questions with five answers each. With a given probability, an answer reuses its question's noise."""
    question_indices = generator.integers(len(scores), size=400).repeat(5)
    noise = np.where(
        generator.random(2000) < reuse_probability, generator.random(400).repeat(5), generator.random(2000)
    )
    rows = build_rows(np.arange(400).repeat(5), scores[question_indices], noise < probabilities[question_indices])
    return rows, scores, np.full(len(scores), 1 / len(scores)), probabilities


def build_rows(questions: np.ndarray, scores: np.ndarray, correct: np.ndarray) -> list[Row]:
    columns = zip(questions.tolist(), scores.tolist(), correct.tolist(), strict=True)
    return [
        {"question": f"Q{question}", "confidence": score, "correct": is_correct}
        for question, score, is_correct in columns
    ]


def simulate_repeated_questions(trial_count: int) -> None:
    designs: dict[str, Callable[..., Trial]] = {
        "traffic": partial(sample_zipf_traffic, incorrect_rank=None),
        "traffic, the second commonest wrong": partial(sample_zipf_traffic, incorrect_rank=2),
        "traffic, the fifth commonest wrong": partial(sample_zipf_traffic, incorrect_rank=5),
        "five answers, right or wrong together": partial(sample_repeated_questions, reuse_probability=1.0),
        "five answers, partly together": partial(sample_repeated_questions, reuse_probability=0.7),
    }
    generator, table = np.random.default_rng(0), []
    for name, design in designs.items():
        outcomes = []
        for _ in range(trial_count):
            probabilities = generator.beta(2.5, 0.6, 3000)
            rows, scores, traffic_weights, accuracies = design(generator, probabilities, probabilities)
            threshold = calibrate(rows, max_risk=0.1, delta=DELTA, calibrator="platt").groups["all"].threshold
            answered = traffic_weights * (scores >= (2 if threshold is None else threshold))
            outcomes.append([answered @ (1 - accuracies) > 0.1 * answered.sum(), threshold is not None, answered.sum()])
        table.append([name, *np.mean(outcomes, axis=0)])
    print_table(["2,000 rows, R = 0.1", "risk exceeded", "certified", "coverage"], table)


def compare_with_mapie(trial_count: int) -> None:
    generator, table = np.random.default_rng(0), []
    for name, (values, frequencies, probabilities) in POPULATIONS.items():
        traffic_weights = frequencies / frequencies.sum()
        for count in (200, 600, 2000):
            thresholds = []
            for _ in range(trial_count):
                indices = generator.choice(len(values), count, p=traffic_weights)
                scores, correct = values[indices], generator.random(count) < probabilities[indices]
                consensus_threshold = (
                    calibrate(confidence=scores, correct=correct, max_risk=RISK, delta=DELTA).groups["all"].threshold
                )
                thresholds.append(
                    [
                        2 if threshold is None else threshold
                        for threshold in (consensus_threshold, fit_mapie_threshold(scores, correct))
                    ]
                )
            first = np.searchsorted(values, thresholds)
            coverage, wrong = (
                np.append(np.cumsum(x[::-1])[::-1], 0)[first]
                for x in (traffic_weights, traffic_weights * (1 - probabilities))
            )
            violation_count = int((wrong[:, 0] > RISK * coverage[:, 0]).sum())
            p_value = binomtest(violation_count, trial_count, DELTA, alternative="greater").pvalue
            table.append(
                [
                    name,
                    count,
                    violation_count / trial_count,
                    p_value,
                    *(coverage > 0).mean(axis=0),
                    *coverage.mean(axis=0),
                ]
            )
    print_table(["scores", "n", "risk exceeded", "p", "certified", "MAPIE", "coverage", "MAPIE"], table)


def compute_outcome(threshold: float | None, weights: np.ndarray, accuracies: np.ndarray) -> list[float]:
    """Return whether the true risk exceeds 0.1, and the coverage, under `weights` and `accuracies`."""
    answered = weights / weights.sum() * ((2 if threshold is None else threshold) <= FINE_GRID)
    return [answered @ (1 - accuracies) > 0.1 * answered.sum(), answered.sum()]


def simulate_label_selection(trial_count: int) -> None:
    """Each design gives the probability of a label from a row's score and correctness."""
    designs: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray | float]] = {
        "random, 3%": lambda scores, correct: 0.03,
        "random, 20%": lambda scores, correct: 0.2,
        "80% above 0.9, 3% below": lambda scores, correct: np.where(scores > 0.9, 0.8, 0.03),
        "80% above 0.9, none below": lambda scores, correct: np.where(scores > 0.9, 0.8, 0),
        "rising smoothly with the score": lambda scores, correct: 0.5 * scores**6,
        "22% above 0.9, 18% below": lambda scores, correct: np.where(scores > 0.9, 0.22, 0.18),
        "24% above 0.9, 16% below": lambda scores, correct: np.where(scores > 0.9, 0.24, 0.16),
        "10% above 0.8, all below": lambda scores, correct: np.where(scores > 0.8, 0.1, 1),
        "right rows only": lambda scores, correct: correct,
    }
    generator, table, weights = np.random.default_rng(0), [], beta.pdf(FINE_GRID, 2.5, 0.6)
    for name, get_label_rates in designs.items():
        outcomes = []
        for _ in range(trial_count):
            scores = generator.choice(FINE_GRID, 5000, p=weights / weights.sum())
            correct = generator.random(5000) < scores
            is_labeled = generator.random(5000) < get_label_rates(scores, correct)
            certify = partial(calibrate, max_risk=0.1, delta=DELTA, calibrator="platt")
            uncorrected = certify(confidence=scores[is_labeled], correct=correct[is_labeled]).groups["all"].threshold
            try:
                policy = certify(confidence=scores, correct=np.where(is_labeled, correct, np.nan))
                threshold, is_refused = policy.groups["all"].threshold, False
            except ConsensusError:
                threshold, is_refused = None, True
            outcomes.append(
                [
                    is_refused,
                    *compute_outcome(threshold, weights, FINE_GRID),
                    *compute_outcome(uncorrected, weights, FINE_GRID),
                ]
            )
        table.append([name, *np.mean(outcomes, axis=0)])
    print_table(
        ["labels on 5,000 rows, R = 0.1", "refused", "risk exceeded", "coverage", "uncorrected", "coverage"], table
    )


def simulate_mixed_sources(trial_count: int) -> None:
    """Two models with 1,600 and 400 rows. Each design gives their accuracies at each score."""
    designs = {
        "1% and 30% wrong at any score": (np.full_like(FINE_GRID, 0.99), np.full_like(FINE_GRID, 0.7)),
        "calibrated, and overconfident": (FINE_GRID, FINE_GRID**2),
        "both calibrated": (FINE_GRID, FINE_GRID),
    }
    generator, table, weights = np.random.default_rng(0), [], beta.pdf(FINE_GRID, 2.5, 0.6)
    models = np.repeat([0, 1], [1600, 400])
    for name, accuracies in designs.items():
        outcomes = []
        for _ in range(trial_count):
            indices = generator.choice(len(FINE_GRID), len(models), p=weights / weights.sum())
            scores, correct = FINE_GRID[indices], generator.random(len(models)) < np.array(accuracies)[models, indices]
            columns = zip(models.tolist(), scores.tolist(), correct.tolist(), strict=True)
            rows = [{"model": model, "confidence": score, "correct": is_right} for model, score, is_right in columns]
            certify = partial(calibrate, max_risk=0.1, delta=DELTA, calibrator="platt")
            separate = [group.threshold for group in certify(rows).groups.values()]
            pooled = [certify(confidence=scores, correct=correct).groups["all"].threshold] * 2
            outcome = []
            for thresholds in (separate, pooled):
                first, second = map(compute_outcome, thresholds, [weights] * 2, accuracies, strict=True)
                outcome += [first[0] or second[0], first[1], second[1]]
            outcomes.append(outcome)
        table.append([name, *np.mean(outcomes, axis=0)])
    print_table(["two models, R = 0.1", "either exceeded", "coverage", "second", "pooled", "coverage", "second"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=1000)
    simulations = {
        "labels": simulate_label_selection,
        "sources": simulate_mixed_sources,
        "repeats": simulate_repeated_questions,
        "mapie": compare_with_mapie,
    }
    parser.add_argument("--only", nargs="+", choices=simulations, default=list(simulations))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("consensus").setLevel(logging.ERROR)
    for name in arguments.only:
        simulations[name](arguments.draws)


if __name__ == "__main__":
    main()
