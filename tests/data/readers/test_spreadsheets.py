import zipfile
from datetime import date, time

import pytest
import xlsxwriter
import xlwt
from helpers import MOCK_OPTIONS, assert_cli_error, read_jsonl

FORMAT_CASES = [
    (0.125, "0.0%", "12.5%"),
    (501, "00000", "00501"),
    (1999.5, '"£"#,##0.00', "£1,999.50"),
    (42.195, '0.0 "km"', "42.2 km"),
    (2.75, "# ?/?", "2 3/4"),
    (0.1 + 0.2, "General", "0.3"),
    (2e-7, "General", "0.0000002"),
    (1234567890123, "General", "1234567890123"),
    (date(1989, 11, 9), "d mmmm yyyy", "9 November 1989"),
    (date(1989, 11, 9), "[$-409]d-mmm-yy;@", "9-Nov-1989"),
    (date(1989, 11, 9), "m/d/yy", "1989-11-09"),
    (time(16, 5), "h:mm AM/PM", "4:05 PM"),
]


def write_xlsx(rows):
    with xlsxwriter.Workbook("in.xlsx") as book:
        sheet = book.add_worksheet()
        for row, cells in enumerate(rows, 2):
            for column, (value, format_code) in enumerate(cells, 1):
                sheet.write(row, column, value, book.add_format({"num_format": format_code}))
    return "in.xlsx"


def write_xls(rows):
    sheet = (book := xlwt.Workbook()).add_sheet("Quiz")
    for row, cells in enumerate(rows, 2):
        for column, (value, format_code) in enumerate(cells, 1):
            sheet.write(row, column, value, xlwt.easyxf(num_format_str=format_code))
    book.save("in.xls")
    return "in.xls"


def make_unformatted_cells(*cells):
    return [(cell, "General") for cell in cells]


@pytest.mark.parametrize("write", [write_xlsx, write_xls])
def test_gold_cell_is_read_as_display_text(run_cli, write):
    rows = [
        [*make_unformatted_cells("What?"), (value, format_code), (0.714, "0%")]
        for value, format_code, _ in FORMAT_CASES
    ]
    run_cli(
        "score",
        write([make_unformatted_cells("question", "Gold", "weight"), *rows]),
        "-o out.jsonl --column answers=gold",
        MOCK_OPTIONS,
    )
    assert [(row["answers"], row["weight"]) for row in read_jsonl("out.jsonl")] == [
        ([s], 0.714) for *_, s in FORMAT_CASES
    ]


def test_ods_uses_stored_display_text(run_cli):
    def build_cell(text, attributes='office:value-type="string"'):
        return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"

    namespaces = " ".join(
        f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text")
    )
    percentage_cell = build_cell("13%", 'office:value-type="percentage" office:value="0.125"')
    with zipfile.ZipFile("in.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr(
            "content.xml",
            f'<office:document-content {namespaces}><office:body><office:spreadsheet><table:table table:name="S">'
            f"<table:table-row>{build_cell('question')}{build_cell('answers')}</table:table-row>"
            f'<table:table-row table:number-rows-repeated="2">{build_cell("What?")}{percentage_cell}</table:table-row>'
            "</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    run_cli("score in.ods -o out.jsonl", MOCK_OPTIONS)
    assert [row["answers"] for row in read_jsonl("out.jsonl")] == [["13%"]] * 2


def test_unformatted_number_is_choice_index(run_cli):
    run_cli(
        "score",
        write_xlsx(
            [make_unformatted_cells("question", "choices", "answers"), make_unformatted_cells("Which?", "1|2|0", 1)]
        ),
        "-o o.jsonl",
        MOCK_OPTIONS,
    )
    assert read_jsonl("o.jsonl")[0]["answers"] == ["2"]


def test_confidence_is_read_by_value(run_cli):
    name = write_xlsx(
        [make_unformatted_cells("prob", "correct"), [(0.504, "0%"), (1, "0.00")], [(0.496, "0%"), (0, "0.00")]]
    )
    assert run_cli("evaluate", name, "--column confidence=prob --json").json()["methods"]["confidence"]["auroc"] == 1


def test_sheet_over_cell_limit_is_rejected(run_cli):
    with xlsxwriter.Workbook("in.xlsx") as book:
        (sheet := book.add_worksheet()).write_column(0, 0, ["question", "Who?"])
        sheet.write(1_048_575, 16_383, "x")
    assert_cli_error(run_cli("score in.xlsx -o out.jsonl", MOCK_OPTIONS), "cells")
