"""Property tests: reading any file yields valid or failed records, or raises `ConsensusError`."""

import csv
import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from consensus import ConsensusError, evaluate
from consensus.core.config import Settings
from consensus.core.records import FIELDS, decode, encode, is_scored
from consensus.data.cells import parse_bool, parse_list
from consensus.data.columns import INPUT_FIELDS
from consensus.data.readers.files import RowReader
from consensus.data.record_parser import deserialize_record
from consensus.data.score_table_builder import TABLE_FIELDS
from consensus.jobs.dataset import Dataset

KEYS = [*sorted({*INPUT_FIELDS, *FIELDS}), "meta.format", "meta.sampling", "meta.sampling.k", "confidence_by.x"]
KEYS += ["format", "text", "label", "role", "content", "title", "stem", "data", "columns", "paragraphs", "qas"]
KEYS += [
    "eval",
    "plan",
    "doc_id",
    "filtered_resps",
    "json_cells",
    "request",
    "response",
    "message",
    "inputs",
    "outputs",
    "tool_calls",
    "logprob",
    "value",
]
TOKENS = [
    *"\"',;|\t\n\r[]{}():=? 01a-",
    "question",
    "answers",
    "samples",
    "\\ud83d",
    "array(",
    "nan",
    "...",
    "1e999",
    "²",
]
fragments = st.lists(st.sampled_from(TOKENS), max_size=12).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.floats() | st.just(10**400) | fragments,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=6,
)
BASE_ROWS = [
    {},
    {"question": "Who?", "answer": "a", "samples": ["a", "b"], "choices": ["a", "b"]},
    {"id": "1", "question": "Who?", "confidence": 0.5, "correct": True, "confidence_by": {}, "meta": {"format": 2}},
]
rows = st.builds(dict.__or__, st.sampled_from(BASE_ROWS), st.dictionaries(st.sampled_from(KEYS), values, max_size=3))


def check_readers(path):
    with suppress(ConsensusError):
        questions = Dataset(RowReader(path, INPUT_FIELDS, "utf-8"), Settings(answer_is="model"))
        records = list(questions.scan_records(np.ones(len(questions), bool)))
        for (_, row), record in zip(RowReader(path, INPUT_FIELDS, "utf-8"), records, strict=True):
            assert record.error or record.question or is_scored(row.cells)
            assert record.error or not row.error
            serialized = decode(encode(record.to_dict()))
            assert decode(encode(deserialize_record(serialized).to_dict())) == serialized
    with suppress(ConsensusError):
        evaluation = evaluate(path, resamples=0, encoding="utf-8")
        repr(evaluation)  # Formatting the table must not raise.
        row_count = sum(1 for _ in RowReader(path, TABLE_FIELDS, "utf-8"))
        assert evaluation.n + evaluation.unlabelled + evaluation.failed == row_count


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("any")


@given(st.lists(fragments, max_size=5).map("\n".join), st.sampled_from(["csv", "tsv", "txt", "json", "jsonl"]))
def test_read_arbitrary_text(input_directory, text, suffix):
    for header in ("", "question,answers,samples\n"):
        (path := input_directory / f"in.{suffix}").write_text(header + text)
        check_readers(path)


@given(st.lists(rows, min_size=1, max_size=2))
def test_read_arbitrary_rows(input_directory, table):
    (input_directory / "in.jsonl").write_text("\n".join(map(json.dumps, table)))
    (input_directory / "in.json").write_text(json.dumps(table[0], indent=1))
    with (input_directory / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([table[0].keys(), table[0].values()])
    for suffix in ("jsonl", "json", "csv"):
        check_readers(input_directory / f"in.{suffix}")


@given(st.lists(st.text().filter(lambda text: "\0" not in text), min_size=1, max_size=30))
def test_parse_list_round_trips_json_python_and_numpy(texts):
    for serialized in (json.dumps(texts), str(texts), str(np.array(texts)), repr(np.array(texts, object))):
        assert parse_list(serialized, "samples") == texts


@given(st.lists(st.tuples(fragments, fragments), max_size=4), st.sampled_from(",;\t"))
def test_csv_round_trip(input_directory, pairs, delimiter):
    pairs = [(f"Q{question}", f"A{note}") for question, note in pairs]
    with (input_directory / "in.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("question", "id"), *pairs])
    assert [
        tuple(row.cells.values()) for _, row in RowReader(input_directory / "in.csv", INPUT_FIELDS, "utf-8")
    ] == pairs


@pytest.mark.parametrize(
    ("true_text", "false_text"),
    [
        ("Pass", "FAIL"),
        ("WAHR", "FALSCH"),
        ("VRAI", "FAUX"),
        ("1.00", "0.00"),
        ("1,0", "0,0"),
        ("1E+00", "０"),
        ("✔️", "❌"),
    ],
)
def test_parse_bool_accepts_localized_labels(true_text, false_text):
    assert (parse_bool(true_text, "correct"), parse_bool(false_text, "correct")) == (True, False)


@pytest.mark.parametrize("overrides", [{"confidence_by": {"a": []}}, {"sentences": [1, 2]}, {"choice_probs": [1.0]}])
def test_invalid_record_error_includes_location(overrides):
    with pytest.raises(ConsensusError, match="row 2: invalid record"):
        evaluate([BASE_ROWS[-1], BASE_ROWS[-1] | overrides])
