"""Files that hold the answers of several models or prompts."""

import json
from pathlib import Path

import pytest
from helpers import assert_cli_error, make_mock_estimator, read_jsonl, write_jsonl
from msgspec.structs import replace

from consensus import ConsensusError, Estimator, MockBackend, Policy, calibrate, evaluate, monitor


def make_log(model, row_count, error_percent, system="Be brief."):
    """Scored log rows that all have the same confidence."""
    requests = [
        {
            "id": f"{model}-{system.format(n)}-{n}",
            "model": model,
            "messages": [{"role": "system", "content": system.format(n)}, {"role": "user", "content": f"Q{n}?"}],
            "answer": "Oslo",
            "samples": ["Oslo"] * 3,
            "correct": n % 100 >= error_percent,
        }
        for n in range(row_count)
    ]
    return [record.to_dict() for record in Estimator(cluster="exact").score(requests)]


def get_decisions(policy, rows):
    return [record.decision for record in Estimator(cluster="exact", policy=policy).score(rows)]


@pytest.fixture(scope="module")
def accurate_log():
    return make_log("good", 800, 1)


@pytest.fixture(scope="module")
def inaccurate_log():
    return make_log("bad", 100, 30)


@pytest.fixture(scope="module")
def policy(accurate_log, inaccurate_log):
    return calibrate(accurate_log + inaccurate_log, max_risk=0.1)


def test_each_model_is_certified_separately(accurate_log, inaccurate_log, policy):
    assert {name: (group.labelled, group.coverage) for name, group in policy.groups.items()} == {
        "bad": (100, 0),
        "good": (800, 1),
    }
    decided = Estimator(cluster="exact", policy=policy).score([accurate_log[0], inaccurate_log[0]])
    assert [record.decision for record in decided] == ["answer", "abstain"]
    assert [record.confidence for record in decided] == pytest.approx([0.99, 0.7], abs=0.02)


@pytest.mark.parametrize("model", ["other", None])
def test_uncalibrated_model_abstains(accurate_log, policy, model, caplog):
    [record] = Estimator(cluster="exact", policy=policy).score([accurate_log[0] | {"model": model}])
    assert (record.decision, record.confidence) == ("abstain", None)
    assert "not from the policy's sources (bad; good)" in caplog.text


def test_a_model_without_labels_is_not_certified(accurate_log, inaccurate_log):
    policy = calibrate(accurate_log + [row | {"correct": None} for row in inaccurate_log], max_risk=0.1)
    assert policy.groups["all"].rows == 800
    assert get_decisions(policy, [accurate_log[0], inaccurate_log[0], accurate_log[1] | {"model": None}]) == [
        "answer",
        "abstain",
        "answer",
    ]


def test_each_system_prompt_is_certified_separately(accurate_log):
    bold = make_log("good", 100, 30, "Be bold.")
    policy = calibrate(accurate_log + bold, max_risk=0.1)
    assert set(policy.groups) == {f"good, system {rows[0]['meta']['system']}" for rows in (accurate_log, bold)}
    assert get_decisions(policy, [accurate_log[0], bold[0]]) == ["answer", "abstain"]


def test_templated_system_prompts_form_one_source():
    fixed, templated = make_log("m", 100, 30), make_log("m", 400, 1, "Today is day {}.")
    policy = calibrate(fixed + templated, max_risk=0.1)
    assert policy.groups["m, system templated"].labelled == 400
    assert get_decisions(policy, fixed[:1] + make_log("m", 1, 0, "It is tomorrow.")) == ["abstain", "answer"]


def test_delta_is_split_among_sources():
    def get_threshold(row_count):
        rows = [{"model": model, "confidence": 0.9, "correct": True} for model in "ab"] * row_count
        return calibrate(rows, max_risk=0.05).groups["a"].threshold

    # With no errors, the binomial test passes at 0.025 from 72 rows on.
    assert [get_threshold(71), get_threshold(72)] == [None, 0.9]


def test_group_limits_apply_per_source(accurate_log, inaccurate_log):
    rows = [row | {"topic": "ab"[n % 2]} for n, row in enumerate(accurate_log + inaccurate_log)]
    policy = calibrate(rows, by="topic", max_risk={"a": 0.1, "b": 0.6})
    coverages = {name: group.coverage for name, group in policy.groups.items()}
    assert coverages == {"bad / a": 0, "bad / b": 1, "good / a": 1, "good / b": 1}
    assert not monitor(rows, policy).alarms
    assert list(calibrate(rows, by="model", max_risk={"bad": 0.5, "good": 0.1}).groups) == ["bad", "good"]


def test_model_column_defines_sources(run_cli):
    rows = [{"model": "good", "confidence": 0.9, "correct": n % 100 > 0} for n in range(800)]
    rows += [{"model": "bad", "confidence": 0.9, "correct": n % 10 > 2} for n in range(100)]
    write_jsonl("in.jsonl", rows)
    run_cli("calibrate in.jsonl -o policy.json --max-risk 0.1")
    run_cli("score in.jsonl -o out.jsonl --policy policy.json")
    assert {(row["model"], row["decision"]) for row in read_jsonl("out.jsonl")} == {
        ("good", "answer"),
        ("bad", "abstain"),
    }
    with pytest.raises(ConsensusError, match="each row's model"):
        Policy.load("policy.json").decide([0.9])


