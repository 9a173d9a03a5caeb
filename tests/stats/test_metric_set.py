from itertools import permutations

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binom

from consensus import ConsensusError
from consensus.stats.graded_metrics import compute_graded_metrics
from consensus.stats.intervals import compute_wilson_interval, generate_resample_weights
from consensus.stats.metrics import LabeledScores, MetricConfig, calibrate_out_of_fold, compute_metrics
from consensus.stats.ranking_metrics import compute_ranking_metrics
from consensus.stats.threshold_counts import ThresholdCounts


def make_labeled_scores(scores, correct, refused=0, **losses):
    count = len(scores)
    cluster_ids = np.arange(count + refused)
    return LabeledScores(
        np.array(scores, float),
        np.array(correct, bool),
        cluster_ids[:count],
        len(cluster_ids),
        cluster_ids[count:],
        losses,
    )


def compute_metric_values(rows, **options):
    return {
        name: estimate.value
        for name, estimate in compute_metrics(rows, MetricConfig(resamples=0, **options)).estimates.items()
    }


@pytest.mark.parametrize(
    ("name", "allowed", "rejected"),
    [
        ("bins", [1, 1000], [0, 1001]),
        ("resamples", [0, 100, 100_000], [-1, 99, 100_001]),
        ("risk", [0, 1], [-0.01, 1.01]),
        ("coverage", [0.01, 1], [0, 1.01]),
    ],
)
def test_config_validates_ranges(name, allowed, rejected):
    for value in allowed:
        MetricConfig(**{name: value})
    for value in rejected:
        with pytest.raises(ConsensusError, match=name):
            MetricConfig(**{name: value})


def test_empty_input_has_no_metrics():
    empty_metrics = compute_metrics(make_labeled_scores([], []), MetricConfig())
    assert (empty_metrics.n, empty_metrics.estimates, empty_metrics.bins, empty_metrics.curve) == (0, {}, [], None)


def test_ranking_metrics_can_be_disabled():
    measured = compute_metrics(
        make_labeled_scores([0.9, 0.2], [1, 0]), MetricConfig(resamples=0), include_ranking=False
    )
    assert set(measured.estimates) == {"brier", "log_loss", "ece", "ece_equal_count", "smooth_ece", "mce"}
    assert measured.curve is None


def test_refused_rows_affect_only_coverage():
    scores, correct = [0.9, 0.8, 0.8, 0.1], [1, 1, 0, 0]
    rows = make_labeled_scores(scores, correct, refused=4)
    thresholds, coverage, risk = compute_metrics(rows, MetricConfig(resamples=0)).curve
    assert list(thresholds) == [0.9, 0.8, 0.1]
    assert (*coverage, *risk) == pytest.approx((1 / 8, 3 / 8, 4 / 8, 0, 1 / 3, 2 / 4))
    differing = {"coverage_at_risk": 3 / 8, "risk_at_coverage": 0.5 / 2}
    assert compute_metric_values(rows, risk=0.4, coverage=0.25) == pytest.approx(
        compute_metric_values(make_labeled_scores(scores, correct)) | differing
    )
    assert compute_metric_values(rows, coverage=0.5)["risk_at_coverage"] == 0.5
    assert np.isnan(compute_metric_values(rows, coverage=0.51)["risk_at_coverage"])


def test_exact_coverage_tolerates_rounding():
    assert 0.28 * 25 > 7
    rows = make_labeled_scores(np.arange(7) / 10, [0, 1, 1, 1, 1, 1, 1], refused=18)
    assert compute_metric_values(rows, coverage=0.28)["risk_at_coverage"] == pytest.approx(1 / 7)


def test_risk_at_coverage_interpolates_within_tie():
    rows = make_labeled_scores([0.9] + [0.5] * 4, [1, 0, 0, 0, 1])
    assert compute_metric_values(rows, coverage=0.6)["risk_at_coverage"] == pytest.approx(2 * 3 / 4 / 3)


def test_risk_at_coverage_ignores_empty_threshold():
    counts = ThresholdCounts(rows=np.array([[2.0, 0, 2]]), errors=np.array([[1.0, 0, 2]]))
    assert compute_ranking_metrics(counts, np.array([4.0]), risk=0.1, coverage=0.5)["risk_at_coverage"] == [0.5]


def test_single_error_has_unit_risk():
    assert compute_metric_values(make_labeled_scores([0.9], [0]), risk=0.9)["coverage_at_risk"] == 0


def test_ranking_is_undefined_for_single_class():
    for label in (0, 1):
        actual = compute_metric_values(make_labeled_scores([0.9, 0.2], [label] * 2))
        assert np.isnan([actual["auroc"], actual["auprc"]]).all()
        assert (actual["aurc"], actual["coverage_at_risk"]) == pytest.approx((1 - label, label))
    assert compute_metric_values(make_labeled_scores([0.9, 0.2], [0, 1]))["auprc"] == 0.5


def test_intervals_match_cluster_bootstrap(monkeypatch):
    monkeypatch.setattr("consensus.stats.intervals._sample_unseen_counts", lambda count, seed: np.zeros((2, count)))
    generator = np.random.default_rng(0)
    scores, cluster_ids, refused = generator.random(60), generator.integers(20, size=60), np.arange(15, 25)
    correct, loss = generator.random(60) < scores, generator.random(60)
    rows = LabeledScores(scores, correct, cluster_ids, 25, refused, {"loss": loss})
    actual = compute_metrics(rows, MetricConfig(resamples=100, risk=0.3, seed=4)).estimates
    redrawn = []
    for drawn in np.concatenate(list(generate_resample_weights(25, 100, 4))).astype(int):
        at = np.arange(60).repeat(drawn[cluster_ids])
        safe = [(scores[at] >= low).sum() for low in scores[at] if np.mean(~correct[at][scores[at] >= low]) <= 0.3]
        coverage = max(safe, default=0) / (len(at) + drawn[refused].sum())
        redrawn.append([np.mean((scores[at] - correct[at]) ** 2), loss[at].mean(), coverage])
    for name, resampled in zip(("brier", "loss", "coverage_at_risk"), np.transpose(redrawn), strict=True):
        assert actual[name].value - actual[name].errors[0] == pytest.approx(resampled)
    assert actual["loss"].value == pytest.approx(loss.mean())


