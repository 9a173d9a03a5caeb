"""Round trips of records through data frames and each pandas output format."""

import pandas as pd
import pytest
from helpers import MOCK_OPTIONS, read_jsonl, write_jsonl

from consensus import Estimator, evaluate, to_frame

ROWS = [
    *({"id": f"q{n}", "question": f"What is item {n}?", "answers": [f"Thing{n}", "it's"]} for n in range(30)),
    {"id": "mc", "question": "Which?", "choices": ["oak", "elm"], "answers": ["oak"]},
    {"id": "own", "question": "'Tis what?", "context": "It rained. It poured.", "answer": "It rained. It snowed."},
    {"id": "bad", "question": "Alone?", "samples": ["one"]},
]
LOADERS = {
    "to_frame": lambda: to_frame(read_jsonl("scored.jsonl")),
    "read_json": lambda: pd.read_json("scored.jsonl", lines=True),
    "json_normalize": lambda: pd.json_normalize(read_jsonl("scored.jsonl")),
    "read_csv": lambda: pd.read_csv("scored.csv"),
    "read_parquet": lambda: pd.read_parquet("scored.parquet"),
}
WRITERS = {
    "back.csv": pd.DataFrame.to_csv,
    "back.jsonl": lambda frame, name: frame.to_json(name, orient="records", lines=True),
    "back.json": pd.DataFrame.to_json,
    "back.parquet": pd.DataFrame.to_parquet,
    "back.xlsx": pd.DataFrame.to_excel,
}


@pytest.fixture
def scored(run_cli):
    write_jsonl("in.jsonl", ROWS)
    for suffix in ("jsonl", "csv", "parquet"):
        run_cli("score in.jsonl --cluster exact -o", f"scored.{suffix}", MOCK_OPTIONS)
    return read_jsonl("scored.jsonl")


def select_compared_fields(rows):
    names = ("id", "question", "answer", "answers", "samples", "clusters", "correct", "refused")
    return [[*map(row.get, names), round(row["confidence"] or 0, 6), row["meta"].get("answer")] for row in rows]


@pytest.mark.parametrize("load", LOADERS)
def test_records_round_trip_through_pandas(run_cli, scored, load):
    frame, expected = LOADERS[load](), evaluate(scored, resamples=0).methods["agreement"]["auroc"]
    assert select_compared_fields(
        record.to_dict() for record in Estimator(cluster="exact").score(frame)
    ) == select_compared_fields(scored)
    for name, save in WRITERS.items():
        save(frame, name)
        assert evaluate(name, resamples=0).methods["agreement"]["auroc"] == pytest.approx(expected), name
        run_cli("score", name, "-o again.jsonl --overwrite --cluster exact")
        assert select_compared_fields(read_jsonl("again.jsonl")) == select_compared_fields(scored), name


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_to_frame_creates_column_per_score(scored, library):
    frame = to_frame(scored, library)
    assert list(frame["confidence_by.agreement"])[:30] == [row["confidence_by"]["agreement"] for row in scored[:30]]
    assert evaluate(frame, resamples=0).to_dict()["methods"] == evaluate(scored, resamples=0).to_dict()["methods"]
