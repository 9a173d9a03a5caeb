import pytest
from hypothesis import given
from hypothesis import strategies as st

from consensus import parse_confidence


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Oslo\nProbability: 0.35", 0.35),
        ("**Confidence**: 72.5 %", 0.725),
        ("confidence = 60/100", 0.6),
        ("Certainty: 7 out of 10", 0.7),
        ("Confidence (0-10): 7", 0.7),
        ("Confidence: 60 to 70%", 0.65),
        ("Probability: 0,25", 0.25),
        ("Confidence: 45", 0.45),
        ("Guess: 1815\nProbability: 1", 1.0),
        ('{"guess": "12%", "probability": "0.3"}', 0.3),
        ("Oslo\n\n.4", 0.4),
        ("0.25\n0.9", 0.9),
        ("Oslo, 0.65\nNote that a probability of 1.0 would be too high.", 0.65),
        ("I am 70% sure that it opened in 1869.", 0.7),
        ("The probability that my guess is correct is about 0.55.", 0.55),
        ("<think>Confidence: 10%</think>Probability: 0.9\nProbability: 0.2", 0.9),
        ("Confidence: 7", None),
        ("Probability: 1815", None),
        ("Probability: 120%", None),
        ("Probability: -0.5", None),
        ("Probability: high", None),
        ("Guess: 0.25", None),
        ("Answer:\n0.25", None),
        ("80", 0.8),
        ("<answer>12</answer> <confidence>65</confidence>", 0.65),
        (" 80%.", 0.8),
        ("1815", None),
        ("7", None),
        ("Answer: 80%", None),
        ("Answer: the probability is 0.25", None),
        ("Answer: a 95% confidence interval", None),
        ("Answer: the likelihood 0.2 is least\nConfidence: 70%", 0.7),
        ("The probability 0.5 holds for each toss.\nAnswer: 0.25\n**Confidence:** 0.9", 0.9),
        ("Answer: 30%, and I am 90% sure.", 0.9),
        ("Probability: <a number from 0 to 1>", None),
    ],
)
def test_parse_confidence(reply, expected):
    assert parse_confidence(reply) == (expected if expected is None else pytest.approx(expected))


@given(st.integers(0, 100), st.integers(0, 3000))
def test_number_in_guess_is_ignored(percent, guess):
    for confidence_text in (f"{percent}%", f"{percent / 100}", f"{percent}/100"):
        assert parse_confidence(f"Guess: {guess}\nConfidence: {confidence_text}") == pytest.approx(percent / 100)


@given(st.text("0123456789.,%/- \n:Probabilty"))
def test_result_is_probability_or_none(reply):
    value = parse_confidence(f"Probability: {reply}")
    assert value is None or 0 <= value <= 1
