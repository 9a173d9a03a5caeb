"""Tests which rows and scores a policy is fitted on, and the statistics that it stores."""

import numpy as np
import pytest
from helpers import make_mock_estimator, read_jsonl, write_jsonl
from scipy.special import expit, softmax
from sklearn.metrics import brier_score_loss, roc_auc_score

from consensus import ConsensusError, Policy, calibrate
from consensus.data.score_loader import ScoreLoader


def make_rows(count, score, error_count=0, **columns):
    return [{"confidence": score, "correct": n >= error_count} | columns for n in range(count)]


def generate_two_scores(count, second=1.0):
    generator = np.random.default_rng(0)
    a, b = generator.normal(0, 2, (2, count))
    return {"confidence": {"a": expit(a), "b": expit(b)}, "correct": generator.random(count) < expit(a + second * b)}


def compute_confidences(run, policy, table):
    policy.save("policy.json")
    write_jsonl("in.jsonl", table)
    run("score in.jsonl -o out.jsonl --policy policy.json")
    return [row["confidence"] for row in read_jsonl("out.jsonl")]


@pytest.fixture(scope="module")
def records():
    scored = make_mock_estimator(k=4).score([{"question": f"Q{n}?", "answers": ["Oslo"]} for n in range(200)])
    return [record.to_dict() for record in scored]


def test_calibration_requires_ten_labeled_questions():
    assert calibrate(make_rows(10, 0.9)).groups["all"].labelled == 10
    with pytest.raises(ConsensusError, match="has 9"):
        calibrate(make_rows(9, 0.9) + make_rows(3, None) + make_rows(3, 0.9, correct=None))


def test_group_statistics_match_reference_values():
    data = (
        make_rows(12, 0.9, error_count=2)
        + make_rows(5, 0.2, error_count=4)
        + make_rows(3, 0.9, correct=None)
        + make_rows(4, None, error_count=4)
    )
    policy = calibrate(data, threshold=0.5)
    group = policy.groups["all"]
    assert (group.rows, group.labelled, group.coverage, group.answered, group.wrong) == (24, 21, 15 / 24, 12, 2)
    assert group.quantiles == [-1] * 4 + [0.2] * 5 + [0.9] * 15
    assert (group.labels_needed, policy.labels) == (None, {"user": 21})


def test_no_rule_answers_all_scored_rows():
    confidence, answered = calibrate(make_rows(10, 0.9, error_count=5)).decide([0.0, 0.9, np.nan])
    assert answered.tolist() == [True, True, False]
    assert np.isnan(confidence).tolist() == [False, False, True]


def test_guarantee_uses_scored_rows_and_stores_no_estimate():
    group = calibrate(make_rows(59, 0.9) + make_rows(20, None, error_count=20), max_risk=0.05).groups["all"]
    assert (group.threshold, group.answered, group.wrong, group.labels_needed) == (0.9, 0, 0, None)
    assert (
        calibrate(make_rows(40, 0.9) + make_rows(20, None, error_count=20), max_risk=0.05).groups["all"].labels_needed
        == 59
    )


def test_delta_is_split_among_certifiable_groups():
    def get_threshold(group_rows, other):
        data = make_rows(group_rows, 0.9, team="a") + make_rows(other, 0.9, team="b") + make_rows(5, None, team="b")
        return calibrate(data, max_risk=0.05, by="team", calibrator="isotonic").groups["a"].threshold

    # With zero errors, the binomial test requires 59 rows at 0.05, and 72 at 0.025.
    assert [get_threshold(59, 58), get_threshold(71, 59), get_threshold(72, 59), get_threshold(58, 58)] == [
        0.9,
        None,
        0.9,
        None,
    ]


def test_group_calibrator_requires_100_labels(run_cli):
    data = make_rows(100, 0.9, error_count=10, team="a") + make_rows(99, 0.9, error_count=50, team="b")
    policy = calibrate(data, by="team", calibrator="isotonic")
    new = [{"confidence": 0.9, "team": team} for team in "abc"]
    assert compute_confidences(run_cli, policy, new) == pytest.approx([90.5 / 101, 139.5 / 200, 139.5 / 200])
    assert calibrate(data, calibrator="isotonic").groups["all"].calibrator is None
    with pytest.raises(ConsensusError, match="each row's team"):
        policy.decide([0.9])


