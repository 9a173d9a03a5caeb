import csv

import pytest
import typer

from consensus.cli.output import print_record
from consensus.core.config import Settings
from consensus.core.records import FORMAT, Record, encode
from consensus.data.writers import get_writer
from consensus.jobs.review_queue import ReviewQueue

ANSWER = "It is open. Entry costs 9 euros on Monday."


def build_record(spans, answer=ANSWER):
    claims = [
        {"text": answer[:11], "start": 0, "end": 11, "confidence": 0.9},
        {"text": answer[12:], "start": 12, "end": len(answer), "confidence": 0.1, "spans": spans},
    ]
    return Record(id="a", question="When?", answer=answer, confidence=0.1, sentences=claims, meta={"format": FORMAT})


def test_ask_quotes_spans_without_color(capsys):
    print_record(build_record([[24, 31], [35, 41]]))
    assert (
        '  0.90  It is open.\n! 0.10  Entry costs 9 euros on Monday.\n        unsupported: "9 euros", "Monday"\n'
        in capsys.readouterr().out
    )


def test_ask_underlines_spans_and_strips_control_characters(monkeypatch):
    lines = []
    monkeypatch.setattr(typer, "echo", lines.append)
    print_record(build_record([[24, 31]], ANSWER.replace("9 ", "9\x1b")))
    [claim_line] = [line for line in lines if "Entry" in line and not line.startswith("Answer")]
    assert typer.style("9 euros", underline=True) in claim_line
    assert claim_line.count("\x1b[4m") == 1


def test_ask_shows_spans_of_single_claim(capsys):
    record = build_record([[24, 31]])
    del record.sentences[0]
    print_record(record)
    assert 'unsupported: "9 euros"' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("output_name", "spans", "expected"),
    [
        *(
            (name, [[24, 31], [35, 41]], "Entry costs [[9 euros]] on [[Monday]].")
            for name in ("out.jsonl", "out.csv", "out.parquet")
        ),
        ("out.jsonl", [[26, 31], [24, 28]], "Entry costs [[9 euros]] on Monday."),
        ("out.jsonl", [[6, 17], [35, 99]], "[[Entry]] costs 9 euros on [[Monday.]]"),
        ("out.jsonl", [], "Entry costs 9 euros on Monday."),
    ],
)
def test_review_queue_brackets_spans(tmp_path, output_name, spans, expected):
    output_path, queue_path = tmp_path / output_name, tmp_path / "queue.csv"
    get_writer(output_path)(output_path, lambda: iter([encode(build_record(spans).to_dict()) + b"\n"]))
    ReviewQueue(queue_path, output_path, Settings(), audit=1).write_csv()
    [row] = csv.DictReader(queue_path.read_text("utf-8-sig").splitlines())
    assert row["doubtful_claim"] == expected
