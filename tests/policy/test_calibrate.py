import dataclasses
import inspect
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_cli_error, make_mock_estimator, write_jsonl
from scipy.special import expit
from scipy.stats import binomtest

from consensus import ConsensusError, Policy, calibrate, evaluate, monitor
from consensus.policy.config import CalibrationConfig
from consensus.policy.thresholds import certify_threshold, compute_min_labels
from consensus.stats.metrics import MetricConfig


def generate_scores(count, seed=0, tied=False):
    generator = np.random.default_rng(seed)
    scores = generator.integers(0, 11, count) / 10 if tied else generator.random(count)
    return scores, generator.random(count) < scores


def make_rows(count, seed=0, **columns):
    scores, correct = generate_scores(count, seed)
    return [
        {"confidence": score, "correct": bool(is_correct)} | columns
        for score, is_correct in zip(scores, correct, strict=True)
    ]


@pytest.mark.parametrize("tied", [False, True])
def test_risk_guarantee_holds(tied):
    # With uniform, calibrated scores the true risk from a threshold t is (1 - t) / 2.
    thresholds = [certify_threshold(*generate_scores(600, seed, tied), max_risk=0.17, delta=0.2) for seed in range(500)]
    certified_thresholds = np.array([threshold for threshold in thresholds if threshold is not None])
    assert len(certified_thresholds) > 450
    assert binomtest(int(((1 - certified_thresholds) / 2 > 0.17).sum()), 500, 0.2, alternative="greater").pvalue > 0.05
    assert np.mean(1 - certified_thresholds) > 0.18


def test_minimum_label_count_certifies():
    assert compute_min_labels(0.05, 0.05) == 59
    assert certify_threshold(np.ones(59), np.ones(59, bool), 0.05, 0.05) == 1
    assert certify_threshold(np.ones(58), np.ones(58, bool), 0.05, 0.05) is None


