import csv
from pathlib import Path
from statistics import fmean

import pytest
from helpers import MOCK_OPTIONS, assert_cli_error, make_mock_estimator, read_jsonl, write_jsonl

from consensus import ConsensusError, Estimator, MockBackend, calibrate, monitor
from consensus.core.records import mark_failed, replace
from consensus.pipeline.stages.decision import DecisionStage


def make_questions(count, start=0):
    return [{"question": f"Q{n}?", "answers": ["Oslo"], "team": "ab"[n % 2]} for n in range(start, start + count)]


@pytest.fixture(scope="module")
def records():
    return make_mock_estimator().score(make_questions(1500))


@pytest.fixture(scope="module")
def policy(records):
    return calibrate(records, max_risk=0.2)


def test_apply_is_idempotent_and_loads_no_model(records, policy):
    once = Estimator(policy=policy).score(records[:50])
    assert once == Estimator(policy=policy).score(once) == make_mock_estimator(policy=policy).score(make_questions(50))
    assert [r.decision == "answer" for r in once] == [
        r.confidence >= policy.groups["all"].threshold for r in records[:50]
    ]


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"k": 5}, "k is 5, not 10"),
        ({"temperature": 0.5}, "temperature"),
        ({"shots": 1}, "shots"),
        ({"backend": MockBackend(0.5)}, "model"),
        ({"cluster": "nli"}, "meaning"),
    ],
)
def test_mismatched_provenance_is_rejected(policy, options, difference):
    with pytest.raises(ConsensusError, match=difference):
        make_mock_estimator(policy=policy, **options).score(make_questions(2))


def test_provenance_ignores_seed_but_not_imported_inputs(policy):
    assert make_mock_estimator(policy=policy, seed=9).score(make_questions(1))[0].decision
    with pytest.raises(ConsensusError, match="answer is 'user'"):
        make_mock_estimator(policy=policy, methods="all").score(
            make_questions(1)[0] | {"answer": "Oslo", "answer_logprobs": [-1]}
        )
    with pytest.raises(ConsensusError, match="imported"):
        make_mock_estimator(policy=policy).score(
            make_questions(1)[0] | {"samples": ["a"] * 10, "sample_logprobs": [[-1]] * 10}
        )


def test_refused_failed_and_unknown_group_rows_abstain():
    rows = [row | {"answer": "Oslo", "samples": ["Oslo"] * 3} for row in make_questions(40)]
    policy = calibrate(make_mock_estimator().score(rows), by="team", threshold=0)
    changes = [{}, {"answer": "I don't know"}, {"question": ""}, {"team": "new"}, {"team": None}]
    decided = make_mock_estimator(policy=policy).score([rows[0] | change for change in changes])
    assert [record.decision for record in decided] == ["answer"] + ["abstain"] * 4
    assert [record.confidence for record in decided[1:3]] == [0, None]


def test_policy_applies_to_plain_table(run_cli):
    Path("table.csv").write_text("p,correct\n" + "0.9,1\n0.9,1\n0.6,0\n0.6,1\n" * 30)
    Path("new.csv").write_text("p,note\n0.9,x\n0.6,y\nhigh,z\n,w\n")
    run_cli("calibrate table.csv -o policy.json --column confidence=p --max-risk 0.1")
    assert run_cli("score new.csv -o out.jsonl --policy policy.json --column confidence=p").status == 1
    rows = read_jsonl("out.jsonl")
    assert [(row["decision"], row["note"]) for row in rows] == list(
        zip(["answer"] + ["abstain"] * 3, "xyzw", strict=True)
    )
    assert rows[1]["confidence"] == pytest.approx(0.5, abs=0.03)
    assert "line 4: p must be a number" in rows[2]["error"]
    run_cli("score out.jsonl -o again.jsonl --policy policy.json")
    assert read_jsonl("again.jsonl") == rows