def test_unbounded_loss_interval_is_withheld_for_small_sample():
    loss = compute_metrics(
        make_labeled_scores([0.5], [1], loss=np.array([3.0])), MetricConfig(resamples=100)
    ).estimates["loss"]
    assert (loss.value, loss.interval()) == (3, None)
    assert "10 questions" in loss.withheld


def test_perfect_auroc_interval_has_nonzero_width():
    low, high = (
        compute_metrics(make_labeled_scores(np.linspace(1, 0, 60), [1] * 57 + [0] * 3), MetricConfig())
        .estimates["auroc"]
        .interval()
    )
    assert low < 0.6
    assert high == 1


def test_auroc_interval_coverage_with_few_errors():
    generator = np.random.default_rng(0)

    def generate_sample(count):
        probabilities = expit(generator.normal(5, 2.5, count))
        return make_labeled_scores(probabilities, generator.random(count) < probabilities)

    truth = compute_metric_values(generate_sample(500_000))["auroc"]
    intervals = [
        compute_metrics(generate_sample(50), MetricConfig(resamples=200, seed=n)).estimates["auroc"].interval()
        for n in range(150)
    ]
    assert np.mean([low <= truth <= high for low, high in filter(None, intervals)]) > 0.93


def compute_reference_prr(scores, quality, max_rejection):
    """The ratio of the areas under the rejection curves, averaged over every order of the ties."""

    def compute_area(ordered):
        return np.mean(
            [
                np.mean(ordered[: len(ordered) - rejected_count])
                for rejected_count in range(int(max_rejection * len(ordered)))
            ]
        )

    orders = [order for order in permutations(range(len(scores))) if (np.diff(scores[list(order)]) <= 0).all()]
    reached = np.mean([compute_area(quality[list(order)]) for order in orders])
    return (reached - quality.mean()) / (compute_area(np.sort(quality)[::-1]) - quality.mean())


@pytest.mark.parametrize("max_rejection", [1.0, 0.5])
@pytest.mark.parametrize("seed", range(4))
def test_prr_matches_definition(seed, max_rejection):
    generator = np.random.default_rng(seed)
    scores, quality = generator.integers(3, size=6) / 2, generator.random(6) * 5
    rows, options = (
        make_labeled_scores(scores, quality > np.median(quality)),
        MetricConfig(resamples=0, max_rejection=max_rejection),
    )
    assert compute_metrics(rows, options).estimates["prr"].value == pytest.approx(
        compute_reference_prr(scores, rows.correct, max_rejection)
    )
    assert compute_graded_metrics(rows, quality, options).estimates["graded_prr"].value == pytest.approx(
        compute_reference_prr(scores, quality, max_rejection)
    )


def test_reliability_bins_match_reference_values():
    low, high = compute_metrics(
        make_labeled_scores([0.3, 0.4, 0.8, 0.9, 1.0], [0, 1, 1, 0, 1]), MetricConfig(bins=4, resamples=0)
    ).bins
    assert low[:5] == pytest.approx((0.25, 0.5, 2, 0.35, 1 / 2))
    assert high[:5] == pytest.approx((0.75, 1, 3, 0.9, 2 / 3))
    assert high.interval == compute_wilson_interval(2, 3)


def test_calibrated_ece_matches_binomial_deviation():
    probabilities, correct_count = np.arange(1, 10) / 10, np.arange(31)[:, None]
    expected = (
        (binom.pmf(correct_count, 30, probabilities) * np.abs(correct_count / 30 - probabilities)).sum(axis=0).mean()
    )
    measured = compute_metrics(make_labeled_scores(probabilities.repeat(30), [1] * 270), MetricConfig(resamples=0))
    assert measured.ece_if_calibrated == pytest.approx(expected, rel=0.05)


def test_out_of_fold_calibration_requires_twenty_questions():
    rows = make_labeled_scores(np.linspace(0, 1, 40), np.arange(40) % 3, loss=np.ones(40))
    assert calibrate_out_of_fold(rows._replace(cluster_ids=np.arange(40) % 19), seed=0) is None
    assert calibrate_out_of_fold(rows._replace(cluster_ids=np.arange(40) % 20), seed=0).losses == {}


@pytest.mark.parametrize("truth", [lambda x: 0.1 + 0.8 * (x > 1), lambda x: expit(x / 2 - 1)], ids=["step", "smooth"])
def test_out_of_fold_calibration_recovers_probabilities(truth):
    generator = np.random.default_rng(0)
    logits = generator.normal(0, 2, 4000)
    calibrated = calibrate_out_of_fold(
        make_labeled_scores(expit(logits), generator.random(4000) < truth(logits)), seed=0
    )
    assert np.abs(calibrated.scores - truth(logits)).mean() < 0.02


def test_large_input_is_subsampled_without_replacement():
    count = 120_000
    calibrated = calibrate_out_of_fold(make_labeled_scores(np.arange(count) % 2, np.arange(count) % 4), seed=0)
    assert len(np.unique(calibrated.cluster_ids)) == len(calibrated.scores) < count
    assert (calibrated.correct == (calibrated.cluster_ids % 4 > 0)).all()
