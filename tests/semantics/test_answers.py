"""Clustering, scoring, voting and grading use the same extracted text of each reply."""

import pytest

from consensus import Estimator
from consensus.data.gold_answers import parse_gold_answers

TRUNCATED_REPLY = "<think>It could be Oslo, or"


def score_samples(samples, kind=None, **row):
    [record] = Estimator(cluster="exact", kind=kind).score({"question": "How far is it?", "samples": samples} | row)
    assert record.error is None
    return record


def test_empty_replies_form_singleton_clusters():
    record = score_samples([TRUNCATED_REPLY, TRUNCATED_REPLY, "Oslo", None])
    assert (record.clusters, record.answer, record.confidence_by["agreement"]) == ([0, 1, 2, 3], "Oslo", 0.25)
    assert record.confidence == pytest.approx(0.25 ** (1 / 3) * ((1 / 4 + 1 / 16) / 2) ** (2 / 3))


@pytest.mark.parametrize("answers", [[], ["Oslo"]])
def test_empty_answer_is_incorrect_with_zero_confidence(answers):
    record = score_samples([TRUNCATED_REPLY] * 3, answer=TRUNCATED_REPLY, answers=answers)
    assert (record.confidence, record.correct, record.answer_cluster) == (0, False, None)


def test_shared_boilerplate_does_not_merge_samples():
    samples = [f"It is {number} km.\n\nI hope this helps!" for number in (5, 6, 7)]
    assert score_samples(samples, "reasoning").clusters == [0, 1, 2]


def test_equal_values_have_full_confidence():
    assert score_samples([r"\boxed{\frac{3}{4}}", "The answer is 0.75", "<answer>75%</answer>"]).confidence == 1


def test_unitless_number_does_not_merge_units():
    assert score_samples(["3", "3 hours", "3 minutes", "180 seconds"]).clusters == [0, 0, 1, 1]


@pytest.mark.parametrize(("gold", "is_correct"), [("40", True), ("40 miles", True), ("40 km", False)])
def test_vote_is_graded_with_unit(gold, is_correct):
    record = score_samples(["The answer is 40 miles."] * 2, "reasoning", answers=[gold])
    assert (record.vote, record.vote_correct, record.correct) == ("40", is_correct, is_correct)


@pytest.mark.parametrize(
    "choices",
    [
        {"text": ["near", "far", "N/A"], "label": ["1", "2", "3"]},
        {"1": "near", "2": "far", "3": "N/A", "4": None},
        [{"label": label, "text": text} for label, text in zip("123", ["near", "far", "N/A"], strict=True)],
    ],
)
def test_custom_choice_labels(choices):
    record = score_samples(["2", "**(2)**", "B", "3", "I don't know"], choices=choices, answers="2")
    assert (record.answers, record.clusters, record.correct) == (["far"], [0, 0, 0, 1, 2], True)
    assert Estimator(cluster="exact").score(record.to_dict()) == [record]


def test_choices_are_case_sensitive():
    assert score_samples(["Aa", "AA", "A"], choices=["Aa", "AA", "aa"]).clusters == [0, 1, 0]


@pytest.mark.parametrize(
    ("cell", "golds"),
    [
        ("['a b' 'c'\n \"d's\"]", ["a b", "c", "d's"]),
        ("[1, 4]", ["[1, 4]"]),
        (r"[0, \infty)", [r"[0, \infty)"]),
        ("[Oslo, Rome]", ["Oslo", "Rome"]),
    ],
)
def test_gold_cell_parses_lists_and_intervals(cell, golds):
    assert parse_gold_answers(cell, None) == golds


@pytest.mark.parametrize(
    ("logprobs", "expected"),
    [
        ({"content": [{"token": "a", "logprob": -0.5, "top_logprobs": []}]}, [-0.5]),
        ({"token_logprobs": [None, -0.5]}, [-0.5]),
        ([-0.5, -9999.0], []),
    ],
)
def test_server_logprob_formats(logprobs, expected):
    record = score_samples(["a", "b"], answer="a", answer_logprobs=logprobs, sample_logprobs=[logprobs, None])
    assert (record.answer_logprobs, record.sample_logprobs) == (expected, [expected, []])