@pytest.mark.parametrize("name", ["temperature", "platt", "isotonic", "combination"])
def test_explicit_calibrator_skips_selection(name):
    policy = calibrate(**generate_two_scores(50), calibrator=name)
    assert (policy.to_dict()["calibrator"]["kind"], list(policy.held_out)) == (name, ["raw", name])


@pytest.mark.parametrize(
    ("count", "options", "is_evaluated"),
    [
        (50, {}, True),
        (50, {"method": "b"}, False),
        (50, {"threshold": 0.5}, False),
        (50, {"threshold": 0.5, "calibrator": "combination"}, True),
        (2999, {"max_risk": 0.1}, False),
        (3000, {"max_risk": 0.1}, True),
    ],
)
def test_combination_candidate_conditions(count, options, is_evaluated):
    policy = calibrate(**generate_two_scores(count), **options)
    assert ("combination" in policy.held_out) == is_evaluated
    assert len(policy.inputs) == 1 + is_evaluated


def test_combination_requires_multiple_scores():
    assert list(calibrate(make_rows(20, 0.9)).held_out) == ["raw", "temperature", "platt", "isotonic"]
    with pytest.raises(ConsensusError, match="several scores"):
        calibrate(make_rows(20, 0.9), calibrator="combination")


@pytest.mark.parametrize(("missing", "inputs"), [(10, ["a", "b"]), (11, ["b"])])
def test_sparse_score_is_excluded_from_combination(missing, inputs):
    data = generate_two_scores(100)
    data["confidence"]["a"][:missing] = np.nan
    assert calibrate(**data).inputs == inputs


def test_raw_metrics_match_scikit_learn():
    data = generate_two_scores(100)
    raw, scores = calibrate(**data, method="b").held_out["raw"], data["confidence"]["b"]
    assert raw["brier"] == pytest.approx(brier_score_loss(data["correct"], scores))
    assert raw["auroc"] == pytest.approx(roc_auc_score(data["correct"], scores))
    assert "auroc" not in calibrate(make_rows(10, 0.9)).held_out["raw"]


def test_combination_score_equals_confidence():
    data = generate_two_scores(5000)
    policy = calibrate(**data, calibrator="combination", threshold=0.5)
    confidence, answered = policy.decide({"a": expit([1, 1]), "b": expit([0.5, -2])})
    assert confidence == pytest.approx(expit([1.5, -1]), abs=0.05)
    assert answered.tolist() == [True, False]


def test_combination_is_evaluated_out_of_fold():
    generator = np.random.default_rng(0)
    noise, correct = {f"s{n}": generator.random(100) for n in range(80)}, np.arange(100) % 2
    policy = calibrate(confidence=noise, correct=correct, calibrator="combination", coverage=0.5)
    assert roc_auc_score(correct, policy.decide(noise)[0]) > 0.9
    assert policy.groups["all"].wrong / policy.groups["all"].answered == pytest.approx(0.5, abs=0.15)


def test_guarantee_reserves_third_of_labels_for_combination():
    data = generate_two_scores(600)
    policy = calibrate(**data, calibrator="combination", max_risk=0.2)
    group = policy.groups["all"]
    assert group.labelled == pytest.approx(400, abs=35)
    assert group.coverage == policy.decide(data["confidence"])[1].mean()
    assert set(group.quantiles) <= set(policy.decide(data["confidence"])[0])


def test_class_logits_share_one_temperature(run_cli):
    # Of logits ln 16, 0 and 0, the first class is right 4 times in 6 at a temperature of 2.
    logits = {"logit_0": np.log(16), "logit_1": 0, "logit_2": 0}
    policy = calibrate([logits | {"label": label} for label in [0, 0, 0, 0, 1, 2] * 3], calibrator="temperature")
    assert compute_confidences(run_cli, policy, [{"logit_0": 0, "logit_1": 2, "logit_2": -2}, logits]) == pytest.approx(
        [softmax([0, 1, -1])[1], 4 / 6], abs=1e-4
    )
    with pytest.raises(ConsensusError, match="class logits"):
        policy.decide([0.9])
    assert np.isnan(policy.decide([np.nan])[0]).all()


