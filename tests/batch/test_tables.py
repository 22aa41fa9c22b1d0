"""A table is read exactly, or refused with its line and the flag that decides it."""

import csv
import io
import random
import re

import pytest

from cog_llm.errors import InvalidArgument, MissingColumn, UnreadableInput

from .support import cells, prompts, records, said, write

PIECES = ["prompt", "Prompt", "id", "note", '"', '"', '""', ",", ", ", ";", "|", " ", "x", "é", "7"]


def random_table(rng, pieces):
    """With no blank row, and no row of several cells that is the header again."""
    names = ["prompt", *rng.sample(["id", "note", "a b"], rng.randint(0, 3))]
    rng.shuffle(names)
    rows, count = [], rng.randint(1, 6)
    while len(rows) < count:
        row = ["".join(rng.choices(pieces, k=rng.choice([0, 1, 1, 2, 3, 5]))) for _ in names]
        is_header = len(names) > 1 and {cell.strip().lower() for cell in row} == set(names)
        if "".join(row).strip() and not is_header:
            rows.append(row)
    return names, rows


def as_csv(names, rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([names, *rows])
    return text.getvalue()


def as_plain_tsv(names, rows):
    return "".join("\t".join(row) + "\n" for row in [names, *rows])


def is_read_unaided(name, text, names, rows, **flags):
    """Check that a table is read whole, if need be with the flag that a refusal names."""
    expected = [dict(zip(names, row, strict=True)) for row in rows]
    try:
        found = cells(name, text)
    except UnreadableInput as error:
        assert re.search(r"line.*(--quoting|--header-line)", str(error)), text  # noqa: PT017
        assert cells(name, header_line=1, **flags) == expected, text
        return False
    assert found == expected, text
    return True


@pytest.mark.parametrize(
    ("name", "dialect"),
    [
        ("a.csv", {"delimiter": ","}),
        ("a.csv", {"delimiter": ",", "quoting": csv.QUOTE_ALL}),
        ("a.csv", {"delimiter": ";"}),
        ("a.tsv", {"delimiter": "\t"}),
    ],
)
def test_random_tables_that_csv_wrote_are_read_back_whole(name, dialect):
    rng = random.Random(0)
    unaided = 0
    for _ in range(200):
        names, rows = random_table(rng, [*PIECES, "\t", "\n"])
        text = as_csv(names, rows, **dialect)
        flags = {"delimiter": dialect["delimiter"], "quoting": "on"}
        unaided += is_read_unaided(name, text, names, rows, **flags)
    assert unaided >= (170 if name == "a.tsv" else 190)


def test_random_tables_in_plain_tsv():
    rng = random.Random(0)
    unaided = 0
    for _ in range(200):
        names, rows = random_table(rng, [*PIECES[:5], *PIECES[7:]])
        unaided += is_read_unaided("a.tsv", as_plain_tsv(names, rows), names, rows, quoting="off")
    assert unaided >= 170


@pytest.mark.parametrize(
    "rows",
    [["Great service", "Slow, rude staff", "Prompt, friendly"], ["apple", "prompt", "Prompt"]],
)
def test_a_row_with_the_columns_name_is_a_row(rows):
    assert prompts("a.csv", "\n".join(["prompt", *rows])) == rows


def test_the_header_again(caplog):
    assert prompts("a.csv", "id,prompt\n1,a\nid,prompt\n2,b\n") == ["a", "b"]
    assert "line 3 is the same as the header, and is skipped" in caplog.text
    assert prompts("a.csv", repeated_header="keep") == ["a", "prompt", "b"]
    assert prompts("a.csv", "prompt\na\nprompt\nb", repeated_header="skip") == ["a", "b"]
    assert prompts("a.csv", "prompt\na\n\ufeffprompt\nb") == ["a", "b"]
    with pytest.raises(UnreadableInput, match=r"line 3: .* another order.* --repeated-header keep"):
        records("a.csv", "id,prompt\n1,a\nprompt,id\nb,2\n")


@pytest.mark.parametrize("delimiter", [",", ";", "\t", ", "])
@pytest.mark.parametrize(
    "text",
    [
        'id|prompt\n3|"Start of a quote\n4|plain row\n5|He is 6 ft 2"\n',
        'prompt|stars\n"Great|5\nBad|1\nA screen of 24"|3\n',
        'name|prompt|note\nAnn|"Hi|\n\nBob|A screen of 24"|x\n',
    ],
)
def test_a_stray_quote_does_not_swallow_rows(text, delimiter):
    with pytest.raises(UnreadableInput, match=r"lines 2 to 4 .* --quoting off"):
        records("a.csv", text.replace("|", delimiter))
    assert len(prompts("a.csv", quoting="off")) == text.replace("\n\n", "\n").count("\n") - 1
    assert len(prompts("a.csv", quoting="on")) == 1


@pytest.mark.parametrize(
    "cell",
    [
        "Hello\nthanks, bye",
        "Dear Sir,\n\nIt broke.\n\nRegards,\nBob",
        "Roses are red,\nViolets are blue,\nand so on",
        "Sum these:\n1,000\n2,000\nand say how",
        'Parse "this":\na,b\nc,d',
        "def f(a,b):\n    return g(a,b,c)",
    ],
)
def test_a_proper_cell_of_several_lines_is_one_row(cell):
    for names in (["prompt"], ["id", "prompt"], ["prompt", "id"], ["id", "prompt", "note"]):
        rows = [[text if name == "prompt" else "1" for name in names] for text in (cell, "b")]
        assert prompts("a.csv", as_csv(names, rows)) == [cell, "b"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'id,prompt\n1,a\n2,"never closed\n3,b\n'),
        ("a.csv", 'id,prompt\n1,a\n2,"never closed\n3,"b, c"\n'),
        ("a.csv", 'prompt\na\n"Hi," she said\n'),
        ("a.tsv", 'id\tprompt\n1\t"a, b"\n2\t"cut off, in the mid'),
    ],
)
def test_a_broken_quote_refuses_the_file(name, text):
    with pytest.raises(UnreadableInput, match=r"line 3: a quote is not closed.* --quoting off"):
        records(name, text)


