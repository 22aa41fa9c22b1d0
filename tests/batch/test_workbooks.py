""".xlsx files give the rows that their CSV would."""

import datetime
import zipfile
from pathlib import Path

import openpyxl
import pytest

from cog_llm.batch.reading.number_formats import format_number
from cog_llm.errors import MissingColumn, UnreadableInput

from .support import cells, prompts, records, said, write

SHEET = "xl/worksheets/sheet1.xml"


def workbook(formats=None, merged=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell, code in (formats or {}).items():
            sheet[cell].number_format = code
        for area in merged:
            sheet.merge_cells(area)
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


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (0.25, "0%", "25%"),
        (0.12345, "0.0%", "12.3%"),
        (2.675, "0.00", "2.68"),
        (-0.001, "0.00", "0.00"),
        (0.5, "#.##", ".5"),
        (12.5, ".00", "12.50"),
        (1234567.8, "#,##0", "1,234,568"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($1,234.50)"),
        (9.9, "#,##0.00\\ [$€-407]", "9.90 €"),
        (0, '_(* #,##0.00_);_(* \\(#,##0.00\\);_(* "-"??_);_(@_)', "-"),
        (2500000, '0.0,,"M"', "2.5M"),
        (5, '0 "kg; 10%"', "5 kg; 10%"),
        (501, "00000", "00501"),
        (5551234567, "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####", "(555) 123-4567"),
        (5551234, "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####", "555-1234"),
        (12345, "0.00E+00", "1.23E+04"),
        (0.00012, "0.0E+00", "1.2E-04"),
        (1.5, "#\\ ?/?", "1 1/2"),
        (0.75, "# ??/16", "12/16"),
        (3, 'General" m"', "3 m"),
        (1.5, "@", "1.5"),
        (1, '"Yes";;"No"', "Yes"),
    ],
)
def test_a_number_is_what_its_format_shows(value, code, shown):
    assert format_number(value, code) == shown


def test_a_date_or_a_time_has_the_parts_that_the_sheet_shows():
    moment = datetime.datetime(2024, 3, 1, 9, 30, 15)
    values = [moment, moment, moment, moment.time(), datetime.timedelta(hours=26)]
    codes = ["dd/mm/yyyy", "mmm-yy", "m/d/yy h:mm", "h:mm AM/PM", "[h]:mm:ss"]
    formats = {f"A{row}": code for row, code in enumerate(codes, 2)}
    workbook(formats, One=[["prompt"], *([value] for value in values)])
    assert prompts("a.xlsx") == ["2024-03-01", "2024-03", "2024-03-01 09:30", "09:30", "26:00:00"]


def test_merged_cells_fill_every_row_and_column_that_they_span():
    rows = [["Prompt list"], ["language", "prompt", "x", "y"], ["French", "a", "both"]]
    rows += [[None, "b"], [None, "c"], ["German", "tall"], [], [None, "d"]]
    workbook(merged=["A1:D1", "A3:A5", "C3:D4", "A6:A7", "B6:B7"], Notes=[["x"]], Rows=rows)
    assert [list(row.values()) for row in cells("a.xlsx")] == [
        ["French", "a", "both", "both"],
        ["French", "b", "both", "both"],
        ["French", "c", "", ""],
        ["German", "tall", "", ""],
        ["", "d", "", ""],
    ]


async def test_a_prompt_gets_what_is_shown_and_an_input_gets_the_number(batch):
    rows = [["off", "temperature"], [0.25, 0.75], ["#N/A", 1]]
    flags = ("--template", "{off} is {off:.3f}", "--input-column", "temperature")
    lines = await batch(workbook({"A2": "0%", "B2": "0.0"}, One=rows), *flags)
    assert said(lines) == ["25% is 0.250", "E1402"]
    assert [body["temperature"] for body in batch.triton.requests] == [0.75]


def test_a_title_a_margin_and_empty_rows(caplog):
    table = [[None, "id", "Prompt "], [None, 1, "a"], [], [None, 2, "prompt", "aside"]]
    assert cells(workbook(One=[["Prompt"], [], *table])) == [
        {"id": "1", "Prompt": "a"},
        {"id": "2", "Prompt": "prompt", "column_4": "aside"},
    ]
    assert "the header is row 3, and what is above it is skipped" in caplog.text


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
    assert "reading the sheet 'Rows', not 'Notes'" in caplog.text
    with pytest.raises(UnreadableInput, match=r"'One', 'Two'\. Give --sheet"):
        records(workbook(One=[["prompt"], ["a"]], Two=[["prompt"], ["b"]]))
    assert cells("a.xlsx", sheet="two") == [{"prompt": "b"}]
    with pytest.raises(UnreadableInput, match="no sheet 'Three'"):
        records("a.xlsx", sheet="Three")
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