def test_missing_class_label_disables_class_scaling():
    logits = {"logit_0": 2, "logit_1": 0, "logit_2": 0}
    data = [logits | {"label": n % 3} for n in range(12)]
    for last, kind in (({}, "class_temperature"), ({"correct": True}, "temperature")):
        assert calibrate([*data, logits | last], calibrator="temperature").to_dict()["calibrator"]["kind"] == kind


def test_refused_and_failed_rows_abstain(records):
    changes = [{"refused": True}] * 3 + [{"error": "out of memory"}] * 2 + [{}] * 15
    data = [row | change for row, change in zip(records, changes, strict=False)]
    group = calibrate(data, threshold=0).groups["all"]
    assert (group.rows, group.labelled, group.answered, group.coverage) == (20, 18, 15, 0.75)
    with pytest.raises(ConsensusError, match="has 9"):
        calibrate(data[:14])


def test_edited_label_is_attributed_to_user(records):
    changed = [row | {"correct": not row["correct"]} for row in records[:5]]
    assert calibrate(changed + records[5:20], threshold=0).labels == {"match": 15, "user": 5}


@pytest.mark.parametrize(
    ("answers", "abstentions", "retained"), [(100, 97, 197), (50, 46, 96), (20, 100, 40), (100, 20, 40), (20, 50, 40)]
)
def test_labels_are_subsampled_to_uniform_rate(records, answers, abstentions, retained):
    data = [
        row | {"decision": decision, "correct": n % 4 > 0 if n < labeled else None}
        for decision, part, labeled in (("answer", records[:100], answers), ("abstain", records[100:], abstentions))
        for n, row in enumerate(part)
    ]
    labeled = calibrate(data, threshold=0, calibrator="isotonic").groups["all"].labelled
    assert labeled == pytest.approx(retained, abs=0 if retained == answers + abstentions else 10)


def test_undecided_rows_are_subsampled(records):
    decided = [row | {"decision": "answer", "correct": True if n % 2 else None} for n, row in enumerate(records[:10])]
    data = [*decided, records[10] | {"decision": "abstain"}, *records[11:]]
    assert calibrate(data, threshold=0).groups["all"].labelled == pytest.approx(100, abs=20)


def test_early_stopped_row_is_rejected(records):
    stopped = records[0] | {"meta": records[0]["meta"] | {"samples_used": 3}}
    with pytest.raises(ConsensusError, match="stopped sampling early"):
        calibrate([stopped, *records[1:20]])


def test_refusals_do_not_affect_score_selection(records):
    refused = [row | {"refused": True, "confidence_by": {"agreement": 0.0}} for row in records[:10]]
    assert calibrate(refused + records[10:30], threshold=0).inputs == calibrate(records[10:30], threshold=0).inputs


def test_rows_missing_group_column_abstain(records):
    policy = calibrate([row | {"team": "a"} for row in records[:20]], by="team", threshold=0)
    assert make_mock_estimator(k=4, policy=policy).score([{"question": "Q?"}])[0].decision == "abstain"


def test_answer_outside_choices_has_zero_confidence():
    questions = [{"question": f"Q{n}?", "choices": ["oak", "elm", "ash"], "answers": ["elm"]} for n in range(20)]
    scored = [record.to_dict() for record in make_mock_estimator().score(questions)]
    new = ScoreLoader().load_table([scored[0], scored[1] | {"answer": "fir"}])
    chosen, other = calibrate(scored, calibrator="temperature").apply(new).confidence
    assert chosen > other == 0


def test_save_creates_directory_and_load_validates(tmp_path):
    policy = calibrate(make_rows(10, 0.9))
    policy.save(tmp_path / "a/b/policy.json")
    assert Policy.load(tmp_path / "a/b/policy.json").fingerprint == policy.fingerprint
    assert calibrate(make_rows(11, 0.9)).fingerprint != policy.fingerprint
    for text in ("[]", "{}", '{"format": "1"}', "{"):
        (tmp_path / "other.json").write_text(text)
        with pytest.raises(ConsensusError, match="cannot read the policy"):
            Policy.load(tmp_path / "other.json")