def test_review_queue_labels_are_used_by_monitor(run_cli, policy):
    policy.save("policy.json")
    rows = [{"id": f"{n:03}", "question": f"=Q{n}?"} for n in range(120)]
    write_jsonl("in.jsonl", rows)
    command = f"score in.jsonl -o out.jsonl --policy policy.json --review queue.csv --audit 30 {MOCK_OPTIONS}"
    run_cli(command)
    with Path("queue.csv").open(encoding="utf-8-sig", newline="") as file:
        queue = list(csv.DictReader(file))
    abstained = sum(row["decision"] == "abstain" for row in read_jsonl("out.jsonl"))
    assert [row["queue"] for row in queue] == ["audit"] * 30 + ["abstained"] * abstained
    assert all(row["question"].startswith("'=") and row["id"].startswith("'") and row["rival_answers"] for row in queue)
    with Path("queue.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, queue[0])
        writer.writeheader()
        writer.writerows(row | {"correct": "yes" if 3 <= n < 30 else "no"} for n, row in enumerate(queue))
    health = run_cli("monitor out.jsonl --policy policy.json --labels queue.csv --json").json()
    assert (health["labelled"], health["risk"]) == (30, 0.1)
    assert_cli_error(run_cli(command), "holds labels")


def test_labels_on_only_abstained_rows_are_rejected(records, policy):
    decided = [record.to_dict() for record in Estimator(policy=policy).score(records)]
    reviewed = [row | {"correct": None} if row["decision"] == "answer" else row for row in decided]
    with pytest.raises(ConsensusError, match="audit"):
        calibrate(reviewed)
    assert monitor(reviewed, policy).slices[0].risk is None


@pytest.mark.parametrize("method", ["weighted_support", "agreement"])
def test_early_stopping_reduces_samples_and_matches_replay(records, method):
    stopping, full = (calibrate(records, method=method, coverage=0.5, early_stop=stop) for stop in (True, False))
    new_rows = make_mock_estimator().score(make_questions(1000, start=5000))
    stopped = make_mock_estimator(policy=stopping).score(make_questions(1000, start=5000))
    replayed = Estimator(policy=stopping).score(new_rows)
    assert [record.decision for record in stopped] == [record.decision for record in replayed]
    assert all((a.samples or []) == b.samples[: a.meta["samples_used"]] for a, b in zip(stopped, new_rows, strict=True))
    assert fmean(record.meta["samples_used"] for record in stopped) < 7
    assert (
        fmean(a.decision == b.decision for a, b in zip(stopped, Estimator(policy=full).score(new_rows), strict=True))
        > 0.96
    )
    assert not monitor(stopped, stopping).alarms
    with pytest.raises(ConsensusError, match="stopped sampling early"):
        calibrate(stopped)


@pytest.fixture(scope="module")
def zero_sample_run(records):
    policy = calibrate(records, coverage=0.5, early_stop=True)
    stopped = make_mock_estimator(policy=policy).score(make_questions(200, start=5000))
    return policy, [record for record in stopped if not record.samples and not record.refused]


def test_token_probabilities_stop_before_sampling(zero_sample_run):
    _, unsampled = zero_sample_run
    assert {record.decision for record in unsampled} == {"answer", "abstain"}
    assert all(record.meta["samples_used"] == 0 and record.confidence is not None for record in unsampled)


def test_unsampled_rows_load_no_model_with_policy(zero_sample_run):
    policy, unsampled = zero_sample_run
    rescored = Estimator(policy=policy).score([record.to_dict() for record in unsampled])
    assert [(r.decision, r.confidence, r.samples) for r in rescored] == [
        (r.decision, r.confidence, None) for r in unsampled
    ]


def test_unsampled_rows_require_sampling_without_policy(records, zero_sample_run):
    _, unsampled = zero_sample_run
    assert all(len(record.samples) == 10 for record in make_mock_estimator().score(unsampled))
    with pytest.raises(ConsensusError, match="stopped sampling early"):
        calibrate([*records, unsampled[0]], method="weighted_support")


def test_early_stopped_user_answer_makes_no_request(monkeypatch):
    def make_answered_rows(records):
        return [
            {name: getattr(r, name) for name in ("question", "answers", "answer", "answer_logprobs")} for r in records
        ]

    labeled, new_rows = (
        make_mock_estimator().score(make_answered_rows(make_mock_estimator().score(make_questions(400, start=n))))
        for n in (0, 5000)
    )
    policy = calibrate(labeled, coverage=0.5, early_stop=True)
    estimator, captured_requests = make_mock_estimator(policy=policy), set()
    generate = estimator.model_pool.backend.generate

    def record_requests(requests, temperature):
        captured_requests.update(request.prompt.question.question for request in requests)
        return generate(requests, temperature)

    monkeypatch.setattr(estimator.model_pool.backend, "generate", record_requests)
    stopped = estimator.score(make_answered_rows(new_rows))
    assert captured_requests == {record.question for record in stopped if record.samples}
    assert len(captured_requests) < 350
    assert [r.decision for r in stopped] == [r.decision for r in Estimator(policy=policy).score(new_rows)]


def test_row_with_failed_samples_does_not_stop(records):
    decider = DecisionStage(calibrate(records, coverage=0.5, early_stop=True))
    partial_record = replace(records[0], samples=records[0].samples[:1], confidence_by={}, confidence=None)
    refused = replace(partial_record, refused=True, confidence_by={"weighted_support": 0.0})
    assert decider.should_stop([mark_failed(partial_record, "out of memory")]) == [False]
    assert decider.should_stop([mark_failed(partial_record, "out of memory"), refused]) == [False, True]


def test_early_stopping_rejects_constant_score():
    rows = [row | {"samples": ["Oslo"] * 4, "correct": n % 2} for n, row in enumerate(make_questions(200))]
    with pytest.raises(ConsensusError, match="scores that differ"):
        calibrate(Estimator(cluster="exact").score(rows), method="agreement", coverage=0.5, early_stop=True)


def test_multiple_choice_early_stopping_matches_replay():
    rows = [row | {"choices": ["Oslo", "Rome", "Bern"]} for row in make_questions(700)]
    full = make_mock_estimator().score(rows)
    policy = calibrate(full[:400], method="agreement", coverage=0.5, early_stop=True)
    stopped = make_mock_estimator(policy=policy).score(rows[400:])
    assert [r.decision for r in stopped] == [r.decision for r in Estimator(policy=policy).score(full[400:])]
    assert fmean(record.meta["samples_used"] for record in stopped) < 8
