import numpy as np
import pytest

from consensus import evaluate


def get_matrix(evaluation):
    [cutoff] = evaluation.cutoffs.values()
    return cutoff.shown_correct, cutoff.shown_incorrect, cutoff.withheld_correct, cutoff.withheld_incorrect


@pytest.mark.parametrize(("scale", "lower_is_surer"), [(1, False), (1, True), (300, False), (-7, True)])
@pytest.mark.parametrize("decimals", [1, 3, 15])
def test_printed_threshold_reproduces_confusion_matrix(scale, lower_is_surer, decimals):
    generator = np.random.default_rng(decimals)
    probabilities = generator.random(400).round(decimals)
    correct = generator.random(400) < probabilities
    scores = ((1 - probabilities if lower_is_surer else probabilities) * abs(scale) + min(scale, 0)).round(decimals)
    evaluation = evaluate(
        confidence={"score": scores}, correct=correct, lower_is_surer=["score"] * lower_is_surer, resamples=0
    )
    [cutoff] = evaluation.cutoffs.values()
    shown = scores <= cutoff.threshold if lower_is_surer else scores >= cutoff.threshold
    assert get_matrix(evaluation) == tuple((a & b).sum() for a in (shown, ~shown) for b in (correct, ~correct))
    assert shown.mean() == evaluation.methods["score"]["coverage_at_risk"]
    assert f"{'most' if lower_is_surer else 'least'} {cutoff.threshold}," in evaluation.recommendation


@pytest.mark.parametrize(
    ("correct", "risk", "expected_text", "expected_matrix"),
    [
        ([1, 1, 0, 1], 0.1, "at least 0.479,", (2, 0, 1, 1)),
        ([1, 1, 0, 1], 0.25, "no screening", (2, 0, 1, 1)),
        ([0, 1, 1, 0], 0.1, "no cut-off", (2, 1, 0, 1)),
        ([1, 1, 1, 1], 0.1, "no screening", (4, 0, 0, 0)),
    ],
)
def test_cutoff_falls_back_to_balanced_accuracy(correct, risk, expected_text, expected_matrix):
    evaluation = evaluate(confidence=[0.9, 0.4799, 0.475, 0.1], correct=correct, risk=risk, resamples=0)
    assert expected_text in evaluation.recommendation
    assert get_matrix(evaluation) == expected_matrix


def test_refused_and_unscored_rows_are_withheld():
    cases = [(0.9, True, False), (0.2, False, False), (0.0, False, True), (None, True, False), (0.95, None, False)]
    record = {"id": "", "question": "Who?", "confidence_by": {}, "meta": {"format": 2}}
    rows = [record | dict(zip(("confidence", "correct", "refused"), case, strict=True)) for case in cases]
    evaluation = evaluate(rows, resamples=0)
    assert get_matrix(evaluation) == (1, 0, 1, 2)
    assert "withheld  1      2" in evaluation.table(full=True)
    assert evaluation.to_dict()["cutoffs"]["the input"]["withheld_incorrect"] == 2
