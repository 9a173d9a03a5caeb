"""Backward compatibility with the files of each format version. The fixtures are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import MOCK_OPTIONS, read_jsonl

from consensus import Estimator, Policy, evaluate
from consensus.data.record_parser import deserialize_record

FIXTURE_DIRECTORY = Path(__file__).with_name("stored")
VERSION_DIRECTORIES = sorted(path.parent for path in FIXTURE_DIRECTORY.glob("*/questions.jsonl"))


def normalize_rows(rows):
    """Drop `meta`, `sentences` and the redefined `context_support`. Round floats, whose sums vary by Python version."""
    rows = [row | {"meta": None, "sentences": None} for row in rows]
    rows = [row | {"confidence_by": row["confidence_by"] | {"context_support": None}} for row in rows]
    return json.loads(json.dumps(rows), parse_float=lambda x: round(float(x), 10))


@pytest.mark.parametrize("directory", VERSION_DIRECTORIES, ids=lambda directory: directory.name)
def test_load_records_and_policies(directory):
    rows = read_jsonl(directory / "records.jsonl")
    assert [deserialize_record(row).to_dict() for row in rows] == rows
    assert normalize_rows(record.to_dict() for record in Estimator(cluster="exact").score(rows)) == normalize_rows(rows)
    for suffix in ("csv", "parquet"):
        assert evaluate(directory / f"records.{suffix}").to_dict()["methods"] == evaluate(rows).to_dict()["methods"]
    decided = Estimator(policy=Policy.load(directory / "policy.json")).score(rows)
    assert [record.confidence_by for record in decided] == [row["confidence_by"] for row in rows]
    assert [record.decision for record in decided] == (directory / "decisions.txt").read_text().split()


@pytest.mark.parametrize("directory", VERSION_DIRECTORIES, ids=lambda directory: directory.name)
def test_resume_stored_journal(run_cli, directory):
    shutil.copytree(directory / "journal", "out.jsonl.journal")
    assert "5 from an earlier run" in run_cli("score", directory / "questions.jsonl", "-o out.jsonl", MOCK_OPTIONS).err
    assert normalize_rows(read_jsonl("out.jsonl")) == normalize_rows(read_jsonl(directory / "records.jsonl"))
    assert len({row["meta"]["versions"]["support"] for row in read_jsonl("out.jsonl")}) == 1


def test_format_3_policy_applies_per_model_thresholds(run_cli):
    """Only the policy format has a version 3."""
    run_cli("score", FIXTURE_DIRECTORY / "3/table.csv", "-o out.jsonl --policy", FIXTURE_DIRECTORY / "3/policy.json")
    assert [row["decision"] for row in read_jsonl("out.jsonl")] == ["answer", "abstain", "answer", "abstain"]
