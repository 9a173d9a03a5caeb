import gzip
import io
import json
import tracemalloc
from pathlib import Path

import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from helpers import MOCK_OPTIONS, assert_cli_error, read_jsonl, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from consensus.core.records import FIELDS, Record, encode
from consensus.data.columns import INPUT_FIELDS
from consensus.data.readers.files import RowReader
from consensus.data.writers import get_writer

ROWS = [
    {"id": "007", "question": "Who wrote “Nana”, in 1880?", "answers": ["Émile Zola", "Zola"]},
    {"id": "NA", "question": "What is 6 - 10?", "answers": ["-4"]},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'id,question,answers\n007,"Who wrote “Nana”, in 1880?",Émile Zola|Zola\nNA,What is 6 - 10?,-4\n'
GRID = [["id", "question", "answers"], *([row["id"], row["question"], "|".join(row["answers"])] for row in ROWS)]


def build_delimited_text(delimiter):
    return "".join(delimiter.join(row) + "\r\n" for row in GRID)


def build_workbook():
    stream = io.BytesIO()
    with xlsxwriter.Workbook(stream) as book:
        book.add_worksheet("Notes").write(0, 0, "See the next sheet")
        book.add_worksheet("Glossary").write_row(0, 0, ["column", "meaning"])
        book.worksheets()[-1].write_row(1, 0, ["question", "what is asked"])
        book.worksheets()[-1].write_row(2, 0, ["answers", "the gold"])
        (hidden_sheet := book.add_worksheet("Old")).write_column(0, 0, ["question", "Who?"])
        hidden_sheet.hide()
        sheet = book.add_worksheet()
        for row_index, row in enumerate([["Our quiz"], [], *GRID]):
            sheet.write_row(row_index, 1, [-4 if cell == "-4" else cell for cell in row])
    return stream.getvalue()


def build_parquet():
    stream = io.BytesIO()
    pl.DataFrame(ROWS).write_parquet(stream)
    return stream.getvalue()


FILE_CONTENTS = {
    "bom.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "by_column.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}).encode(),
    **{f"{way}.json": pd.DataFrame(ROWS).to_json(orient=way).encode() for way in ("columns", "index", "split")},
    "table.json": pd.DataFrame(ROWS).to_json(orient="table", index=False, indent=1).encode(),
    "arrays.csv": pd.read_parquet(io.BytesIO(build_parquet())).to_csv(index=False).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "unmarked.csv": CSV.encode("utf-16-le"),
    "fenced.csv": f"```csv\n{CSV}```\n".encode(),
    "fenced.jsonl": f"```json\n{JSONL}```\n".encode(),
    "plain.csv": CSV.encode(),
    "windows.CSV": CSV.encode("cp1252"),
    "mac.csv": CSV.replace("\n", "\r").encode(),
    "semicolons.csv": f"sep=;\r\n{build_delimited_text(';')};;\r\n".encode("utf-8-sig"),
    "title.csv": f"Our quiz, January\n\n{CSV}\n,,\n".encode(),
    "headers.csv": CSV.replace("id,question,answers", " ID, Question ,ANSWERS,").encode(),
    "lists.csv": CSV.replace("Émile Zola|Zola", "\"['Émile Zola', 'Zola']\"").encode(),
    "unicode.txt": build_delimited_text("\t").encode("utf-16"),
    "zipped.tsv.gz": gzip.compress(build_delimited_text("\t").encode()),
    "book.xlsx": build_workbook(),
    "table.parquet": build_parquet(),
}


@pytest.mark.parametrize("name", FILE_CONTENTS)
def test_all_input_formats_give_same_records(run_cli, name):
    write_jsonl("clean.jsonl", ROWS)
    Path(name).write_bytes(FILE_CONTENTS[name])
    run_cli("score clean.jsonl -o expected.jsonl", MOCK_OPTIONS)
    assert run_cli("score", name, "-o out.jsonl", MOCK_OPTIONS).status == 0
    assert read_jsonl("out.jsonl") == read_jsonl("expected.jsonl")


@pytest.mark.parametrize(
    "text",
    [
        JSONL,
        CSV,
        "".join(row["question"] + "\n\n" for row in ROWS),
        "Question\n" + "\n".join(row["question"] for row in ROWS),
    ],
)
def test_read_standard_input(run_cli, monkeypatch, text):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    run_cli("score - -o out.jsonl", MOCK_OPTIONS)
    assert [row["question"] for row in read_jsonl("out.jsonl")] == [row["question"] for row in ROWS]


