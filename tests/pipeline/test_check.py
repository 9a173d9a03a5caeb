import pytest
from helpers import StubEntailmentJudge, make_mock_estimator

from consensus import ConsensusError, Estimator

PASSAGES = ["Return postage is free.", "Items may be returned within 14 days."]
QUESTION = "Can I return a lamp?"


@pytest.mark.parametrize("options", [{}, {"answer_is": "gold", "column": {"question": "Prompt"}}])
def test_check_equals_score_of_a_model_answer(options):
    row = {"answer": PASSAGES[0], "context": PASSAGES, "question": QUESTION}
    [expected] = Estimator(cluster=StubEntailmentJudge(), answer_is="model").score(row)
    assert Estimator(cluster=StubEntailmentJudge(), **options).check(**row) == expected
    assert expected.meta["confidence_from"] == "context_support"


def test_check_needs_no_question_with_a_context():
    estimator = Estimator(cluster=StubEntailmentJudge())
    record = estimator.check("Return postage is free. It costs nothing.", PASSAGES)
    assert (record.error, record.samples, list(record.confidence_by)) == (None, None, ["context_support"])
    assert [claim["text"] for claim in record.sentences] == ["Return postage is free.", "It costs nothing."]
    assert estimator.check("", PASSAGES).refused


def test_check_samples_the_model_without_a_context():
    record = make_mock_estimator(k=3).check("Oslo", question="What is the capital of Norway?")
    assert (record.answer, len(record.samples), record.answers) == ("Oslo", 3, None)


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ({"answer": None, "question": QUESTION}, "answer must be"),
        ({"answer": "Yes."}, "question is required"),
        ({"answer": "Yes.", "question": QUESTION}, "model that gave it"),
    ],
)
def test_check_rejects_missing_inputs(arguments, expected_text):
    with pytest.raises(ConsensusError, match=expected_text):
        Estimator(cluster="exact").check(**arguments)
