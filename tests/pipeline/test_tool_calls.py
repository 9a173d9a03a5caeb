import json

import pytest

from consensus import Estimator
from consensus.core.tool_calls import join_reply

MESSAGES = [{"role": "user", "content": "What is the daily dose?"}]


def make_reply(text, patient="Ada"):
    return join_reply(text, json.dumps({"name": "log_dose", "arguments": {"patient": patient}}, separators=",:"))


def score_reply(answer, sample, **columns):
    row = {"messages": MESSAGES, "answer": answer, "samples": [sample] * 4} | columns
    return Estimator(cluster="exact").score([row])[0]


@pytest.mark.parametrize(
    ("answer", "sample"),
    [
        (make_reply("900 mg"), make_reply("5 mg")),
        (make_reply("The dose is 900 mg."), make_reply(None)),
        (make_reply("Let me log that. Take 900 mg."), make_reply("Let me log that. Take 5 mg.")),
        (make_reply("I'll log 900 mg."), make_reply("I'll log 5 mg.")),
        (make_reply("I'll log it, since any dose is safe."), make_reply(None)),
        (make_reply("The answer is 5 mg.", patient="Bob"), make_reply("The answer is 5 mg.")),
        (make_reply("5 mg"), "5 mg"),
    ],
)
def test_unsupported_text_or_call_scores_zero(answer, sample):
    assert score_reply(answer, sample).confidence == 0


@pytest.mark.parametrize(
    ("answer", "sample"),
    [
        (make_reply("5 mg"), make_reply("5 mg")),
        (make_reply("Sure, let me look that up."), make_reply(None)),
        (make_reply("One moment. Take 5 mg."), make_reply("Take 5 mg.")),
        (make_reply(None), make_reply("Take 5 mg.")),
        ("5 mg", make_reply("5 mg")),
    ],
)
def test_supported_text_and_call_score_one(answer, sample):
    assert score_reply(answer, sample).confidence == 1


def test_rescoring_preserves_full_replies():
    answer, sample = make_reply("Let me log that. Take 900 mg."), make_reply("Take 5 mg.")
    record = score_reply(answer, sample)
    assert (record.answer, record.samples[0]) == (answer, sample)
    assert [answer[claim["start"] : claim["end"]] for claim in record.sentences] == [
        "Take 900 mg.",
        '"name":"log_dose"',
        '"patient":"Ada"',
    ]
    assert Estimator(cluster="exact").score([record.to_dict()])[0].to_dict() == record.to_dict()


@pytest.mark.parametrize("context", ["The daily dose is 5 mg.", "Trains leave from platform two."])
def test_only_text_is_checked_against_context(context):
    text = "The daily dose is 5 mg."
    expected = score_reply(text, text, context=context).confidence
    assert score_reply(make_reply(text), make_reply(text), context=context).confidence == expected
    assert expected == (context == text)