@pytest.mark.parametrize(
    ("encoding", "question"),
    [
        ("cp1252", "Who wrote ‘The Rake’s Progress’?"),
        ("cp1252", "Wie groß ist Köln?"),
        ("cp1251", "Какой город является столицей Франции?"),
        ("gbk", "法国的首都是哪座城市？"),
        ("cp932", "フランスの首都はどこですか？"),
    ],
)
def test_encoding_is_detected_and_logged(run_cli, encoding, question):
    Path("in.csv").write_bytes(f"question\r\n{question}\r\n".encode(encoding))
    assert "reading in.csv as " in run_cli("score in.csv -o out.jsonl", MOCK_OPTIONS).err
    assert read_jsonl("out.jsonl")[0]["question"] == question


def test_encoding_option_overrides_detection(run_cli):
    Path("in.csv").write_bytes("question,confidence,correct\nCafé?,0.5,1\nThé?,0.2,0\n".encode("mac-roman"))
    run_cli("score in.csv -o out.jsonl --encoding mac-roman", MOCK_OPTIONS)
    assert read_jsonl("out.jsonl")[0]["question"] == "Café?"
    assert "Café?" in run_cli("evaluate in.csv --by question --encoding mac-roman").out
    assert_cli_error(run_cli("evaluate in.csv --encoding utf-8"), "--encoding")
    assert_cli_error(run_cli("evaluate in.csv --encoding klingon"), "klingon")


def test_read_directory_with_column_mapping(run_cli):
    Path("in").mkdir()
    Path("in/a.csv").write_text("Prompt\nOne?\n")
    Path("in/b.jsonl").write_text('{"prompt": "Two?"}\n{broken\n')
    Path("in/~$a.csv").write_text("a lock file")
    run_cli("score in -o out.jsonl --column question=Prompt", MOCK_OPTIONS)
    rows = read_jsonl("out.jsonl")
    assert [row["question"] for row in rows] == ["One?", "Two?", ""]
    assert rows[2]["error"].startswith("b.jsonl line 2: invalid JSON")
    assert_cli_error(run_cli("score in -o in/out.jsonl", MOCK_OPTIONS), "outside the input")


@pytest.mark.parametrize(
    ("name", "content", "expected_substrings"),
    [
        ("a.csv", b"prompt,gold\nOne?,x\n", ["'prompt'", "--column question="]),
        ("a.csv", b'question\n"One?\nTwo?\nThree?\n', ["line 2", "quote"]),
        ("a.csv", b"question,Question\na,b\n", ["2 columns"]),
        ("a.csv", bytes(range(32)) * 9, ["not text"]),
        ("a.xlsx", b"question\nOne?\n", ["not a .xlsx"]),
        ("a.json", b'[{"question": "One?"},', ["cannot read"]),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], ["cannot read"]),
        ("a.jsonl", b"\n", ["no rows"]),
        ("a.jsonl", b'{"id": 1, "question": "a"}\n{"id": 1, "question": "b"}\n', ["repeat: 1"]),
    ],
)
def test_invalid_file_fails_without_output(run_cli, name, content, expected_substrings):
    Path(name).write_bytes(content)
    assert_cli_error(run_cli("score", name, "-o out.jsonl", MOCK_OPTIONS), *expected_substrings)
    assert [path.name for path in Path().iterdir()] == [name]


texts = st.one_of(
    st.sampled_from(["", "-4", "=1+1", "'", " a", "7", "true", "null", "[1]", "a\r\nb", "NA"]), st.text(max_size=6)
)
values = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False, allow_infinity=False), texts),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)
records = st.builds(
    Record,
    id=texts,
    question=texts,
    answer=st.none() | texts,
    answers=st.none() | st.lists(texts, max_size=2),
    confidence=st.none() | st.floats(0, 1),
    confidence_by=st.dictionaries(st.sampled_from(["agreement", "p_true"]), st.none() | st.floats(0, 1)),
    correct=st.none() | st.booleans(),
    extra=st.fixed_dictionaries({"note": values, "=sum": values}),
    meta=st.just({"format": 1}),
)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@given(st.lists(records, min_size=1, max_size=3))
def test_output_formats_round_trip(tmp_path_factory, suffix, original_records):
    path = tmp_path_factory.getbasetemp() / f"records.{suffix}"
    get_writer(path)(path, lambda: (encode(record.to_dict()) + b"\n" for record in original_records))

    def serialize_values(row):
        return {name: json.dumps(value) for name, value in row.items() if value is not None or name not in FIELDS}

    assert [serialize_values(row.cells) for _, row in RowReader(path, FIELDS)] == [
        serialize_values(record.to_dict()) for record in original_records
    ]


