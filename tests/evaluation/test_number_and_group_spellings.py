import unicodedata

import pytest
from helpers import assert_cli_error, read_jsonl, write_jsonl
from msgspec.structs import replace

from consensus import ConsensusError, calibrate, evaluate, monitor
from consensus.core.errors import RowError
from consensus.data.cells import parse_float
from consensus.data.score_loader import ScoreLoader

NFC = "café"
NFD = unicodedata.normalize("NFD", NFC)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0,125", 0.125),
        ("1,2", 1.2),
        ("1,2000", 1.2),
        ("1200,500", 1200.5),
        ("1.200", 1.2),
        ("12,5%", 0.125),
        ("1,200.5", 1200.5),
        ("1.200,5", 1200.5),
        ("1\u00a0200,500", 1200.5),
        ("-1,200,000", -1_200_000),
        ("1.200.000", 1_200_000),
    ],
)
def test_unambiguous_numbers_are_parsed(text, expected):
    assert parse_float(text, "length") == expected


@pytest.mark.parametrize("text", ["1,200", "-12,345", " 999,000 ", "1,200%"])
def test_an_ambiguous_comma_is_rejected_with_the_cause(text):
    with pytest.raises(RowError, match="thousands separator or a decimal mark"):
        parse_float(text, "length")


@pytest.mark.parametrize(
    ("other_value", "expected"), [("0,5", 1.2), ("3,1416", 1.2), ("950.5", 1200), ("2,000,000", 1200)]
)
def test_the_column_resolves_an_ambiguous_comma(other_value, expected):
    rows = [{"length": "1,200"}, {"length": other_value}]
    assert ScoreLoader(scores=["length"]).load_table(rows).scores["length"][0] == expected


@pytest.mark.parametrize("values", [["950", "1,200"], ["950,5", "1.200"], ["0.5", "1,200", "0,5"]])
def test_an_ambiguous_column_is_rejected_with_the_row(values):
    with pytest.raises(ConsensusError, match=r"row 2: length is '1[,.]200'.*write 1200 or 1\.200"):
        evaluate([{"length": value, "correct": 1} for value in values], scores="length")


def test_a_probability_has_no_thousands_separator():
    outcomes = ScoreLoader().load_table([{"confidence": "1,000", "correct": "1,000"}])
    assert (outcomes.scores["confidence"][0], outcomes.correct[0]) == (1, 1)


def test_grouping_by_an_ambiguous_column_is_rejected(run_cli):
    write_jsonl("in.jsonl", [{"confidence": 0.5, "correct": n % 2, "length": f"{n * 100:,}"} for n in range(20)])
    assert_cli_error(run_cli("evaluate in.jsonl --by length"), "'1,000'", "thousands separator")


def make_rows(*topics):
    return [{"confidence": 0.9, "correct": n % 4 > 0, NFD: topic} for topic in topics for n in range(20)]


def test_nfc_and_nfd_are_one_group_and_one_header():
    rows = make_rows(NFC, NFD)
    assert {name: part.n for name, part in evaluate(rows, by=NFC).groups[NFC].items()} == {NFC: 40}
    assert list(calibrate(rows, by=NFC, max_risk={NFD: 0.5}).groups) == [NFC]


def test_a_stored_policy_with_an_nfd_group_applies_to_both_spellings(run_cli):
    policy = calibrate(make_rows(NFC), by=NFC, max_risk={NFC: 0.6})
    rule = replace(policy.rule, max_risk_by={NFD: 0.6})
    policy = replace(policy, format=2, sources={}, groups={NFD: policy.groups[NFC]}, rule=rule)
    policy.save("policy.json")
    write_jsonl("in.jsonl", make_rows(NFC, NFD))
    run_cli("score in.jsonl -o out.jsonl --policy policy.json")
    assert {row["decision"] for row in read_jsonl("out.jsonl")} == {"answer"}
    assert monitor(make_rows(NFC, NFD), policy).slices[0].coverage == 1
