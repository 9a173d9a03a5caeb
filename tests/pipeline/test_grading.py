import pytest
from helpers import MOCK_OPTIONS, assert_cli_error, read_jsonl, write_jsonl

from consensus import Estimator


def grade_row(**row):
    return Estimator(cluster="exact", grader=row.pop("grader", None)).score(
        {"question": "Q?", "samples": ["a", "b"]} | row
    )[0]


def test_refusal_is_correct_only_if_unanswerable():
    assert grade_row(answer="Unanswerable", answers=[]).correct is True
    assert grade_row(answer="Oslo", answers=[]).correct is False
    assert grade_row(answer="I don't know", answers=["Oslo"]).correct is False
    assert grade_row(answer="Oslo").correct is None


def test_exact_grader():
    assert grade_row(answer="In Oslo", answers=["Oslo"], grader="exact").correct is False
    assert grade_row(answer="oslo.", answers=["Oslo"], grader="exact").correct is True


def test_choice_is_graded_by_option_index():
    row = {"choices": ["red oak", "oak"], "answers": ["oak"]}
    assert (grade_row(answer="red oak", **row).correct, grade_row(answer="B", **row).correct) == (False, True)


def test_grade_command_preserves_user_labels(run_cli):
    rows = [
        {"answer": "In Oslo", "answers": ["Oslo"], "confidence": 0.9},
        {"answer": "Oslo", "answers": ["Oslo"], "correct": "no"},
    ]
    write_jsonl("in.jsonl", rows)
    assert run_cli("grade in.jsonl -o out.jsonl --grader match").status == 0
    assert [(row["correct"], row["confidence"]) for row in read_jsonl("out.jsonl")] == [(True, 0.9), (False, None)]
    run_cli("grade out.jsonl -o strict.jsonl --grader exact")
    assert [row["correct"] for row in read_jsonl("strict.jsonl")] == [False, False]


def test_edited_label_is_marked_as_user_label(run_cli, questions_factory):
    run_cli("score", questions_factory(3), "-o scored.jsonl", MOCK_OPTIONS)
    rows = read_jsonl("scored.jsonl")
    rows[0]["correct"] = not rows[0]["correct"]
    write_jsonl("edited.jsonl", rows)
    run_cli("grade edited.jsonl -o out.jsonl --grader exact")
    assert [row["correct"] for row in read_jsonl("out.jsonl")] == [row["correct"] for row in rows]
    assert [row["meta"]["correct"] for row in read_jsonl("out.jsonl")] == ["user", "exact", "exact"]


def test_judge_grader_requires_and_records_model(run_cli):
    write_jsonl("in.jsonl", [{"question": "Where?", "answer": "Bergen", "answers": ["Oslo"]}])
    assert_cli_error(run_cli("grade in.jsonl -o out.jsonl --grader judge"), "--judge-model")
    run_cli("grade in.jsonl -o out.jsonl --grader judge --backend mock --judge-model big")
    assert [(row["correct"], row["meta"]["correct"]) for row in read_jsonl("out.jsonl")] == [(False, "judge:big")]


@pytest.mark.models
def test_default_grader_accepts_entailment(run_cli):
    rows = [
        {"question": "What was he treated for?", "answer": answer, "answers": ["high blood pressure"]}
        for answer in ("Hypertension", "Asthma")
    ]
    write_jsonl("in.jsonl", rows)
    run_cli("grade in.jsonl -o out.jsonl")
    assert [row["correct"] for row in read_jsonl("out.jsonl")] == [True, False]


def test_changed_gold_answers_trigger_regrading():
    row = grade_row(answer="Oslo", answers=["Bergen"]).to_dict()
    assert Estimator(cluster="exact").score(row | {"answers": ["Oslo"]})[0].correct is True
