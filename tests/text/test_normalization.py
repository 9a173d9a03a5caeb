import pytest

from consensus.text.matching.equivalence import check_equivalence_by_rule, compute_answer_key


@pytest.mark.parametrize(
    "texts",
    [
        ("Oslo", " oslo. ", "**Oslo**", '"Oslo."', "OSLO!"),
        ("2,500", "2500", "2500.", "2500.0"),
        ("0.5", ".5", "1/2"),
        ("twenty-one", "21"),
        ("the Nile", "Nile"),
        ("−3", "-3"),
    ],
)
def test_answer_key_ignores_formatting(texts):
    assert len({compute_answer_key(text) for text in texts}) == 1


@pytest.mark.parametrize(
    "pair",
    [
        *[("2.5", "25"), ("-7", "7"), ("F", "F#"), ("Plan A", "Plan"), ("A", ""), ("007", "7"), ("5 mW", "5 MW")],
        *[
            ("5!", "5"),
            ("x²", "x2"),
            ("1,5", "15"),
            ("A minor", "minor"),
            ("12345678901234567890", "12345678901234567891"),
        ],
    ],
)
def test_answer_key_preserves_semantic_differences(pair):
    assert compute_answer_key(pair[0]) != compute_answer_key(pair[1])


def test_rules_reject_distinct_answers():
    pairs = [("Apollo 11", "Apollo 12"), ("Louis XIV", "Louis XVI"), ("C", "C++"), ("", ""), ("", "Oslo")]
    assert [check_equivalence_by_rule("", *pair) for pair in pairs] == [False] * 5