def test_csv_output_escapes_formulas(run_cli):
    write_jsonl("in.jsonl", [{"question": "=1+1", "answer": "-4", "samples": ["+1", "@a"], "=note": "@x"}])
    run_cli("score in.jsonl -o out.csv", MOCK_OPTIONS)
    table = pl.read_csv("out.csv", infer_schema=False)
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in (*table.columns, *table.row(0)) if cell)


def test_case_insensitive_field_collision_is_renamed(run_cli):
    write_jsonl("in.jsonl", [{"query": "One?", "Confidence": "high", "docs": [{"title": "a"}], "gold": "x"}] * 2)
    run_cli("score in.jsonl -o out.csv --column question=query", MOCK_OPTIONS)
    run_cli("grade out.csv -o graded.jsonl --column answers=gold --grader exact")
    assert [(row["input_confidence"], row["correct"]) for row in read_jsonl("graded.jsonl")] == [("high", False)] * 2


def read_cells(name, text):
    Path(name).write_text(text)
    return [row.error or row.cells for _, row in RowReader(name, INPUT_FIELDS)]


@pytest.mark.parametrize("line", ["Question", "context", "Well, context, mostly"])
def test_plain_text_line_is_not_parsed_as_header(run_cli, line):
    lines = ["Name a bird.", line, "Who wrote Kim?"]
    assert read_cells("in.txt", "\n".join(lines)) == [{"question": line} for line in lines]


def test_questions_above_header_are_rejected(run_cli):
    Path("in.csv").write_text("Who wrote Emma?\nQuestion\nWho wrote Kim?\n")
    assert_cli_error(run_cli("score in.csv -o out.jsonl", MOCK_OPTIONS), "line 2", "header")


@pytest.mark.parametrize("question", ['"Kim" is by whom?', '"Kim is by whom?', 'Who is 6" tall?'])
def test_tsv_preserves_literal_quotes(run_cli, question):
    rows = [{"question": question, "answers": "a"}, {"question": 'Who wrote "Emma"?', "answers": "b"}] * 2
    assert read_cells("in.tsv", "question\tanswers\n" + "".join("\t".join(row.values()) + "\n" for row in rows)) == rows


def test_duplicate_unknown_headers_get_suffixes(run_cli):
    assert read_cells("in.csv", "note,question,note,note_2,note\na,Who?,b,c,d\n") == [
        {"note": "a", "question": "Who?", "note_3": "b", "note_2": "c", "note_4": "d"}
    ]


def test_row_of_lists_is_not_transposed(run_cli):
    row = {"samples": ["a", "b"], "answers": ["a", "c"]}
    assert read_cells("in.json", json.dumps(row)) == [row]


def test_squad_paragraphs_are_flattened(run_cli):
    qas = [{"id": "1", "question": "Who?"}, {"id": "2", "question": "When?"}]
    document = {"version": "1.1", "data": [{"title": "T", "paragraphs": [{"context": "Text.", "qas": qas}]}]}
    assert read_cells("in.json", json.dumps(document)) == [{"context": "Text."} | question for question in qas]


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl.gz", b'{"question": "'), ("a.csv.gz", b"question\n"), ("a.json.gz", b'["')]
)
def test_oversized_line_is_rejected_in_bounded_memory(run_cli, monkeypatch, name, start):
    monkeypatch.setattr("consensus.data.readers.files.MAX_DOCUMENT_BYTES", 50_000_000)
    monkeypatch.setattr("consensus.data.readers.files.MAX_LINE_LENGTH", 32_000_000)
    Path(name).write_bytes(gzip.compress(start) + gzip.compress(b"word " * 200_000) * 1000)
    tracemalloc.start()
    result = run_cli("score", name, "-o out.jsonl", MOCK_OPTIONS)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_cli_error(result, "over the limit")
    assert peak < 200_000_000


def test_row_of_objects_is_not_parsed_as_index_layout(run_cli):
    row = {"asked": {"question": "Who?"}, "got": {"id": "c1"}}
    assert read_cells("in.jsonl", json.dumps(row)) == [row]