def test_quotes_in_a_tsv():
    assert prompts("a.tsv", 'id\tprompt\n1\t"a, ""b"""\n2\tc\n') == ['a, "b"', "c"]  # Excel's
    assert prompts("a.tsv", '"id"\t"prompt"\n1\t"a"\n') == ["a"]  # R's
    assert prompts("a.tsv", 'id\tprompt\n1\t"a\n2\tb\n') == ['"a', "b"]
    for text in ('id\tprompt\n1\t"a"\n', 'id\tprompt\n1\t6 ft 2"\n2\t"a, b"\n'):
        with pytest.raises(UnreadableInput, match=r"line 2: .* --quoting on"):
            records("a.tsv", text)


async def test_a_row_that_is_cut_off_fails(batch):
    write("a.csv", "text,language\nHello,French\nGood morn")
    flags = ("--template", "{language}: {text}")
    lines = await batch("a.csv", *flags)
    assert said(lines) == ["French: Hello", "E1402"]
    assert re.search("line 3: .* --short-rows pad", lines[1]["error"]["message"])
    assert said(await batch("a.csv", *flags, "--short-rows", "pad"))[1] == ": Good morn"


async def test_a_spreadsheets_error_fails_the_row_that_uses_it(batch):
    write("a.csv", "text,language,note\n#N/A,French,\nHi,#REF!,\n#1,French,#DIV/0!\n")
    lines = await batch("a.csv", "--template", "{language} {text}")
    assert said(lines) == ["E1402", "E1402", "French #1"]
    assert "line 2: Its 'text' is the spreadsheet error #N/A" in lines[0]["error"]["message"]


def test_a_title_is_skipped_with_a_warning(caplog):
    assert prompts("a.csv", "Survey\n\nid,prompt\n1,a\n\n,\n2,b\n") == ["a", "b"]
    (warning,) = caplog.messages
    assert "the header is line 3, and what is above it is skipped ('Survey')" in warning


@pytest.mark.parametrize(
    "text",
    [
        "id,review\n1,Slow\n2,Prompt\n3,Fine\n",
        "review\nSlow\nPrompt\nFine\n",
        "review\nSlow\nPrompt, friendly\n",
        "Prompt\nFrom March\nid,prompt\n1,a\n",
    ],
)
def test_a_header_in_doubt_is_not_guessed(text):
    with pytest.raises(UnreadableInput, match="--header-line 1 or --header-line 3"):
        records("a.csv", text)


def test_a_table_without_a_header():
    with pytest.raises(MissingColumn, match="--header-line 0"):
        records("a.csv", "1,Slow\n2,Fine\n")
    assert cells("a.csv", header_line=0)[0] == {"column_1": "1", "column_2": "Slow"}


async def test_the_flags_reach_the_reader(batch):
    flags = ("--header-line", 0, "--delimiter", "tab", "--quoting", "off")
    lines = await batch(write("a.csv", '1\t"a\n2\tb"\n'), *flags, "--prompt-column", "column_2")
    assert said(lines) == ['"a', 'b"']
    flags = ("--repeated-header", "skip")
    assert said(await batch(write("a.csv", "prompt\na\nprompt"), *flags, output="b")) == ["a"]
    with pytest.raises(InvalidArgument, match="--sheet is for xlsx"):
        await batch("a.csv", "--sheet", "One", output="c")