@pytest.mark.parametrize(("second_start", "names"), [(0, ["a.jsonl", "b.jsonl"]), (100, ["all"])])
def test_files_with_repeated_rows_are_separate_sources(tmp_path, second_start, names):
    for name, start in (("a", 0), ("b", second_start)):
        rows = [{"id": start + n, "confidence": 0.9, "correct": n % 10 > 0} for n in range(100)]
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
    assert list(calibrate(tmp_path, max_risk=0.2).groups) == names
    assert len(evaluate(tmp_path, resamples=0).files) == len(names)


def make_questions(count, **columns):
    return [{"id": f"q{n}", "question": f"Q{n}?", "answers": ["Oslo"]} | columns for n in range(count)]


@pytest.mark.parametrize(
    ("options", "names"),
    [({"backend": MockBackend(0.3)}, ["mock-0.3", "mock-0.7"]), ({"k": 4}, ["mock-0.7, k 4", "mock-0.7, k 10"])],
)
def test_directory_results_match_individual_runs(run_cli, options, names):
    Path("runs").mkdir()
    estimators = dict(zip(names, (make_mock_estimator(**options), make_mock_estimator()), strict=True))
    for index, estimator in enumerate(estimators.values()):
        write_jsonl(f"runs/{index}.jsonl", [record.to_dict() for record in estimator.score(make_questions(200))])
    policy, evaluation = calibrate("runs", max_risk=0.3, delta=0.1), evaluate("runs", resamples=0)
    for index, (name, estimator) in enumerate(estimators.items()):
        alone = calibrate(f"runs/{index}.jsonl", max_risk=0.3, delta=0.05)
        assert policy.groups[name].threshold == alone.groups["all"].threshold
        decisions = [
            [r.decision for r in estimator.varied(policy=p).score(make_questions(50))] for p in (policy, alone)
        ]
        assert decisions[0] == decisions[1]
        expected_auroc = evaluate(f"runs/{index}.jsonl", resamples=0).methods["agreement"]["auroc"]
        assert evaluation.methods[f"{name}: agreement"]["auroc"] == expected_auroc
    write_jsonl("labels.jsonl", [{"id": f"q{n}", "correct": n % 2} for n in range(200)])
    if "backend" in options:
        assert_cli_error(run_cli("evaluate runs --labels labels.jsonl"), "different answers")


def test_early_stopping_uses_the_threshold_of_each_source():
    estimators = [make_mock_estimator(backend=MockBackend(accuracy)) for accuracy in (0.4, 0.8)]
    runs = [estimator.score(make_questions(200)) for estimator in estimators]
    policy = calibrate(runs[0] + runs[1], coverage=0.5, early_stop=True)
    for estimator, records in zip(estimators, runs, strict=True):
        stopped = estimator.varied(policy=policy).score(make_questions(200))
        assert [r.decision for r in stopped] == [r.decision for r in Estimator(policy=policy).score(records)]
        assert sum(record.meta["samples_used"] for record in stopped) < 8 * 200


def test_mixed_template_run_keeps_overall_metrics():
    choices = [row | {"id": f"c{row['id']}"} for row in make_questions(40, choices=["Oslo", "Rome"])]
    evaluation = evaluate(make_mock_estimator().score(make_questions(60) + choices), resamples=0)
    assert evaluation.methods["agreement"]["n"] == 100
    assert [subset.n for subset in evaluation.groups["model and prompt"].values()] == [40, 60]


def test_evaluate_and_monitor_report_each_model(accurate_log, inaccurate_log, policy):
    assert {
        name: subset.accuracy for name, subset in evaluate(accurate_log + inaccurate_log, resamples=0).files.items()
    } == {
        "bad": 0.7,
        "good": 0.99,
    }
    assert [
        (subset.name, subset.n, subset.risk) for subset in monitor(accurate_log + inaccurate_log, policy).slices
    ] == [
        ("all rows", 900, 0.01),
        ("source bad", 100, None),
        ("source good", 800, 0.01),
    ]


def test_monitor_counts_undecided_rows_and_continues(run_cli, accurate_log, inaccurate_log):
    calibrate(accurate_log, max_risk=0.1).save("policy.json")
    undecided = inaccurate_log + make_log("good", 20, 50, "Be bold.")
    write_jsonl("log.jsonl", accurate_log + undecided)
    monitoring_result = run_cli("monitor log.jsonl --policy policy.json --json").json()
    assert [monitoring_result[key] for key in ("n", "undecided", "coverage", "alarms")] == [800, 120, 1, []]
    assert "120 rows" in run_cli("monitor log.jsonl --policy policy.json").out
    write_jsonl("log.jsonl", inaccurate_log)
    assert_cli_error(run_cli("monitor log.jsonl --policy policy.json"), "policy's sources (good)")


def test_format_2_pooled_policy_loads_but_is_rejected(tmp_path):
    pooled = calibrate(make_mock_estimator().score(make_questions(100)), max_risk=0.3)
    pooled = replace(pooled, origins=[*pooled.origins, pooled.origins[0] | {"model": "other"}])
    stored = {key: value for key, value in pooled.to_dict().items() if key != "sources"} | {"format": 2}
    (tmp_path / "policy.json").write_text(json.dumps(stored))
    with pytest.raises(ConsensusError, match=r"pools the models mock-0\.7, other"):
        make_mock_estimator(policy=Policy.load(tmp_path / "policy.json"))
