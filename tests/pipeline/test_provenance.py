"""Rescoring, resuming and policies agree on which results are stale."""

import dataclasses

import pytest
from helpers import MOCK_OPTIONS, REPOSITORY_ROOT, assert_cli_error, make_mock_estimator, read_jsonl

from consensus import ConsensusError, Estimator, MockBackend, calibrate, monitor
from consensus.scores.registry import get_builtin_methods

QUESTIONS = [{"question": f"Q{n}?", "answers": ["Oslo"]} for n in range(30)]
RESCORE = f"score five.jsonl -o out.jsonl {MOCK_OPTIONS}"


@pytest.fixture
def method_upgrader(monkeypatch):
    """Returns a function that increments the version of `agreement` and makes it always 0.25."""

    def upgrade_method():
        old = get_builtin_methods()["agreement"]
        new = dataclasses.replace(old, function=lambda _: 0.25, version=old.version + 1)
        monkeypatch.setitem(get_builtin_methods(), "agreement", new)

    return upgrade_method


@pytest.mark.parametrize(
    ("first", "then", "words"), [("", "-k 10", "5 and is now 10"), ("-k 10", "", "10 and is now 5")]
)
def test_resume_rejects_changed_k(run_cli, questions_factory, first, then, words):
    questions_factory(30)
    run_cli(f"score questions.jsonl -o five.jsonl -k 5 {MOCK_OPTIONS}")
    run_cli(RESCORE, "--limit 10", first)
    assert_cli_error(run_cli(RESCORE, then), f"k was {words}")
    assert run_cli(RESCORE, first).status == 0
    assert len({len(row["samples"]) for row in read_jsonl("out.jsonl")}) == 1


def test_resume_accepts_explicit_defaults(run_cli, questions_factory):
    command = f"score {questions_factory(30)} -o out.jsonl {MOCK_OPTIONS}"
    run_cli(command, "--limit 10")
    assert "10 from an earlier run" in run_cli(command, "-k 10 --temperature 1").err


@pytest.mark.parametrize("change", ["-k 4", "--temperature 0.5", "--shots 1", "--model other", "--kind sentence"])
def test_staleness_is_consistent_across_commands(run_cli, questions_factory, change):
    command = f"score {questions_factory(30)} -o out.jsonl {MOCK_OPTIONS}"
    run_cli(command)
    run_cli("calibrate out.jsonl -o policy.json")
    assert "sampling 30 scored rows again" in run_cli(f"score out.jsonl -o again.jsonl {MOCK_OPTIONS}", change).err
    assert_cli_error(run_cli(command, change), "other settings")
    assert_cli_error(run_cli("monitor again.jsonl --policy policy.json"), "other scores")


def test_changed_revision_triggers_resampling(caplog):
    old, new = MockBackend(), MockBackend()
    old.revision, new.revision = "a", "b"
    [record] = make_mock_estimator(backend=new).score(make_mock_estimator(backend=old).score("Q?"))
    assert record.meta["sampling"]["revision"] == "b"
    assert "their revision differs" in caplog.text


def test_policy_is_pinned_to_score_version(method_upgrader):
    old = make_mock_estimator().score(QUESTIONS)
    policy = calibrate(old, method="agreement", coverage=0.5)
    decided = Estimator(policy=policy).score(old)
    method_upgrader()
    assert Estimator(policy=policy).score(old) == decided
    assert monitor(old, policy).slices[0].n == 30
    with pytest.raises(ConsensusError, match=r"version of agreement.*score the labelled file again, then calibrate"):
        make_mock_estimator(policy=policy).score(QUESTIONS)

    rescored = Estimator(cluster="exact").score(old)
    assert [(r.samples, r.confidence_by) for r in rescored] == [
        (r.samples, r.confidence_by | {"agreement": 0.25}) for r in old
    ]
    newer = calibrate(rescored, method="agreement")
    assert {r.confidence_by["agreement"] for r in Estimator(policy=newer, cluster="exact").score(old)} == {0.25}


def test_resume_rescores_without_resampling(run_cli, questions_factory, method_upgrader, monkeypatch):
    command = f"score {questions_factory(30)} -o out.jsonl {MOCK_OPTIONS}"
    run_cli(command, "--limit 20")
    method_upgrader()
    requests, generate = [], MockBackend.generate
    monkeypatch.setattr(MockBackend, "generate", lambda self, rows, t: requests.extend(rows) or generate(self, rows, t))
    run_cli(command, "--limit 5")
    run_cli(command)
    assert len(requests) == 10
    assert [row["confidence_by"]["agreement"] for row in read_jsonl("out.jsonl")] == [0.25] * 30


