"""Parsing and comparison of typed values. All cases are model-labelled."""

import subprocess
import sys
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from consensus.text.matching.equivalence import check_equivalence_by_rule
from consensus.text.values import formulas
from consensus.text.values.parsing import parse_value

EQUAL_GROUPS = [
    ("0.125", "1/8", r"\frac18", r"$\dfrac{2}{16}$", "12.5%", "⅛", "1.25e-1"),
    ("3 1/2", "3½", r"3\tfrac{1}{2}", "7/2", "three and a half"),
    ("1,200,000", "1.2 million", "1 200 000", "1.2M", r"1.2 \times 10^6", "120万", "12,00,000"),
    ("-0.5", "−1/2", r"-\frac{1}{2}", r"\frac{-1}{2}", "minus 0.5"),
    ("$1.5bn", "1,500 million dollars", "USD 1.5 billion", "$1500M"),
    ("€12.50", "12.5 euros", "EUR 12.5", "12.50 €"),
    ("$0.75", "75 cents"),
    ("£20", "20 pounds"),
    ("two hundred and five", "205", "٢٠٥", "２０５"),
    ("1.5 km", "1500 m", "1,500 metres", r"1.5\text{ km}"),
    ("90 minutes", "1.5 hours", "5400 seconds"),
    ("100 °C", "212 degrees Fahrenheit", "100 degrees Celsius"),
    ("26.2 miles", "42.2 km"),
    ("36 km/h", "10 m/s"),
    (r"45^\circ", "45 degrees", "45"),
    ("x = 7", "7"),
    ("1/3", "0.333333"),
    ("4 July 1776", "July 4th, 1776", "1776-07-04", "the 4th of July, 1776", "1776年7月4日", "4. Juli 1776"),
    ("25/12/2020", "12/25/2020", "Dec. 25, 2020"),
    ("7:30 pm", "19:30", "7.30 p.m."),
    ("noon", "12 pm"),
    ("(x+1)^2", "x^2 + 2x + 1", "1+2x+x²"),
    (r"\frac{\sqrt{2}}{2}", r"\frac{1}{\sqrt2}", "sqrt(2)/2", "√2/2"),
    (r"2\pi", "2π", "2*pi"),
    ("2^{10}", "1024"),
    ("(1, 2.5)", r"\left(1, \frac{5}{2}\right)"),
    (r"[0, \infty)", "[0, inf)"),
    ("2, 9", "9, 2", "9 and 2", r"\{2, 9\}"),
    ("x > 3", "3 < x"),
    (r"\begin{pmatrix}1 \\ 0.5\end{pmatrix}", r"\begin{pmatrix}1\\ \frac12\end{pmatrix}"),
]
DISTINCT_GROUPS = [
    ("2/7", "7/2", "-2/7", "0.27", "2.7"),
    ("$5 million", "5 euros", "$5", "€5 million", "5%"),
    ("5 kg", "5 g", "5 km", "5 lbs"),
    ("20 °C", "20 °F"),
    ("5 mW", "5 MW"),
    ("3 hours", "3 days", "4 hours"),
    ("0.5%", "50%", "5%"),
    ("1/3", "0.3"),
    ("1e-9", "1e-10"),
    (r"\frac{1}{25!}", r"\frac{1}{26!}", "0"),
    ("4x", "4", "4y", "-4x"),
    ("(2, 7)", "(7, 2)", "[2, 7]", "(2, 7]", "2"),
    ("(1, 2, 3)", "(3, 2, 1)"),
    ("2, 9", "2, 9, 11", "9"),
    (r"x \le 2", "x < 2", r"x \ge 2"),
    ("a - b", "b - a", "a + b"),
    ("3 May 1999", "3 May 1998", "5 March 1999", "2001"),
    ("9 am", "9 pm", "9:15 am"),
    ("3:4", "4:3"),
    ("がく", "かく"),
]


@pytest.mark.parametrize("texts", EQUAL_GROUPS, ids=lambda texts: texts[0])
def test_equal_values_match_across_notations(texts):
    assert [
        text
        for text in texts
        if not check_equivalence_by_rule("", texts[0], text) or not check_equivalence_by_rule("", text, texts[0])
    ] == []


@pytest.mark.parametrize("texts", DISTINCT_GROUPS, ids=lambda texts: texts[0])
def test_distinct_values_do_not_match(texts):
    assert [(a, b) for a in texts for b in texts if a != b and check_equivalence_by_rule("", a, b) is not False] == []


@pytest.mark.parametrize(
    "pair",
    [
        ("World War II", "World War 2"),
        ("May 1945", "1945"),
        ("8 legs", "8 limbs"),
        ("300 BC", "300"),
        ("Zürich", "Zurich"),
    ],
)
def test_undecidable_pair_returns_none(pair):
    assert check_equivalence_by_rule("", *pair) is None


@pytest.mark.parametrize(
    "text", ["C++", "B-52", "R2-D2", "AC/DC", "007", "12 Angry Men", "1914-18", "5 or more", "U2", "Plan B"]
)
def test_parse_value_rejects_non_values(text):
    assert parse_value(text) is None


def test_requested_value_is_extracted_from_sentence():
    question = "How many of the 12 seats are free?"
    assert check_equivalence_by_rule(question, "5", "Of the 12 seats, five are free.")
    assert check_equivalence_by_rule(question, "There are 5 free.", "6 seats are free.") is False
    assert [
        check_equivalence_by_rule(question, "5", text) for text in ("At least 5 are.", "Not 5.", "Row 2 has 5.")
    ] == [None] * 3
    assert check_equivalence_by_rule("When did it open?", "1932", "It opened in 1932.")
    assert check_equivalence_by_rule("Who won?", "Ann won 3 games.", "Bob won 3 games.") is None


@given(st.integers(-(10**9), 10**9), st.integers(1, 999))
def test_fractions_and_grouped_numbers_parse_exactly(numerator, denominator):
    assert (
        parse_value(f"{numerator}/{denominator}").number
        == parse_value(rf"\frac{{{numerator}}}{{{denominator}}}").number
        == Fraction(numerator, denominator)
    )
    assert parse_value(f"{numerator:,}.25").number == Fraction(f"{numerator}.25")


@given(
    st.lists(st.sampled_from([*"0123./:,- $%e", "May", " km", "am", "°F", " million", "½"]), max_size=8).map("".join)
)
def test_comparison_is_symmetric_for_arbitrary_text(text):
    for other in ("12", "3 May 2001", "5 °C", "7:30"):
        assert check_equivalence_by_rule("How many?", text, other) == check_equivalence_by_rule(
            "How many?", other, text
        )


def test_text_is_never_executed(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for text in (code, f"1 + {code}", rf"\frac{{{code}}}{{2}}", f"5 {code}"):
        assert not check_equivalence_by_rule("", text, "2^3")
        assert not formulas.are_formulas_equal(formulas.Formula(text), formulas.Formula("2^3"))
    assert list(tmp_path.iterdir()) == []


def test_simple_answers_import_no_heavy_libraries():
    script = """
import sys
from consensus import Estimator
from consensus.text.values import formula_workers
Estimator(cluster="exact").score({"question": "Q?", "samples": ["Oslo", "3/4", "$5", "1969"], "answers": ["0.75"]})
assert not {"sympy", "pint", "dateparser"} & set(sys.modules) and not formula_workers._idle_workers
"""
    subprocess.run([sys.executable, "-c", script], check=True)
