import json
from pathlib import Path

import pytest
from helpers import write_jsonl

from consensus.jobs.summary import JobSummary

ANSWERED = {"meta": {}, "confidence": 0.9, "decision": "answer"}
ABSTAINED = {"meta": {}, "confidence": 0.3, "decision": "abstain"}
REFUSED = ABSTAINED | {"confidence": 0.0, "refused": True}


@pytest.mark.parametrize(
    ("last_record", "expected_line"),
    [(ABSTAINED, "Mean confidence 0.50."), (REFUSED, "Mean confidence 0.40; the model refused 1 question.")],
)
def test_summary_distinguishes_abstentions_from_refusals(last_record, expected_line):
    summary = JobSummary(Path("out.jsonl"), 3)
    list(summary.accumulate_statistics(json.dumps(record).encode() for record in (ANSWERED, ABSTAINED, last_record)))
    assert summary.format_lines()[1:] == [expected_line, "The policy answers 1 row (33.3%) and abstains on 2."]


def test_dry_run_mentions_sampling_only_if_rows_need_it(run_cli):
    write_jsonl("in.jsonl", [{"question": "Where?", "answer": "Oslo", "context": "It is in Oslo."}])
    stdout = run_cli("score in.jsonl -o out.jsonl --dry-run --answer-is model").out
    assert stdout.rstrip().endswith("1 row, with 0 requests to a language model.")
