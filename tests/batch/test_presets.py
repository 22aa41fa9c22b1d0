"""A preset's settings, and exporting shards that were joined."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from cog_llm import LLM, errors

from .support import write

ROWS = [{"instruction": f"- say {n}", "dataset": "d", "concept_set": ["a"]} for n in range(5)]


@pytest.mark.parametrize(
    ("flags", "settings", "tokens", "temperature"),
    [
        (["alpaca_eval"], {}, 2048, 0),
        (["just_eval"], {}, 2048, 0),
        (["commongen"], {}, 128, 0),
        (["alpaca_eval", "-i", "max_new_tokens=9", "-i", "temperature=0.5"], {}, 9, 0.5),
        (["alpaca_eval"], {"defaults": {"max_tokens": 7}}, 7, 0),
    ],
)
async def test_settings(batch, caplog, monkeypatch, flags, settings, tokens, temperature):
    async with LLM(replace(batch.llm.settings, **settings)) as llm:
        seen, read = [], type(llm._pipeline).read
        monkeypatch.setattr(
            type(llm._pipeline), "read", lambda *given: seen.append(read(*given)) or seen[-1]
        )
        await batch(write("a.jsonl", ROWS[:1]), "--preset", *flags, llm=llm)
    assert [(s.max_tokens, s.temperature, s.top_p) for s in seen] == [(tokens, temperature, 1)]
    assert ("max_tokens=7 replaces the preset's" in caplog.text) == bool(settings)


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
async def test_the_summary_counts_cut_replies_of_every_run(batch, caplog, output):
    rows = [{"prompt": "a b c", "max_tokens": 1, "n": n} for n in (1, 2, 1)]
    write("a.jsonl", [*rows, {"prompt": "a"}])
    await batch("a.jsonl", "--end", 2, output=output)
    assert "3 replies were cut at max_tokens" in caplog.messages[-1]
    await batch("a.jsonl", output=output)
    assert "4 replies were cut at max_tokens" in caplog.messages[-1]


async def join(batch, preset, suffix, order):
    write("a.jsonl", ROWS)
    for n in range(3):
        await batch("a.jsonl", "--preset", preset, "--shard", f"{n}/3", output=f"{n}.{suffix}")
    return write(f"all.{suffix}", b"".join(Path(f"{n}.{suffix}").read_bytes() for n in order))


@pytest.mark.parametrize(("preset", "suffix"), [("alpaca_eval", "jsonl"), ("commongen", "csv")])
async def test_joined_shards_export_as_the_whole_job_does(batch, preset, suffix):
    joined = await join(batch, preset, suffix, "201")
    before = Path(joined).read_bytes()
    await batch("a.jsonl", "--preset", preset, "--export", "whole.json")
    assert len(json.loads(whole := Path("whole.json").read_text())) == 5
    flags = ("--preset", preset, "--export", "e.json")
    for _ in range(2):
        await batch("a.jsonl", *flags, output=joined)
        assert (batch.asked, Path("e.json").read_text()) == ([], whole)
    assert Path(joined).read_bytes() == before
    with pytest.raises(errors.ForeignOutput, match=r"mine\.json exists"):
        await batch("a.jsonl", *flags[:3], write("mine.json", "[]"), output=joined)

    Path("e.json").unlink()
    resumes = b"".join(Path(f"{n}.{suffix}.resume").read_bytes() for n in range(3))
    write(f"{joined}.resume", resumes.replace(b"128", b"9", 1).replace(b"2048", b"9", 1))
    with pytest.raises(errors.JobChanged, match="max_tokens was 9"):
        await batch("a.jsonl", *flags, output=joined)
    write(f"{joined}.resume", resumes)
    await batch("a.jsonl", *flags, output=joined)
    assert (batch.asked, Path("e.json").read_text()) == ([], whole)


@pytest.mark.parametrize(
    ("order", "rows", "message"),
    [
        ("02", ROWS, "E1406 .* lacks results for 2 of 5 rows, starting with the id 1"),
        ("0112", ROWS, "E1407 .* repeats a result"),
        ("012", ROWS[:4], "E1404 .* the id 4"),
        ("012", ROWS[::-1], "E1404 .* another instruction than line 1"),
    ],
)
async def test_shards_that_are_not_the_input_are_not_exported(batch, order, rows, message):
    joined = await join(batch, "alpaca_eval", "jsonl", order)
    flags = ("--preset", "alpaca_eval", "--export", "e.json")
    with pytest.raises(errors.UserError, match=message):
        await batch(write("a.jsonl", rows), *flags, output=joined)
    assert not Path("e.json").exists()
