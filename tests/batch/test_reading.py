"""Files as people save them give the rows of a clean one, or an error with a cause and a line."""

import csv
import datetime
import decimal
import gzip
import io
import json
import os
import random
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pytest
from huggingface_hub import constants
from pyarrow import parquet

from cog_llm.batch.reading import json_rows
from cog_llm.batch.reading.options import InputOptions
from cog_llm.batch.reading.source import RowSource
from cog_llm.errors import InvalidArgument, MissingColumn, MissingExtra, UnreadableInput

from .support import cells, jsonl, prompts, records, write

ROWS = [
    {"id": "007", "prompt": 'Où; est, "Paris"?\nDis-le', "note": "1.50 €"},
    {"id": "1e3", "prompt": "two", "note": ""},
]


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "blank-lines": lambda text: f"\n{text}\n \n".encode(),
    "no-last-newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}
TEXTS = {
    "a.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "a.TSV": table(delimiter="\t"),
    "a.jsonl": jsonl(ROWS),
    "lines.json": jsonl(ROWS),
    "a.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps(ROWS, ensure_ascii=False),
    "indented": "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
}


@pytest.mark.parametrize("saved", SAVED)
def test_every_format_however_it_was_saved(saved):
    for name, text in TEXTS.items():
        assert cells(name, SAVED[saved](text)) == ROWS, name
    lines = cells("a.txt", SAVED[saved]("café, 007\n\n two\n"))
    assert lines == [{"prompt": "café, 007"}, {"prompt": " two"}]


@pytest.mark.parametrize(
    "text",
    [
        f"Questions, March\n\n{table()}",
        f'"Unclosed title\nPrompt;;\n{table(delimiter=";")}',
        f"sep=|\n{table(delimiter='|')}",
        f"{table()},,\n , ,\n",
        table().replace("id,prompt,note", " id , prompt,note ,,"),
        table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
        f"Exported;2024-01-02\nBy;me\n{table(delimiter=';')}",
        'id, prompt, note\n007, "Où; est, ""Paris""?\nDis-le", 1.50 €\n1e3, two,\n',
    ],
)
def test_untidy_tables(text):
    assert cells("a.csv", text) == ROWS


def test_unquoted_punctuation_where_it_can_only_be_text():
    assert cells("a.csv", "prompt\na, b; c\n") == [{"prompt": "a, b; c"}]
    assert prompts("a.tsv", 'id\tprompt\n1\t"Hi," she said\n') == ['"Hi," she said']


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("a.csv", b"2,b,c", "3 cells and the header has 2"),
        ("a.csv", b"2", "only 1 of the header's 2 cells"),
        ("a.jsonl", b"{'prompt': 1}", "double quotes"),
        ("a.jsonl", b'{"prompt": "cut', "Unterminated"),
        ("a.jsonl", b'{"prompt": "a"} {"prompt": "b"}', "More follows"),
        ("a.jsonl", b'{"prompt": "a", "prompt": "b"}', "twice"),
        ("a.jsonl", b"[1]", "not a list"),
        pytest.param("a.jsonl", b"[" * 100_000, "too deeply", id="deep"),
    ],
)
def test_a_bad_row_spoils_only_itself(name, bad, cause):
    is_table = name.endswith("csv")
    before = "id,prompt\n1,é\n" if is_table else '\n{"prompt": "é"}\n'
    after = b'\n3,z\n4,"y"\n' if is_table else b'\n{"prompt": "z"}\n"y"\n'
    first, spoilt, *rest = records(name, before.encode() + bad + after)
    assert [record.cells["prompt"] for record in (first, *rest)] == ["é", "z", "y"]
    assert spoilt.place == "line 3"
    assert cause in spoilt.problem


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": b}\n]', "line 3: Expecting value at 'b}'"),
        ("a.json", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "line 3: a comma is missing"),
        ("a.json", '[\n{"prompt": "a"},', "line 2: the file ends"),
        ("a.json", f"```json\n{TEXTS['a.json']}\n```", "line 1 is not JSON, and indented rows"),
        ("a.csv", "prompt,Prompt\na,b", "line 1: two columns"),
        ("a.csv", "", "no rows"),
        ("a.csv", b"PK\x03\x04", "workbook"),
        ("a.csv", b"RIFF\0\0\0", "not text"),
        ("a.csv", table().encode("utf-16")[:-1], "line 4 is not utf-16"),
        ("a.csv.gz", gzip.compress(table().encode(), mtime=0)[:-9], "Cannot read"),
        ("a.dat", "hello", "--format"),
        ("a.txt", table(delimiter="\t").encode("utf-16"), "--format tsv"),
        ("a.parquet", "hello", "Cannot read a.parquet"),
        ("missing.csv", None, "nothing at"),
    ],
)
def test_a_file_that_cannot_be_read(name, content, message):
    with pytest.raises(UnreadableInput, match=message):
        records(name, content)


