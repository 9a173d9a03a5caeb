"""Sentence segmentation. All cases are model-labelled; "|" marks an expected boundary."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from consensus.text.segmentation import find_sentence_spans, split_sentences


@pytest.mark.parametrize(
    "annotated_text",
    [
        "J. K. Rowling was born in 1965.| She lives in the U.K. with her family.",
        "Prof. Lee, Ph.D., joined Acme Inc. in Jan. 2020.| He left.",
        "It weighs approx. 3.5 kg, i.e. very little.| It costs $4.99.",
        "Use a solvent, e.g. Acetone.| Then wait.",
        "See Eq. 4 and pp. 12-14.| Both hold.",
        "It was Smith vs. Jones.| Smith won.",
        "Visit example.com today.| Is it open?| Yes!",
        "It is big.[1]| It is old [2].| **It is red.**| It is tall.",
        'She said "Wait."| Then she left.',
        "The mill, which stands on the left bank of the river, was built for\nAda Cole in 1820.",
        "它很大。|它很旧！|对吗？",
        "他说：“走吧。”|然后走了。",
        "هل هو كبير؟| نعم.",
        "Name: Ada|\nBorn: 1820",
        "It opened in 1932.|\n\nit closed in 1990.",
    ],
)
def test_split_prose(annotated_text):
    assert split_sentences(annotated_text.replace("|", "")) == [part.strip() for part in annotated_text.split("|")]


def test_split_markdown():
    text = "## Steps\n\n1) Boil water.\n10. Add tea\n    and wait.\n* Stir\n> Enjoy it hot.\n\n---\n"
    text += "```py\na.b. C\n\nd\n```\nDone."
    expected = [
        "Steps",
        "Boil water.",
        "Add tea\n    and wait.",
        "Stir",
        "Enjoy it hot.",
        "```py\na.b. C\n\nd\n```",
        "Done.",
    ]
    assert split_sentences(text) == expected


def test_split_long_paragraph():
    assert split_sentences("Dr. Moss built it in 1950. " * 1000) == ["Dr. Moss built it in 1950."] * 1000


@given(st.text("ab1A .!\n\r-*`[]。😀"))
def test_spans_are_ordered_and_disjoint(text):
    boundaries = [boundary for span in find_sentence_spans(text) for boundary in span]
    assert all(a <= b for a, b in pairwise([0, *boundaries, len(text)]))
    assert sum(part.count("A") for part in split_sentences(text)) == text.count("A")
