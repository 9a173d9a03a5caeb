import numpy as np
import pytest
from helpers import make_mock_estimator

from consensus import ConsensusError, evaluate
from consensus.data.quality import compute_token_f1

RATINGS = np.random.default_rng(0).integers(1, 6, 200)


@pytest.mark.parametrize(
    ("answer", "gold", "f1"),
    [("The Eiffel Tower!", ["eiffel tower"], 1), ("Jane Austen", ["Dickens", "Austen"], 2 / 3), ("", ["Paris"], 0)],
)
def test_token_f1(answer, gold, f1):
    assert compute_token_f1(answer, gold) == pytest.approx(f1)


def test_graded_quality_requires_no_labels():
    rows = [{"confidence": ratings / 5, "backwards": -ratings, "stars": ratings} for ratings in RATINGS]
    result = evaluate(rows, scores=["backwards"], quality="stars")
    assert result.methods["confidence"]["graded_prr"] == pytest.approx(1)
    assert result.differences["backwards"].estimates["graded_prr"].interval()[1] < -1
    assert result.accuracy == np.mean(RATINGS >= 3)
    assert "graded PRR" in repr(result)
    assert any("from a quality of 3" in note for note in result.notes)


def test_binary_quality_matches_prr():
    rows = [{"confidence": n % 7 / 7, "correct": int(ratings > 2)} for n, ratings in enumerate(RATINGS)]
    figures = evaluate(rows, quality="correct", max_rejection=0.5).methods["confidence"]
    assert figures["graded_prr"] == pytest.approx(figures["prr"])


def test_token_f1_is_read_from_records():
    rows = [
        {"question": "Who?", "answer": answer, "answers": ["Jane Austen"], "samples": samples}
        for answer, samples in (("Jane Austen", ["Jane Austen"] * 2), ("Austen", ["Austen", "Eliot"]), ("X", ["Y"] * 2))
    ]
    assert evaluate(make_mock_estimator().score(rows), quality="token_f1").methods["agreement"][
        "graded_prr"
    ] == pytest.approx(1)
    with pytest.raises(ConsensusError, match="gold answers"):
        evaluate(make_mock_estimator().score(["Who?"]), quality="token_f1")