def test_a_missing_column_lists_those_there_are():
    with pytest.raises(MissingColumn, match="line 2 has no column 'prompt', only 'id', 'text'"):
        records("a.csv", "Title\nid;text\n1;a, b, c\n")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Какая погода?", "cp1251"),
        ("날씨가 어때요?", "cp949"),
        ("Jaká je předpověď?", "cp1250"),
        ("Hava nasıl?", "cp1254"),
        ("Où est “Paris”?", "cp1252"),
        ("東京", "shift_jis"),
    ],
)
def test_an_encoding_is_never_guessed(text, encoding):
    texts = {"a.csv": f"prompt\r\na\r\n{text}\r\n", "a.txt": f"\ra\r{text}"}
    texts["a.jsonl"] = f'\n"a"\n"{text}"\n'
    for name, content in texts.items():
        with pytest.raises(UnreadableInput, match=rf"{name}, line 3 is not utf-8\. .* --encoding"):
            records(name, content.encode(encoding))
        assert prompts(name, encoding=encoding) == ["a", text]


def test_one_foreign_byte_far_into_a_file_refuses_it_before_any_row():
    write("a.txt", "café\n".encode() * 400_000 + b"caf\xe9\n")
    with pytest.raises(UnreadableInput, match="line 400001 is not utf-8"), ExitStack() as cleanup:
        RowSource(InputOptions("a.txt"), ["prompt"], cleanup)


def test_utf_16_needs_its_mark_or_its_name_and_a_mark_beats_a_name():
    with pytest.raises(UnreadableInput, match="--encoding"):
        records("a.txt", "Hello".encode("utf-16-le"))
    assert prompts("a.txt", encoding="utf-16-le") == ["Hello"]
    assert prompts("a.txt", "é".encode("utf-8-sig"), encoding="cp1252") == ["é"]
    with pytest.raises(InvalidArgument, match="--encoding"):
        records("a.txt", encoding="hex")


def test_an_array_reads_alike_wherever_the_chunks_fall(monkeypatch):
    rng = random.Random(0)
    values = ["", '🦜"],\\{', -1.5e-7, 2**70, True, None, [{"a": []}], "x" * 300]
    for _ in range(100):
        monkeypatch.setattr(json_rows, "_CHUNK", rng.randint(1, 40))
        rows = [{"prompt": rng.choice(values), "at": n} for n in range(rng.randint(0, 6))]
        text = json.dumps(rows, indent=rng.choice([None, 0, 2]), ensure_ascii=rng.random() < 0.5)
        assert cells("a.json", text) == rows
        with pytest.raises(UnreadableInput):
            records("a.json", text[: rng.randrange(1, len(text))])


def test_a_pipe_can_be_read_twice():
    os.mkfifo("pipe")
    threading.Thread(target=write, args=("pipe", table())).start()
    with ExitStack() as cleanup:
        source = RowSource(InputOptions("pipe", "csv"), ["prompt"], cleanup)
        assert [[record.cells for record in source.records()] for _ in range(2)] == [ROWS, ROWS]


def test_parquet_values_become_json():
    row = {"prompt": "007", "day": datetime.date(2024, 1, 2), "price": decimal.Decimal("1.50")}
    row |= {"blob": b"\xff", "score": float("nan"), "tags": [{"a": 1}]}
    parquet.write_table(pa.Table.from_pylist([row] * 300), "a.parquet", row_group_size=100)
    plain = row | {"day": "2024-01-02", "price": "1.50", "blob": "/w==", "score": None}
    assert cells("a.parquet") == [plain] * 300


def test_data_sets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    rows = datasets.Dataset.from_list(ROWS)
    rows.save_to_disk("one")
    datasets.DatasetDict(train=rows.select([1]), test=rows).save_to_disk("two")
    Path("files").mkdir()
    rows.to_parquet("files/test.parquet")
    assert cells("one") == cells("two", split="test") == cells("files") == ROWS
    with pytest.raises(UnreadableInput, match=r"train, test\. Give --split"):
        records("two")
    with pytest.raises(UnreadableInput, match="Did you mean 'test'"):
        records("two", split="tests")


def test_one_file_of_a_hub_data_set(tmp_path, monkeypatch):
    repo, commit = tmp_path / "datasets--some--set", "0" * 40
    (repo / "snapshots" / commit).mkdir(parents=True)
    (repo / "refs").mkdir()
    write(repo / "refs" / "main", commit)
    write(repo / "snapshots" / commit / "rows.json", json.dumps(ROWS))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert cells("hf://datasets/some/set/rows.json") == ROWS


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(MissingExtra, match=r"cog-llm\[parquet\]"):
        records("a.parquet", "PAR1")
