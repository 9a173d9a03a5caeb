import pytest

from consensus.text.polarity import parse_yes_no


@pytest.mark.parametrize(
    ("expected", "texts"),
    [
        (True, ["Yes", "**Yes**, it is", "yes it is", "True.", "Of course!", "It does."]),
        (False, ["No", "**No**", "No\nThe year differs.", "No it is not", "nope", "False: it is Oslo"]),
        (None, ["No one", "Norway", "Yesterday", "Absolutely not", "It is Lima.", "True Grit", ""]),
    ],
)
def test_parse_yes_no(expected, texts):
    assert [text for text in texts if parse_yes_no(text) is not expected] == []
