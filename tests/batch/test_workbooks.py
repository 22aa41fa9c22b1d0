""".xlsx files give the rows that their CSV would."""

import datetime
import zipfile
from pathlib import Path

import openpyxl
import pytest

from cog_llm.batch.reading.grid import TableHints
from cog_llm.errors import MissingColumn, UnreadableInput

from .support import cells, records, said, write

SHEET = "xl/worksheets/sheet1.xml"


def workbook(formats=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell, code in (formats or {}).items():
            sheet[cell].number_format = code
    book.save("a.xlsx")
    return "a.xlsx"


def edit(part, old, new):
    with zipfile.ZipFile("a.xlsx") as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert old in parts[part]
    parts[part] = parts[part].replace(old, new)
    with zipfile.ZipFile("a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


def test_values_become_the_text_that_was_typed():
    values = {
        "Où?\nIci": "Où?\nIci",
        "007": 7,
        "20": 20.0,
        "0.3": 0.1 + 0.2,
        "TRUE": True,
        "2024-01-02": datetime.date(2024, 1, 2),
        "2024-01-02 03:04:00": datetime.datetime(2024, 1, 2, 3, 4),
        "a\nb": "a_x000D_\nb",
    }
    workbook({"A3": "000"}, One=[["prompt"], *([value] for value in values.values())])
    assert [row["prompt"] for row in cells("a.xlsx")] == list(values)


def test_a_title_a_margin_and_empty_rows(caplog):
    table = [[None, "id", "Prompt "], [None, 1, "a"], [], [None, 2, "prompt", "aside"]]
    assert cells(workbook(One=[["Prompt"], [], *table])) == [
        {"id": "1", "Prompt": "a"},
        {"id": "2", "Prompt": "prompt", "column_4": "aside"},
    ]
    assert "rows 1 to 2: above the header" in caplog.text


def test_a_row_with_the_columns_name_is_a_row():
    rows = [["prompt"], ["Great"], ["Prompt"], ["prompt"], ["Slow"]]
    assert [row["prompt"] for row in cells(workbook(One=rows))] == [row[0] for row in rows[1:]]
    with pytest.raises(UnreadableInput, match="--header-line 1 or --header-line 3"):
        records(workbook(One=[*rows[:2], ["Prompt", "Note"], ["Slow"]]))


def test_a_formula_gives_its_value_or_fails_its_row():
    workbook(One=[["prompt"], ["=1+1"], ["=2+2"]])
    edit(SHEET, b"<f>1+1</f><v />", b"<f>1+1</f><v>2</v>")
    known, unknown = records("a.xlsx")
    assert (known.cells, known.problem) == ({"prompt": "2"}, None)
    assert "The formula in A3 has no value" in unknown.problem


def test_which_sheet(caplog):
    assert cells(workbook(Notes=[["Read me"]], Rows=[["prompt"], ["a"]])) == [{"prompt": "a"}]
    assert "reading the sheet 'Rows', and not 'Notes'" in caplog.text
    with pytest.raises(UnreadableInput, match=r"'One', 'Two'\. Give --sheet"):
        records(workbook(One=[["prompt"], ["a"]], Two=[["prompt"], ["b"]]))
    assert cells("a.xlsx", hints=TableHints(sheet="two")) == [{"prompt": "b"}]
    with pytest.raises(UnreadableInput, match="no sheet 'Three'"):
        records("a.xlsx", hints=TableHints(sheet="Three"))
    with pytest.raises(MissingColumn, match="No sheet"):
        records(workbook(One=[["text"]], Two=[["text"]]))


def test_a_wrong_stated_size_hides_no_row():
    workbook(One=[["prompt"], ["a"], ["b"]])
    edit(SHEET, b'ref="A1:A3"', b'ref="A1:A1"')
    assert len(cells("a.xlsx")) == 2


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: write("a.xlsx", Path("a.xlsx").read_bytes()[:-30]), "cut short"),
        (lambda: write("a.xlsx", "prompt\na\n"), "give --format"),
        (lambda: edit(SHEET, b"</sheetData>", b""), "Cannot read a.xlsx"),
        (lambda: edit(SHEET, b"<sheetData>", b"<sheetData>" + b" " * (40 << 20)), "expands"),
    ],
)
def test_a_workbook_that_cannot_be_read(spoil, message):
    workbook(One=[["prompt"], ["a"]])
    spoil()
    with pytest.raises(UnreadableInput, match=message):
        records("a.xlsx")


async def test_a_job_takes_inputs_from_a_sheet(batch):
    rows = [["id", "prompt", "max_tokens"], [1, "one", None], [2, "one two three", 1]]
    lines = await batch(workbook(One=rows))
    assert [(line["id"], line["finish_reason"]) for line in lines] == [
        ("1", "stop"),
        ("2", "length"),
    ]
    assert said(lines)[0] == "one"
