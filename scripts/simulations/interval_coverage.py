"""Measure the coverage of each 95% interval with small samples, rare classes, ties and repeated questions.

    python -m scripts.simulations.interval_coverage [--draws 1000] [--each]

The true value is the metric on a million rows of the same population. Each line gives the minimum and median coverage
over the settings in which the interval was reported in at least 20% of the trials. --each prints every setting.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from statistics import median
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from consensus.evaluation.comparison import compute_multiclass_losses
from consensus.stats.calibrators import IsotonicCalibrator, PlattCalibrator
from consensus.stats.graded_metrics import compute_graded_metrics
from consensus.stats.intervals import Estimate
from consensus.stats.metrics import (
    LabeledScores,
    MetricConfig,
    MetricSet,
    compute_calibrated_metrics,
    compute_differences,
    compute_metrics,
)
from scripts.common import print_table


class Population(NamedTuple):
    median_probability: float
    """The median probability of being correct."""
    logit_std: float
    """The standard deviation of the logits. AUROC is about 0.74 at 1, and about 0.92 at 2.5."""
    overconfidence: float = 0.0
    is_tied: bool = False
    answers_per_question: int = 1
    """Answers per question. They share its probability, and 70% of them also share its random draw."""


POPULATIONS = {
    "even": Population(0.55, 1.3),
    "even, tied, overconfident": Population(0.55, 1.3, 1.0, True),
    "few wrong": Population(0.96, 1.0),
    "few wrong, sharp": Population(0.995, 2.5),
    "few wrong, tied": Population(0.96, 1.3, 0.0, True),
    "few right, overconfident": Population(0.04, 1.3, 1.5),
    "no signal, tied": Population(0.9, 0.05, -1.0, True),
    "four answers a question": Population(0.8, 1.3, 0.5, False, 4),
}
SIZES = (20, 50, 200, 1000)


class Sample(NamedTuple):
    score: LabeledScores
    noisy_score: LabeledScores
    """A noisier score of the same rows."""
    quality: np.ndarray


def draw_sample(population: Population, question_count: int, generator: np.random.Generator) -> Sample:
    groups = np.arange(question_count).repeat(population.answers_per_question)
    logits = generator.normal(logit(population.median_probability), population.logit_std, question_count)[groups]
    is_independent = generator.random(len(groups)) < 0.3
    uniform_draws = np.where(is_independent, generator.random(len(groups)), generator.random(question_count)[groups])
    correct = uniform_draws < expit(logits)

    def build_series(noise: float) -> LabeledScores:
        scores = expit(logits + population.overconfidence + generator.normal(0, noise, len(groups)))
        scores = generator.binomial(10, scores) / 10 if population.is_tied else scores
        return LabeledScores(scores, correct, groups, question_count, groups[:0])

    score = build_series(0.0)
    classes = np.log(np.column_stack([score.scores, (1 - score.scores) * 0.7, (1 - score.scores) * 0.3]) + 1e-3)
    losses = compute_multiclass_losses(classes, np.where(correct, 0, 1 + (generator.random(len(groups)) < 0.3)))
    return Sample(score._replace(losses=losses), build_series(0.8), expit(2 * (logits - logit(uniform_draws))))


def compute_estimates(sample: Sample, options: MetricConfig) -> tuple[dict[str, Estimate], MetricSet]:
    primary, secondary = (compute_metrics(series, options) for series in sample[:2])
    results = primary.estimates | {
        f"difference in {name}": estimate for name, estimate in compute_differences(primary, secondary).items()
    }
    graded = [compute_graded_metrics(series, sample.quality, options) for series in sample[:2]]
    results |= graded[0].estimates | {"difference in graded_prr": compute_differences(*graded)["graded_prr"]}
    return results, primary


def compute_calibrated_truth(train: LabeledScores, test: LabeledScores) -> dict[str, Estimate]:
    """Return the held-out metrics of the better calibrator, fitted on all training rows."""
    fitted = (
        kind.fit(train.scores, train.correct).predict(test.scores) for kind in (PlattCalibrator, IsotonicCalibrator)
    )
    best = min(fitted, key=lambda scores: np.mean((scores - test.correct) ** 2))
    return compute_metrics(
        test._replace(scores=best, losses={}), MetricConfig(resamples=0), include_ranking=False
    ).estimates


def check_intervals(population: Population, question_count: int, trial_count: int) -> Iterator[tuple[str, bool | None]]:
    """Yield each interval's name and whether it covers the true value, or None if it is not reported."""
    generator = np.random.default_rng(question_count)
    truth, population_measurement = compute_estimates(
        draw_sample(population, 1_000_000, generator), MetricConfig(resamples=0)
    )
    bins, test_series = (
        {calibration_bin.low: calibration_bin for calibration_bin in population_measurement.bins},
        draw_sample(population, 10_000, generator).score,
    )
    accuracy = (
        sum(calibration_bin.n * calibration_bin.accuracy for calibration_bin in population_measurement.bins)
        / population_measurement.n
    )

    def is_covered(estimate: Estimate, value: float) -> bool | None:
        interval = estimate.interval()
        return interval and interval[0] - 5e-4 <= value <= interval[1] + 5e-4  # Printed precision.

    for seed in range(trial_count):
        sample = draw_sample(population, question_count, generator)
        estimates, measured = compute_estimates(sample, MetricConfig(seed=seed))
        # The true MCE is taken over the bins that are non-empty in this sample.
        gap = max(
            abs(bins[calibration_bin.low].accuracy - bins[calibration_bin.low].confidence)
            for calibration_bin in measured.bins
            if calibration_bin.low in bins
        )
        for name, estimate in estimates.items():
            yield name, is_covered(estimate, gap if name == "mce" else truth[name].value)
        for calibration_bin in measured.bins:
            yield (
                "a bin's accuracy",
                calibration_bin.interval[0]
                <= bins.get(calibration_bin.low, calibration_bin).accuracy
                <= calibration_bin.interval[1],
            )
        if interval := measured.accuracy_interval:
            yield "accuracy", interval[0] <= accuracy <= interval[1]
        if calibrated := compute_calibrated_metrics(sample.score, MetricConfig(seed=seed)):
            on_new_rows = compute_calibrated_truth(sample.score, test_series)
            for name, estimate in calibrated.estimates.items():
                yield f"calibrated {name}", is_covered(estimate, on_new_rows[name].value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--each", action="store_true")
    arguments = parser.parse_args()
    coverages: dict[str, dict[str, float]] = defaultdict(dict)
    for (name, population), question_count in product(POPULATIONS.items(), SIZES):
        outcomes_by_metric = defaultdict(list)
        for metric, is_covered in check_intervals(population, question_count, arguments.draws):
            outcomes_by_metric[metric] += [] if is_covered is None else [is_covered]
        for metric, outcomes in outcomes_by_metric.items():
            if 5 * len(outcomes) >= arguments.draws:
                coverages[metric][f"{name}, {question_count}"] = float(np.mean(outcomes))
    table = [
        [
            metric,
            len(by_setting),
            median(by_setting.values()),
            min(by_setting.values()),
            min(by_setting, key=by_setting.get),
        ]
        for metric, by_setting in coverages.items()
    ]
    print_table(["interval", "settings", "median", "least", "at"], table)
    if arguments.each:
        print_table(
            ["interval", "setting", "coverage"],
            [[name, *item] for name in coverages for item in coverages[name].items()],
        )


if __name__ == "__main__":
    main()