def test_uncertified_policy_reports_required_labels():
    scores, correct = generate_scores(150)
    policy = calibrate(confidence=scores, correct=correct, max_risk=0.12)
    assert not policy.decide([1.0])[1].any()
    needed = policy.groups["all"].labels_needed
    assert f"about {needed:,} labels" in repr(policy)
    copies = -(-needed // 150)
    assert certify_threshold(scores.repeat(copies), correct.repeat(copies), 0.12, 0.05) is not None


def test_duplicate_questions_count_once():
    few = [row | {"question": f"Q{n}", "confidence": 1.0, "correct": True} for n, row in enumerate(make_rows(20))]
    assert calibrate(few * 30, max_risk=0.05).groups["all"].threshold is None


@pytest.mark.parametrize("calibrator", ["platt", "combination"])
@pytest.mark.parametrize("seed", range(6))
def test_repeated_error_counts_per_row(calibrator, seed):
    base_rows = [{"question": f"Q{n}", "confidence": 0.5 + n / 1000, "correct": True} for n in range(400)]
    repeated_errors = {"question": "Popular", "confidence": 0.95, "correct": False}

    def fit_policy(copies):
        rows = [row | {"other": row["confidence"] ** 2} for row in base_rows + [repeated_errors] * copies]
        return calibrate(rows, max_risk=0.1, scores="other", calibrator=calibrator, seed=seed).groups["all"]

    assert fit_policy(1).coverage > 0.5
    # A combination trained on this question may learn to score it below the threshold.
    assert fit_policy(100).coverage <= (0.8 if calibrator == "combination" else 0)


def test_repeated_error_has_no_required_label_estimate():
    base_rows = [{"question": f"Q{n}", "confidence": 0.9, "correct": True} for n in range(400)]
    policy = calibrate(base_rows + [{"question": "Popular", "confidence": 0.9, "correct": False}] * 100, max_risk=0.1)
    assert "wrong too often" in repr(policy)


def test_cost_coverage_and_fixed_rules():
    scores, correct = generate_scores(20_000)
    data = {"confidence": scores, "correct": correct, "calibrator": "platt"}
    assert calibrate(**data, error_cost=4, deferral_cost=1).groups["all"].threshold == pytest.approx(0.75, abs=0.03)
    covering = calibrate(**data, coverage=0.3)
    assert covering.decide(scores)[1].mean() == pytest.approx(0.3)
    assert covering.groups["all"].wrong / covering.groups["all"].answered == pytest.approx(0.15, abs=0.015)
    assert calibrate(**data, threshold=0.8).decide([0.79, 0.8])[1].tolist() == [False, True]


def test_agreement_rule_sets_threshold():
    questions = [{"question": f"Q{n}?", "answers": ["Oslo"]} for n in range(60)]
    records = make_mock_estimator(k=5).score(questions)
    decided = make_mock_estimator(k=5, policy=calibrate(records, agree="4/5")).score(questions)
    assert [r.decision == "answer" for r in decided] == [r.samples.count(r.answer) >= 4 for r in records]
    with pytest.raises(ConsensusError, match="10 samples"):
        calibrate(records, agree="8/10")


def test_cross_validation_selects_best_calibrator():
    scores, _ = generate_scores(4000)
    probabilities = np.random.default_rng(1).random(4000)
    assert (
        type(calibrate(confidence=scores, correct=probabilities < 0.1 + 0.8 * (scores > 0.7)).calibrator).__name__
        == "IsotonicCalibrator"
    )
    first, second = np.random.default_rng(2).normal(size=(2, 4000))
    both = calibrate(
        confidence={"a": expit(first), "b": expit(second)},
        correct=probabilities < expit(2 * first + 2 * second),
        max_risk=0.1,
    )
    assert both.inputs == ["a", "b"]
    assert both.groups["all"].labelled == pytest.approx(4000 * 2 / 3, rel=0.05)


def test_small_sample_guarantee_uses_single_score():
    records = make_mock_estimator().score([{"question": f"Q{n}?", "answers": ["Oslo"]} for n in range(600)])
    policy = calibrate(records, max_risk=0.25)
    assert (policy.inputs, policy.groups["all"].labelled, policy.labels) == (["weighted_support"], 600, {"match": 600})


def test_class_probabilities_use_temperature_scaling():
    questions = [{"question": f"Q{n}?", "choices": ["oak", "elm", "ash"], "answers": ["elm"]} for n in range(800)]
    policy = calibrate(make_mock_estimator().score(questions), calibrator="temperature")
    assert policy.to_dict()["calibrator"] == {"kind": "class_temperature", "temperature": pytest.approx(1, abs=0.35)}
    assert 0 < make_mock_estimator(policy=policy).score(questions[:1])[0].confidence <= 1


def test_groups_have_separate_thresholds_and_split_delta():
    hard = [row | {"correct": row["correct"] and n % 8 > 0} for n, row in enumerate(make_rows(3000, 1, team="hard"))]
    easy = make_rows(3000, team="easy")
    policy = calibrate(easy + hard + make_rows(5, team="tiny"), max_risk=0.25, delta=0.1, by="team")
    assert policy.groups["easy"].threshold < policy.groups["hard"].threshold
    assert policy.groups["easy"].threshold == calibrate(easy, max_risk=0.25, delta=0.05).groups["all"].threshold
    assert policy.groups["tiny"].threshold is None


def test_per_group_risk_limits_apply(run_cli):
    table = [
        row for seed, topic in enumerate(("drugs", "films", "sport")) for row in make_rows(1500, seed, topic=topic)
    ]
    write_jsonl("in.jsonl", table)
    result = run_cli("calibrate in.jsonl -o p.json --by topic --max-risk 0.3 --max-risk drugs=10%")
    assert "at most 10%" in result.out
    policy = Policy.load("p.json")
    assert policy.rule.max_risk_by == {"drugs": 0.1, "films": 0.3, "sport": 0.3}
    for name, limit in policy.rule.max_risk_by.items():
        assert policy.groups[name].threshold == calibrate(table, by="topic", max_risk=limit).groups[name].threshold

    later = [{"confidence": 0.99, "correct": n % 5 > 0, "topic": t} for n in range(300) for t in ("drugs", "films")]
    assert [alarm for alarm in monitor(later, policy).alarms if "risk" in alarm] == ["risk in topic drugs"]
    assert_cli_error(run_cli("calibrate in.jsonl -o p.json --by topic --max-risk drugs=0.1"), "has no risk limit")
    assert_cli_error(run_cli("calibrate in.jsonl -o p.json --by topic --max-risk 0.2 --max-risk drug=0.1"), "'drugs'?")
    assert_cli_error(run_cli("calibrate in.jsonl -o p.json --max-risk drugs=0.1"), "--by")


@pytest.mark.parametrize(("function", "config_class"), [(calibrate, CalibrationConfig), (evaluate, MetricConfig)])
def test_signature_lists_config_fields(function, config_class):
    parameters = inspect.signature(function, eval_str=True).parameters
    for field in dataclasses.fields(config_class):
        if field.name != "preferred":
            assert (parameters[field.name].annotation, parameters[field.name].default) == (field.type, field.default)


def test_policy_is_invariant_to_row_order():
    data = make_rows(300)
    assert calibrate(data, coverage=0.5) == calibrate(sorted(data, key=lambda row: row["correct"]), coverage=0.5)


def test_policy_json_round_trip(tmp_path):
    policy = calibrate(make_rows(300), max_risk=0.3)
    policy.save(tmp_path / "policy.json")
    assert Policy.load(tmp_path / "policy.json") == policy
    (tmp_path / "newer.json").write_text(json.dumps(policy.to_dict() | {"format": 4}))
    with pytest.raises(ConsensusError, match="upgrade"):
        Policy.load(tmp_path / "newer.json")


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ("-o p.json --max-risk 5", ["max_risk must be in (0, 1), got 5"]),
        ("-o p.json --max-risk 0.1 --coverage 0.5", ["choose one"]),
        ("-o p.json --error-cost 3", ["--deferral-cost"]),
        ("-o p.json --method missing", ["no score"]),
        ("-o p.json --by missing", ["no column"]),
        ("-o table.csv", ["not a policy"]),
    ],
)
def test_invalid_options_are_rejected(run_cli, options, expected_text):
    Path("table.csv").write_text("confidence,correct\n" + "0.9,1\n0.2,0\n" * 10)
    assert_cli_error(run_cli("calibrate table.csv", options), *expected_text)
    assert not Path("p.json").exists()
