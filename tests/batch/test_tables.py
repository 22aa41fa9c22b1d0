"""Every line of a table is a row, the header, or named in a message."""

import csv
import io
import random
import re

import pytest

from cog_llm.batch.reading.grid import TableHints
from cog_llm.errors import InvalidArgument, MissingColumn, UnreadableInput

from .support import cells, records, said, write

PIECES = ["prompt", "Prompt", "id", "note", '"', '"', '""', ",", ", ", ";", "|", " ", "x", "é", "7"]
OPEN_QUOTE = 'id\tprompt\n3\t"Start of a quote\n4\tplain row\n5\tHe is 6 ft 2"\n'


def prompts(name, content=None, **hints):
    return [row["prompt"] for row in cells(name, content, hints=TableHints(**hints))]


def random_table(rng, pieces):
    """With no blank row, and no row of several cells that is the header again."""
    names = ["prompt", *rng.sample(["id", "note", "a b"], rng.randint(0, 3))]
    rng.shuffle(names)
    rows, count = [], rng.randint(1, 6)
    while len(rows) < count:
        row = ["".join(rng.choices(pieces, k=rng.choice([0, 1, 1, 2, 3, 5]))) for _ in names]
        is_header = len(names) > 1 and [cell.strip().lower() for cell in row] == names
        if "".join(row).strip() and not is_header:
            rows.append(row)
    return names, rows


def as_csv(names, rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([names, *rows])
    return text.getvalue()


def as_plain_tsv(names, rows):
    return "".join("\t".join(row) + "\n" for row in [names, *rows])


def is_read_whole(name, text, names, rows, caplog, **hints):
    """Unaided, or else with the flag that the message names."""
    expected = [dict(zip(names, row, strict=True)) for row in rows]
    caplog.clear()
    try:
        if [record.cells for record in records(name, text)] == expected:
            return True
        message = caplog.text
    except UnreadableInput as error:
        message = str(error)
    assert re.search("--quoting|--header-line", message), text
    assert cells(name, hints=TableHints(header_line=1, **hints)) == expected, text
    return False


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_random_tables_that_csv_wrote_are_read_back_whole(quoting):
    rng = random.Random(quoting)
    for _ in range(500):
        names, rows = random_table(rng, [*PIECES, "\t", "\n"])
        text = as_csv(names, rows, quoting=quoting)
        assert cells("a.csv", text) == [dict(zip(names, row, strict=True)) for row in rows], text


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ";"), ("a.csv", "|"), ("a.tsv", "\t")])
def test_random_tables_with_other_delimiters(name, delimiter, caplog):
    rng, whole = random.Random(delimiter), 0
    for _ in range(400):
        names, rows = random_table(rng, [*PIECES, "\t", "\n"])
        text = as_csv(names, rows, delimiter=delimiter)
        whole += is_read_whole(name, text, names, rows, caplog, delimiter=delimiter, quoting=True)
    assert whole >= 390


def test_random_tables_in_plain_tsv(caplog):
    rng, whole = random.Random(0), 0
    for _ in range(800):
        names, rows = random_table(rng, PIECES)
        text = as_plain_tsv(names, rows)
        whole += is_read_whole("a.tsv", text, names, rows, caplog, quoting=False)
    assert whole >= 760


@pytest.mark.parametrize(
    "rows",
    [
        ["Great service", "Too slow", "Prompt, friendly service", "Would buy again"],
        ["Prompt, friendly service", "Slow, rude staff", "Fine, thanks"],
        ["Great service", "prompt;friendly"],
        ["apple", "prompt", "pear", "Prompt"],
    ],
)
def test_a_row_with_the_columns_name_is_a_row(rows):
    assert prompts("a.csv", "\n".join(["prompt", *rows])) == rows


def test_the_header_again(caplog):
    text = "id,prompt\n1,a\nid,prompt\n2,b\n"
    assert prompts("a.csv", text) == ["a", "b"]
    assert "line 3: the header again, so skipped" in caplog.text
    assert prompts("a.csv", keeps_repeated_header=True) == ["a", "prompt", "b"]
    assert prompts("a.csv", "prompt\na\nprompt\nb", keeps_repeated_header=False) == ["a", "b"]
    records("a.csv", "id,prompt\n1,a\nprompt,id\nb,2\n")
    assert "line 3: the header's names in another order" in caplog.text


def test_quotes_that_may_span_rows(caplog):
    with pytest.raises(UnreadableInput, match=r"lines 2 to 4 .* --quoting off"):
        records("a.tsv", OPEN_QUOTE)
    assert prompts("a.tsv", quoting=False) == ['"Start of a quote', "plain row", 'He is 6 ft 2"']
    assert len(prompts("a.tsv", quoting=True)) == 1
    assert len(prompts("a.csv", OPEN_QUOTE.replace("\t", ","))) == 1
    assert re.search("WARNING.*a.csv, lines 2 to 4: read as one row.*--quoting off", caplog.text)


@pytest.mark.parametrize(
    ("body", "expected", "flag"),
    [
        ('1\t"a, b"\n2\tc\n', ["a, b", "c"], "--quoting off"),  # as Excel writes it
        ('1\t"a, b"\n2\tc, d\n', ['"a, b"', "c, d"], "--quoting on"),
        ('1\t"a"\n', ['"a"'], "--quoting on"),
        ('1\t"a ""b"""\n', ['a "b"'], "--quoting off"),
    ],
)
def test_a_tsvs_quotes_are_judged_aloud(body, expected, flag, caplog):
    assert prompts("a.tsv", f"id\tprompt\n{body}") == expected
    assert re.search(f"line 2: quotes .*{flag}", caplog.text)


def test_what_is_skipped_is_named_once(caplog):
    assert prompts("a.csv", "Survey\n\nid,prompt\n1,a\n\n,\n2,b\n" + "\n3,c\n" * 20)[1] == "b"
    title, blank = caplog.messages
    assert title.startswith("a.csv, lines 1 to 2: above the header, so skipped ('Survey')")
    assert re.fullmatch(r"a.csv, lines 5 to 6, 8, 10, .* and 11 more: blank, so skipped.", blank)


def test_a_header_in_doubt_is_not_guessed():
    with pytest.raises(UnreadableInput, match="--header-line 3"):
        records("a.csv", "id,review\n1,Slow\n2,Prompt\n3,Fine\n")
    with pytest.raises(MissingColumn, match="--header-line 0"):
        records("a.csv", "1,Slow\n2,Fine\n")


async def test_the_flags_reach_the_reader(batch):
    flags = ("--header-line", 0, "--delimiter", "tab", "--quoting", "off")
    lines = await batch(write("a.csv", '1\t"a\n2\tb"\n'), *flags, "--prompt-column", "column_2")
    assert said(lines) == ['"a', 'b"']
    flags = ("--repeated-header", "skip")
    assert said(await batch(write("a.csv", "prompt\na\nprompt"), *flags, output="b")) == ["a"]
    with pytest.raises(InvalidArgument, match="--sheet is for xlsx"):
        await batch("a.csv", "--sheet", "One", output="c")
