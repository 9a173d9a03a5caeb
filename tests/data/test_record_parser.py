import pandas as pd
import polars as pl
import pytest

from consensus import ConsensusError
from consensus.core.config import Settings
from consensus.data.cells import TableRow
from consensus.data.record_parser import parse_records


def parse_row(row, **options):
    [record] = parse_records([type(row)({"question": "Q?"} | row)], Settings.from_options(**options))
    return record


@pytest.mark.parametrize(
    ("row", "gold"),
    [
        (
            {"answer": {"value": "Oslo", "aliases": ["Christiania", "Oslo"], "normalized_value": "oslo"}},
            ["Oslo", "Christiania"],
        ),
        ({"answer": "She has 9 * 2 = <<9*2=18>>18.\n#### 18"}, ["18"]),
        ({"answer": 2, "choices": ["8", "2", "24"]}, ["24"]),
        ({"answer": "B", "choices": "oak | elm"}, ["elm"]),
        ({"answer": "1", "choices": {"text": ["oak", "elm"], "label": ["A", "B"]}}, ["elm"]),
        ({"answer": {"text": [], "answer_start": []}}, []),
        ({"answer": "['Oslo', 'Christiania']"}, ["Oslo", "Christiania"]),
        (TableRow(answer="Oslo; Christiania"), ["Oslo", "Christiania"]),
        ({"answer": "Moby-Dick; or, The Whale"}, ["Moby-Dick; or, The Whale"]),
        ({"answer": "[red, green]"}, ["[red, green]"]),
        ({"answer": [{"text": "Oslo", "answer_start": 3}, {"text": "Oslo", "answer_start": 9}]}, ["Oslo"]),
        ({"answer": "Oslo, Norway"}, ["Oslo, Norway"]),
        ({"answer": 1869.0}, ["1869"]),
        ({"answer": " "}, None),
    ],
)
def test_parse_gold_answer_layouts(row, gold):
    record = parse_row(row, answer_is="gold")
    assert (record.answers, record.answer, record.error) == (gold, None, None)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answers": "2", "choices": ["8", "2", "24"]}, "ambiguous"),
        ({"answers": "A", "choices": ["B", "A", "O"]}, "ambiguous"),
        ({"answers": 3, "choices": ["a", "b", "c"]}, "not one of the choices"),
        ({"question": " "}, "no question"),
        ({"question": "x" * 1_000_001}, "limit"),
        ({"samples": ["alone"]}, "from 2 to"),
        ({"samples": ["a", "b"], "sample_logprobs": [[-1]]}, "one list for each"),
        ({"answer": "a", "correct": 1, "answer_logprobs": [0.9]}, "at most 0"),
        ({"correct": "maybe"}, "yes/no"),
        ({"messages": [{"role": "user"}]}, "role and text"),
    ],
)
def test_invalid_row_error_message(row, message):
    assert message in parse_row(row).error


def test_ambiguous_answer_column_requires_answer_is():
    with pytest.raises(ConsensusError, match="--answer-is"):
        parse_row({"answer": "Oslo"})
    assert parse_row({"answer": "Oslo"}, answer_is="model").answer == "Oslo"


def test_unmapped_columns_are_preserved():
    stored = parse_row(
        {"Topic": "trees", "confidence": 0.3, "input_confidence": 0.4, "meta": "x", "extra": 1}
    ).to_dict()
    expected = {"Topic": "trees", "input_input_confidence": 0.3, "input_confidence": 0.4, "input_meta": "x", "extra": 1}
    assert expected.items() <= stored.items()


def test_default_ids_depend_only_on_question():
    plain = parse_records(["A?", "B?", "A?"], Settings())
    with_answers = parse_records([{"Question ": text, "answers": ["x"]} for text in ("A?", "B?", "A?")], Settings())
    assert [record.id for record in plain] == [record.id for record in with_answers]
    assert len({record.id for record in plain}) == 3


def test_duplicate_ids_are_rejected():
    with pytest.raises(ConsensusError, match="repeat: 7"):
        parse_records([{"id": 7, "question": "A?"}, {"id": "7", "question": "B?"}], Settings())


@pytest.mark.parametrize("library", [pd, pl])
def test_parse_data_frame(library):
    frame = library.DataFrame({"question": ["A?", "B?"], "answers": [["x", "y"], None], "context": [None, "c"]})
    assert [(r.answers, r.context) for r in parse_records(frame, Settings())] == [(["x", "y"], None), (None, "c")]


def test_question_unicode_is_normalized():
    assert parse_row({"question": "Who\xa0is E\u0301mile?"}) == parse_row({"question": "Who is Émile?"})