def test_outdated_results_are_recomputed_except_user_labels():
    row = {"question": "How much?", "samples": ["3/4", "0.75", "75%"], "answers": ["4/3"]}
    old = Estimator(cluster="exact").score(row)[0].to_dict() | {"clusters": [0, 0, 1], "correct": True}
    old["meta"] = old["meta"] | {"format": 1, "verdict": True, "versions": {}}
    users = old | {"id": "mine", "meta": old["meta"] | {"correct": "user"}}
    rescored, preserved = Estimator(cluster="exact").score([old, users])
    assert (rescored.clusters, rescored.correct, preserved.correct) == ([0, 0, 0], False, True)


def test_explicit_k_truncates_imported_samples():
    row = {"question": "Who?", "samples": ["a", "b", "b", "c", "c", "c"], "sample_logprobs": [[-1.0]] * 6}
    untruncated, few = Estimator(cluster="exact").score([row, {"question": "Which?", "samples": ["a", "a"]}])
    assert (untruncated.answer, few.error) == ("c", None)
    for rows in ([row, {"question": "Which?", "samples": ["a", "a"]}], [untruncated, few]):
        first, second = Estimator(cluster="exact", k=3).score(rows)
        assert (first.samples, len(first.sample_logprobs), first.answer) == (["a", "b", "b"], 3, "b")
        assert (first.confidence_by["agreement"], first.meta["samples_used"]) == (2 / 3, 3)
        assert (second.error, second.samples) == ("the row has 2 samples, and k is 3", ["a", "a"])


def test_top_p_is_part_of_provenance(questions_factory):
    rows = read_jsonl(questions_factory(40))
    untruncated = make_mock_estimator().score(rows)
    truncated = make_mock_estimator(top_p=0.5).score(untruncated)
    assert ("top_p" in untruncated[0].meta["sampling"], truncated[0].meta["sampling"]["top_p"]) == (False, 0.5)
    assert sum(len(set(record.samples)) for record in truncated) < sum(
        len(set(record.samples)) for record in untruncated
    )
    stored = calibrate(untruncated, coverage=0.5)
    for origin in stored.origins:  # Older policies do not store these fields.
        del origin["top_p"], origin["top_k"]
    with pytest.raises(ConsensusError, match=r"top_p is 0\.5"):
        make_mock_estimator(top_p=0.5, policy=stored).score(rows)
    with pytest.raises(ConsensusError, match="does not support top_p"):
        Estimator(backend=lambda *_: "Oslo", top_k=5)


def to_chat_row(row):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": row["question"]}]
    return {name: value for name, value in row.items() if name != "question"} | {"messages": messages}


@pytest.mark.parametrize("is_calibrated_on_messages", [False, True])
def test_context_policy_applies_to_questions_and_messages(is_calibrated_on_messages):
    estimator, rows = Estimator(cluster="exact"), read_jsonl(REPOSITORY_ROOT / "examples" / "rag.jsonl")
    chat_rows = list(map(to_chat_row, rows))
    policy = calibrate(estimator.score(chat_rows if is_calibrated_on_messages else rows), coverage=0.5)
    question_decisions, chat_decisions = (
        [(record.confidence, record.decision) for record in estimator.varied(policy=policy).score(inputs)]
        for inputs in (rows, chat_rows)
    )
    assert question_decisions == chat_decisions
    assert {decision for _, decision in chat_decisions} == {"answer", "abstain"}
    with pytest.raises(ConsensusError, match="kind is 'reasoning'"):
        estimator.varied(policy=policy, kind="reasoning").score(rows)


def test_sample_policy_requires_same_kind():
    rows = [{"question": f"Q{n}?", "answer": "A", "samples": ["A", "AB"[n % 2]], "correct": n % 2} for n in range(30)]
    estimator = Estimator(cluster="exact")
    with pytest.raises(ConsensusError, match="kind is 'sentence'"):
        estimator.varied(policy=calibrate(estimator.score(rows), coverage=0.5)).score(to_chat_row(rows[0]))
