"""CSV and TSV output, which is written from a journal when the job stops."""

import asyncio
import json
import random
from pathlib import Path

import pytest

from cog_llm import errors
from tests.support.processes import eventually
from tests.support.scripted_triton import HANG

from .support import echo, files, numbered, results, write

CSV = Path("out.csv")
JOURNAL = Path("out.csv.journal")
AWKWARD = ['é "quoted", \n\r\nmore', "=1+1", "'=1", "-5", "007", "id"]


async def test_columns(batch):
    rows = [
        {"id": 7, "prompt": "a", "tags": ["x"], "prompt_tokens": 1, "output_2": "mine"},
        {"id": 8, "prompt": "b", "n": 2},
        {"id": 9, "prompt": ""},
    ]
    one, two, failed = await batch(write("a.jsonl", rows), output=CSV)
    assert list(one)[:9] == [
        *("id", "output", "output_2", "finish_reason", "finish_reasons"),
        *("prompt_tokens", "completion_tokens", "seed", "error"),
    ]
    assert (one["output"].strip(), one["output_2"], one["tags"]) == ("a", "", '["x"]')
    assert (one["input_prompt_tokens"], one["input_output_2"]) == ("1", "mine")
    assert (two["output_2"].strip(), two["finish_reasons"]) == ("b", '["stop", "stop"]')
    assert (failed["id"], failed["output"], failed["error"][:5]) == ("9", "", "E1001")
    assert CSV.read_bytes().startswith(b"\xef\xbb\xbfid,output,")
    write("a.jsonl", [*rows[:2], {"id": 9, "prompt": "c"}])
    assert (await batch("a.jsonl", output=CSV))[:2] == [one, two]
    assert batch.asked == ["c"]


@pytest.mark.parametrize("output", ["out.csv", "out.TSV"])
async def test_a_cell_that_starts_like_a_formula_stays_text(batch, output):
    formulas = ["=1+1", "+1", "-a", "@SUM(A1)", "\t=1", " =1", "＝1", "-1+1"]
    rows = [{"id": f"={n}", "prompt": text, "=x": -1.5} for n, text in enumerate(formulas)]
    lines = await batch(write("a.jsonl", rows), output=output)
    assert [line["prompt"] for line in lines] == [f"'{text}" for text in formulas]
    assert all(line["output"].startswith("'") for line in lines)
    assert (lines[0]["id"], lines[0]["'=x"]) == ("'=0", "-1.5")
    assert await batch("a.jsonl", output=output) == lines
    assert not batch.asked


async def stopped_halfway(batch):
    """Stop a job after two of its three rows. Returns the files as a kill would have left them."""
    batch.triton.script = lambda body: [HANG] if "say 1" in batch.text(body) else echo(body)
    job = asyncio.create_task(batch(write("a.jsonl", numbered(3)), output=CSV))
    await eventually(lambda: JOURNAL.exists() and JOURNAL.read_bytes().count(b"\n") == 2)
    killed = files()
    job.cancel()
    await asyncio.wait([job])
    batch.triton.script = echo
    return killed


async def test_a_stopped_job_leaves_a_table_and_a_killed_one_a_journal(batch):
    killed = await stopped_halfway(batch)
    assert [line["id"] for line in results(CSV)] == ["r0", "r2"]
    assert not JOURNAL.exists()
    whole = await batch("a.jsonl", output=CSV)
    assert batch.asked == ["say 1"]

    for path, data in killed.items():
        path.write_bytes(data + b'{"id": "r1", "outp' if path == JOURNAL else data)
    assert await batch("a.jsonl", output=CSV) == whole
    assert batch.asked == ["say 1"]
    assert not JOURNAL.exists()


async def test_deleting_the_table_starts_over_whatever_the_journal_has(batch):
    JOURNAL.write_bytes((await stopped_halfway(batch))[JOURNAL])
    CSV.unlink()
    await batch("a.jsonl", "-i", "temperature=0", output=CSV)
    assert len(batch.asked) == 3
    JOURNAL.write_text("Dear diary")
    with pytest.raises(errors.ForeignOutput, match=r"out\.csv\.journal is not a batch's"):
        await batch("a.jsonl", "-i", "temperature=0", output=CSV)


@pytest.mark.slow
async def test_a_table_cut_anywhere_runs_exactly_the_rest(batch):
    rows = [{"id": text, "prompt": f"say {n}", "note": text} for n, text in enumerate(AWKWARD)]
    lines = await batch(write("a.jsonl", rows), "-i", "seed=1", output=CSV)
    whole = CSV.read_bytes()
    assert lines[0]["note"] == AWKWARD[0]
    ends = [whole.index(b"\r\n", whole.index(f",say {n},".encode())) + 2 for n in range(6)]
    ends[0] = whole.index(b'more"\r\n') + 7
    cuts = [1, 3, 9, *range(ends[0] - 28, ends[0] + 1), len(whole) - 1]
    for cut in cuts + random.Random(0).sample(range(len(whole)), 15):
        CSV.write_bytes(whole[:cut] + b"\0" * (cut % 3))
        await batch("a.jsonl", "-i", "seed=1", output=CSV)
        assert CSV.read_bytes() == whole
        assert batch.asked == [f"say {n}" for n in range(6) if ends[n] > cut]


@pytest.mark.parametrize(
    "save",
    [
        lambda data: data.replace(b",", b";"),
        lambda data: data.replace(b"r1,", b'r1,"'),
        lambda data: data.decode("utf-8-sig").encode("utf-16"),
        lambda data: b"my notes",
    ],
)
async def test_what_another_program_saved_is_left_alone(batch, save):
    await batch(write("a.jsonl", numbered(3)), output=CSV)
    CSV.write_bytes(saved := save(CSV.read_bytes()))
    with pytest.raises(errors.CannotResume, match="is not a result"):
        await batch("a.jsonl", output=CSV)
    assert CSV.read_bytes() == saved


async def test_openai_lines(batch):
    body = {"messages": [{"role": "user", "content": "hello"}]}
    row = {"custom_id": "a", "url": "/v1/chat/completions", "body": body}
    write("a.jsonl", [row, {"custom_id": "b", "body": {}}])
    good, bad = await batch("a.jsonl", output=CSV)
    assert (good["id"], good["output"].strip(), bad["error"][:5]) == ("a", "hello", "E1402")
    assert json.loads(good["response"])["object"] == "chat.completion"
    assert await batch("a.jsonl", output=CSV) == [good, bad]
    assert not batch.asked


async def test_lines_for_responses(batch):
    bodies = {"a": {"input": "hello"}, "b": {"input": "hello", "max_output_tokens": 1}}
    rows = [{"custom_id": k, "url": "/v1/responses", "body": body} for k, body in bodies.items()]
    whole, cut = await batch(write("a.jsonl", rows), output=CSV)
    assert (whole["output"].strip(), whole["finish_reason"]) == ("hello", "stop")
    assert (cut["finish_reason"], cut["completion_tokens"]) == ("length", "1")
    assert batch.progress.truncated == 1
    assert await batch("a.jsonl", output=CSV) == [whole, cut]
    assert not batch.asked


async def test_a_name_never_hides_the_format(batch, caplog):
    write("a.txt", "a")
    with pytest.raises(errors.InvalidArgument, match=r"cannot write \.xlsx"):
        await batch("a.txt", output="out.xlsx")
    assert not Path("out.xlsx").exists()
    await batch("a.txt", output="out.json")
    assert "out.json holds JSON lines" in caplog.text
