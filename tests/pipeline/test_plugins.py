"""Custom scores, judges and backends, from Python and from the CLI."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import MOCK_OPTIONS, assert_cli_error, make_mock_estimator, read_jsonl, write_jsonl

from consensus import (
    Backend,
    ConsensusError,
    Estimator,
    Generation,
    Judge,
    Relation,
    Replies,
    calibrate,
    evaluate,
    method,
    monitor,
)

ROW = {"question": "Which tree?", "answer": "oak", "samples": ["oak", "ash", "oak", "alder"], "context": "An oak."}
PLUGIN_SOURCE = """
from consensus import method

def repeats(evidence):
    return evidence.samples.count(evidence.answer)

@method("clusters", lower_is_surer=True)
def rivals(evidence):
    return len(set(evidence.clusters))

def same_initial(question, first, second):
    return first[0] == second[0]

def parrot(messages, temperature, seed):
    return "Oslo" if seed % 2 or not temperature else "Bergen"
"""


def make_questions(count, start=0):
    return [{"question": f"Q{n}?", "answers": ["Oslo"]} for n in range(start, start + count)]


@pytest.fixture
def plugin_writer(tmp_path, monkeypatch):
    """Writes mine.py in the working directory, and returns a function that rewrites it."""

    def write_module(code=PLUGIN_SOURCE):
        (tmp_path / "mine.py").write_text(code)
        sys.modules.pop("mine", None)

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write_module()
    yield write_module
    sys.modules.pop("mine", None)


def test_undecorated_method_receives_full_evidence():
    received = []

    def capture_evidence(evidence):
        received.append(evidence)
        return 7

    [record] = Estimator(cluster="exact", methods=capture_evidence).score(ROW | {"answer_logprobs": [-0.5]})
    [evidence] = received
    assert record.confidence_by == {"capture_evidence": 7, "agreement": 0.5}
    assert (evidence.question, evidence.answer, evidence.context) == ("Which tree?", "oak", "An oak.")
    assert (evidence.samples, evidence.clusters, evidence.answer_logprobs) == (ROW["samples"], [0, 1, 0, 2], [-0.5])
    for relations in (evidence.from_answer, evidence.to_answer, evidence.all_pairs[2]):
        assert [relation.entails for relation in relations] == [True, False, True, False]


def test_declared_requirements_skip_sampling():
    @method("answer_logprobs", about_answer=True)
    def compute_root(evidence):
        return math.exp(sum(evidence.answer_logprobs) / 2)

    [record] = make_mock_estimator(methods=[compute_root]).score("Who?")
    assert record.samples is None
    assert record.confidence == pytest.approx(math.exp(record.answer_logprobs[0]) ** 0.5)
    assert Estimator(cluster="exact").score(ROW)[0].meta.get("versions", {}).get("compute_root") is None


@pytest.mark.parametrize(
    ("result", "error"), [(None, None), (math.nan, None), (math.inf, "finite"), ("high", "TypeError"), (..., "ZeroDiv")]
)
def test_method_error_fails_only_its_row(result, error):
    def score_oak(evidence):
        return 0.5 if evidence.answer == "oak" else 1 / 0 if result is ... else result

    valid, other = Estimator(cluster="exact", methods=score_oak).score([ROW, ROW | {"answer": "ash"}])
    assert (valid.confidence_by["score_oak"], other.confidence_by.get("score_oak")) == (0.5, None)
    assert error in other.error if error else other.error is None


def test_invalid_methods_raise():
    def agreement(evidence):
        return 1

    cases = {"built-in": agreement, "name of its own": lambda _: 1, "No module": "absent:score", "function": "math:pi"}
    for expected_message, spec in cases.items():
        with pytest.raises(ConsensusError, match=expected_message):
            Estimator(methods=[spec])
    with pytest.raises(ConsensusError, match="did you mean 'clusters'"):
        method("cluster")


@pytest.mark.parametrize("name", ["repeats", "rivals"])
def test_custom_method_end_to_end(run_cli, questions_factory, plugin_writer, name):
    questions_factory(400), questions_factory(300, "new.jsonl", start=1000)
    assert run_cli(f"score questions.jsonl -o out.jsonl --methods mine:{name} {MOCK_OPTIONS}").status == 0
    assert run_cli("evaluate out.jsonl --json").json()["methods"][name]["auroc"] > 0.7
    output = run_cli(f"calibrate out.jsonl -o policy.json --method {name} --threshold 2").out
    assert f"{'From' if name == 'repeats' else 'Up to'} a score of 2:" in output
    assert_cli_error(
        run_cli(f"score new.jsonl -o new.csv --policy policy.json {MOCK_OPTIONS}"), f"--methods MODULE:{name}"
    )
    run_cli(f"score new.jsonl -o decided.jsonl --policy policy.json --methods mine:{name} {MOCK_OPTIONS}")
    rows = read_jsonl("decided.jsonl")
    passing = [
        row["confidence_by"][name] >= 2 if name == "repeats" else row["confidence_by"][name] <= 2 for row in rows
    ]
    assert [row["decision"] == "answer" for row in rows] == passing
    assert run_cli("monitor decided.jsonl --policy policy.json --json").json()["coverage"] == np.mean(passing)


def test_edited_method_invalidates_scores_and_policy(run_cli, questions_factory, plugin_writer):
    questions_factory(40)
    command = f"score questions.jsonl -o out.jsonl --methods mine:repeats {MOCK_OPTIONS}"
    run_cli(command, "--limit 30")
    before = read_jsonl("out.jsonl")
    run_cli("calibrate out.jsonl -o policy.json --method repeats")
    plugin_writer(PLUGIN_SOURCE.replace("def repeats(evidence):", "def repeats(evidence):  # Only a comment."))
    assert "30 from an earlier run" in run_cli(command, "--limit 30").err
    plugin_writer(PLUGIN_SOURCE.replace("count(evidence.answer)", "count(evidence.answer) + 100"))
    run_cli(command)
    after = read_jsonl("out.jsonl")
    assert [row["samples"] for row in after[:30]] == [row["samples"] for row in before]
    assert all(row["confidence_by"]["repeats"] >= 100 for row in after)
    assert_cli_error(
        run_cli("monitor out.jsonl --policy policy.json"), "version of repeats", "score the labelled file again"
    )


def test_policy_on_score_column(run_cli):
    def add_score_column(rows):
        probabilities = [make_mock_estimator().model_pool.selected_backend.chance(row["question"]) for row in rows]
        return [row | {"Doubt": 50 * (1 - probability)} for row, probability in zip(rows, probabilities, strict=True)]

    write_jsonl("in.jsonl", add_score_column(make_questions(600)))
    write_jsonl(
        "new.jsonl",
        [*add_score_column(make_questions(300, 1000)), {"question": "A?"}, {"question": "B?", "Doubt": "low"}],
    )
    run_cli(f"score in.jsonl -o out.jsonl {MOCK_OPTIONS}")
    score_flags = "--score doubt --lower-is-surer doubt"
    assert run_cli("evaluate out.jsonl --json", score_flags).json()["methods"]["doubt"]["auroc"] > 0.75
    assert "Score: doubt" in run_cli("calibrate out.jsonl -o policy.json --max-risk 0.15", score_flags).out
    assert run_cli(f"score new.jsonl -o decided.jsonl --policy policy.json {MOCK_OPTIONS}").status == 1
    *rows, blank, unreadable = read_jsonl("decided.jsonl")
    answered, abstained = ([row["Doubt"] for row in rows if row["decision"] == d] for d in ("answer", "abstain"))
    assert max(answered) < min(abstained)
    assert (blank["decision"], unreadable["decision"], "number" in unreadable["error"]) == ("abstain", "abstain", True)
    assert run_cli("monitor out.jsonl --policy policy.json").status == 0
    write_jsonl("bare.jsonl", make_questions(2))
    assert_cli_error(run_cli(f"score bare.jsonl -o no.jsonl --policy policy.json {MOCK_OPTIONS}"), "column 'doubt'")


def test_lower_is_surer_for_tables_and_arrays(run_cli):
    random = np.random.default_rng(0)
    probability = random.random(500)
    correct, nats = random.random(500) < probability, -np.log(probability)
    ranks = evaluate(confidence=nats, correct=correct, lower_is_surer=True).methods["confidence"]["auroc"]
    assert ranks == pytest.approx(evaluate(confidence=probability, correct=correct).methods["confidence"]["auroc"])
    policy = calibrate(confidence=nats, correct=correct, lower_is_surer=True, max_risk=0.3)
    plain = calibrate(confidence=probability, correct=correct, max_risk=0.3)
    assert (policy.decide(nats)[1] == plain.decide(probability)[1]).all()
    assert monitor([{"confidence": value} for value in nats], policy).alarms == []
    Path("table.csv").write_text("nats,correct\n" + "".join(f"{n},{c}\n" for n, c in zip(nats, correct, strict=True)))
    run_cli("calibrate table.csv -o policy.json --score nats --lower-is-surer nats --max-risk 0.3")
    run_cli("score table.csv -o out.jsonl --policy policy.json")
    assert [row["decision"] == "answer" for row in read_jsonl("out.jsonl")] == plain.decide(probability)[1].tolist()


def test_function_judge_and_backend(run_cli, plugin_writer):
    write_jsonl("in.jsonl", [ROW])
    run_cli("score in.jsonl -o out.jsonl --cluster mine:same_initial")
    [row] = read_jsonl("out.jsonl")
    assert (row["clusters"], row["meta"]["meaning"][:13]) == ([0, 1, 0, 1], "same_initial:")
    record = run_cli("ask Where? --backend mine:parrot --cluster exact -k 4 --json").json()
    assert (record["answer"], sorted(record["samples"])) == ("Oslo", ["Bergen", "Bergen", "Oslo", "Oslo"])
    assert record["meta"]["sampling"]["model"] == "parrot"
    assert_cli_error(run_cli("ask Where? --backend mine:parrot --cluster exact --methods p_true"), "log-probabilities")


def test_subclassed_judge_and_backend():
    class Prefix(Judge):
        tells_entailment = True

        def relate(self, pairs):
            return [Relation(float(holds := a.startswith(b)), 0.0, holds) for _, a, b in pairs]

    class Trees(Backend):
        def load(self):
            self.names = ["oak tree", "oak"]

        def generate(self, requests, temperature):
            return [Replies(Generation("oak"), [Generation(self.names[i % 2]) for i in r.samples]) for r in requests]

    [record] = Estimator(backend=Trees, cluster=Prefix, k=2, methods="degree,agreement").score("Which?")
    assert (record.clusters, record.confidence_by["degree"], record.sampled_by) == ([0, 1], 0.75, "Trees")
