"""Labels that are not a random sample of the file."""

import numpy as np
import pytest
from helpers import assert_cli_error, write_jsonl
from scipy.stats import binomtest

from consensus import ConsensusError, calibrate, evaluate, monitor
from consensus.data.label_sampling import LabelSampling
from consensus.stats.stratification import estimate_label_rates

LABEL_RATES = {
    "high scores": lambda scores: np.where(scores > 0.8, 0.8, 0.03),
    "only high scores": lambda scores: np.where(scores > 0.85, 0.8, 0),
    "smooth": lambda scores: scores**8,
    "extremes": lambda scores: np.where(abs(scores - 0.5) > 0.4, 0.9, 0.05),
    "low scores": lambda scores: np.where(scores > 0.5, 0.4, 1),
}


def generate_labels(seed, get_label_rates, row_count=4000):
    """Scores are uniform and calibrated, so the true risk from a threshold t is (1 - t) / 2."""
    generator = np.random.default_rng(seed)
    scores = generator.random(row_count)
    correct = generator.random(row_count) < scores
    return scores, np.where(generator.random(row_count) < get_label_rates(scores), correct, np.nan)


def get_threshold(scores, correct, **options):
    return calibrate(confidence=scores, correct=correct, calibrator="temperature", **options).groups["all"].threshold


def make_rows(scores, correct):
    return [{"confidence": s, "correct": None if np.isnan(c) else c} for s, c in zip(scores, correct, strict=True)]


@pytest.mark.parametrize("design", LABEL_RATES)
def test_guarantee_holds_with_score_dependent_labeling(design):
    thresholds = [get_threshold(*generate_labels(seed, LABEL_RATES[design]), max_risk=0.13) for seed in range(30)]
    certified = np.array([threshold for threshold in thresholds if threshold is not None])
    assert len(certified) >= 27
    assert binomtest(int(((1 - certified) / 2 > 0.13).sum()), 30, 0.05, alternative="greater").pvalue > 0.05
    assert np.mean(1 - certified) > 0.1


def test_threshold_stays_within_labeled_range():
    assert get_threshold(*generate_labels(0, LABEL_RATES["only high scores"]), max_risk=0.4) >= 0.85


def test_random_labels_preserve_coverage():
    differences = []
    for seed in range(30):
        scores, correct = generate_labels(seed, lambda _: 0.3)
        is_labeled = ~np.isnan(correct)
        alone = get_threshold(scores[is_labeled], correct[is_labeled], max_risk=0.2)
        differences.append(get_threshold(scores, correct, max_risk=0.2) - alone)
    assert 0 <= np.mean(differences) < 0.01


def test_random_labels_are_rarely_stratified():
    generator, split_count = np.random.default_rng(0), 0
    for _ in range(300):
        is_labeled = generator.random(1000) < 0.2
        rates = estimate_label_rates(generator.random((1000, 2)), is_labeled, np.ones(1000, bool))
        split_count += len(set(rates)) > 1
    assert split_count <= 6


def test_question_level_labeling_counts_as_random(caplog):
    scores, correct = generate_labels(0, lambda _: 0.3, 600)
    rows = [row | {"question": f"Q{n}"} for n, row in enumerate(make_rows(scores, correct))]
    assert calibrate(rows * 8, max_risk=0.3).groups["all"].labelled == np.isfinite(correct).sum()
    assert not caplog.records


def test_labeling_by_other_score_is_corrected():
    selecting_scores, correct = generate_labels(0, LABEL_RATES["high scores"])
    scores = {"selecting": selecting_scores, "constant": np.full(len(correct), 0.9)}
    assert np.nanmean(correct) > 0.8
    assert get_threshold(scores, correct, method="constant", max_risk=0.25) is None


def test_subsampling_uses_minimum_rate_above_threshold():
    scores, rates = np.repeat([0.2, 0.5, 0.9], 10_000), np.repeat([0.1, 0.4, 0.8], 10_000)
    min_thresholds = LabelSampling(scores, np.ones(30_000), rates).sample_min_thresholds(np.random.default_rng(0))
    retained = [(min_thresholds[scores == 0.9] <= threshold).mean() for threshold in (0.2, 0.3, 0.5, 0.9)]
    assert retained == pytest.approx([1 / 8, 1 / 2, 1 / 2, 1], abs=0.015)


def test_non_risk_rules_estimate_full_population():
    scores, correct = generate_labels(0, LABEL_RATES["high scores"], 20_000)
    scores[:4000], correct[:4000] = np.nan, 0
    group = calibrate(confidence=scores, correct=correct, coverage=0.4).groups["all"]
    assert (group.coverage, group.wrong / group.answered) == pytest.approx((0.4, 0.25), abs=0.06)


def test_rule_covering_unlabeled_range_is_rejected():
    scores, correct = generate_labels(0, LABEL_RATES["only high scores"])
    with pytest.raises(ConsensusError, match=r"not a random sample.*but 0% of"):
        get_threshold(scores, correct, coverage=0.5)
    group = calibrate(confidence=scores, correct=correct, threshold=0.86).groups["all"]
    assert group.answered == np.isfinite(correct[scores >= 0.86]).sum()


@pytest.mark.parametrize("reviewed_count", [2000, 200])
@pytest.mark.parametrize(("marked", "remedy"), [(1, "0 for each wrong"), (0, "1 for each right")])
def test_single_class_labels_are_rejected(run_cli, marked, remedy, reviewed_count):
    scores, correct = generate_labels(0, lambda _: 1, 2000)
    correct[(correct != marked) | (np.arange(2000) >= reviewed_count)] = np.nan
    write_jsonl("in.jsonl", make_rows(scores, correct))
    assert_cli_error(run_cli("calibrate in.jsonl -o policy.json --max-risk 0.1"), "blank", remedy)
    assert any(remedy in note for note in evaluate("in.jsonl", resamples=0).notes)


def test_correctness_dependent_labels_are_rejected():
    scores, correct = generate_labels(0, lambda _: 1)
    with pytest.raises(ConsensusError, match="only right answers were marked"):
        get_threshold(scores, np.where((correct == 1) | (np.arange(4000) < 6), correct, np.nan), max_risk=0.1)
    with pytest.raises(ConsensusError, match="only right answers were marked"):
        get_threshold(scores[::-1], np.where(correct == 1, 1, np.nan), max_risk=0.1)


def test_small_error_free_audit_is_certified():
    scores = np.linspace(0.5, 1, 2001)
    assert get_threshold(scores, np.where(np.arange(2001) % 20, np.nan, 1), max_risk=0.05) == 0.5


def test_monitor_reweights_and_evaluate_notes_bias():
    policy = calibrate(make_rows(*generate_labels(0, lambda _: 1)), max_risk=0.25)
    scores, correct = generate_labels(1, LABEL_RATES["high scores"], 20_000)
    health, threshold = monitor(make_rows(scores, correct), policy), policy.groups["all"].threshold
    true_risk, (low, high) = (1 - threshold) / 2, health.slices[0].risk_interval
    assert 1 - np.nanmean(correct[scores >= threshold]) < low < true_risk < high
    assert "inverse" in repr(health)
    assert "not a random sample" in evaluate(confidence=scores, correct=correct, resamples=0).notes[0]
