"""Whatever state a run leaves, the next one finishes the job or says why it must not."""

import asyncio
import errno
import os
import random
from dataclasses import replace
from pathlib import Path

import pytest

from cog_llm import LLM, errors
from cog_llm.batch.identity import describe, weights_fingerprint
from cog_llm.config import Settings
from cog_llm.weights.model import Kind, Model
from tests.support.processes import eventually

from .support import OUT, RESUME, echo, files, numbered, results, said, write

ROWS = numbered(5)
PROMPTS = [row["prompt"] for row in ROWS]


@pytest.fixture
async def finished(batch):
    await batch(write("a.jsonl", ROWS), "-i", "seed=1")
    return OUT.read_bytes()


def test_the_weights_fingerprint_never_changes(tmp_path):
    write("model.safetensors", bytes(range(251)) * 40_000)
    write("tokenizer.json", "{}")
    write("README.md", "not a part of it")
    assert (
        weights_fingerprint(Model("m", Kind.CHECKPOINT, tmp_path, tmp_path)) == "52ba82b483b5d34b"
    )


async def test_an_output_cut_anywhere_runs_exactly_the_rest(batch, finished):
    rng, lines = random.Random(0), finished.splitlines(keepends=True)
    for cut in [1, 7, len(lines[0]) - 1, len(finished) - 1, *rng.sample(range(len(finished)), 15)]:
        order = rng.sample(range(5), 5)
        left = b"".join(lines[n] for n in order)[:cut]
        OUT.write_bytes(left)
        await batch("a.jsonl", "-i", "seed=1")
        assert OUT.read_bytes() == finished
        assert batch.asked == [PROMPTS[n] for n in range(5) if lines[n].strip() not in left]


@pytest.mark.parametrize(
    "save", [lambda data: data + b"\0" * 99, lambda data: b"\xef\xbb\xbf" + data + b"\r\n"]
)
async def test_what_a_power_cut_or_an_editor_leaves(batch, finished, save):
    OUT.write_bytes(save(b"".join(reversed(finished.splitlines(keepends=True)))))
    assert said(await batch("a.jsonl")) == PROMPTS
    assert not batch.asked


async def test_a_finished_job_starts_no_engine(batch, finished, tiny_model):
    llm = LLM(tiny_model, engine_url=batch.triton.url, max_concurrency=3)
    await batch("a.jsonl", llm=llm)
    assert not llm.healthy
    assert OUT.read_bytes() == finished


async def test_failed_rows_can_be_mended_and_rows_added_moved_or_let_in(batch):
    write("a.jsonl", [ROWS[0], ROWS[1] | {"prompt": ""}, *ROWS[2:4]])
    assert said(await batch("a.jsonl", "--end", 3)) == ["say 0", "E1001", "say 2"]
    OUT.chmod(0o600)
    assert said(await batch(write("a.jsonl", ROWS[::-1]))) == PROMPTS[::-1]
    assert batch.asked == ["say 1", "say 3", "say 4"]
    assert OUT.stat().st_mode & 0o777 == 0o600
    assert sorted(map(str, Path().iterdir())) == ["a.jsonl", str(OUT), str(RESUME)]


@pytest.mark.parametrize(
    ("rows", "flags", "settings", "message"),
    [
        ([ROWS[0] | {"prompt": "x"}, *ROWS[1:]], [], {}, r"changed.* \(id 'r0'\)"),
        (ROWS[:3], [], {}, r"no longer in the input \(id 'r3', 'r4'\)"),
        (ROWS, ["--shard", "0/2"], {}, "outside --start"),
        (ROWS, ["-i", "temperature=0"], {}, "temperature was unset and is now 0"),
        (ROWS, ["-i", "seed=3"], {}, "seed was 1 and is now 3"),
        (ROWS, ["--template", "Q: {prompt}"], {}, "--template was unset"),
        (
            ROWS,
            ["--input-column", "system_prompt=prompt"],
            {},
            "differently in the column 'prompt'",
        ),
        (ROWS, [], {"model": "other/model"}, "model was .* and is now 'other/model'"),
        (ROWS, [], {"system_prompt": "Hi"}, "system_prompt"),
        (ROWS, [], {"defaults": {"top_k": 4}}, "top_k"),
    ],
)
async def test_a_change_is_named_and_nothing_is_touched(
    batch, finished, rows, flags, settings, message
):
    OUT.write_bytes(finished + b'{"id": "to')
    before = OUT.read_bytes(), RESUME.read_bytes()
    llm = LLM(replace(batch.llm.settings, **settings))
    with pytest.raises(errors.JobChanged, match=message):
        await batch(write("a.jsonl", rows), *flags, llm=llm)
    assert (OUT.read_bytes(), RESUME.read_bytes()) == before


def test_capacity_and_secrets_are_no_part_of_a_job():
    args = {"kv_cache_tokens": 9, "gpu-memory-utilization": 0.5, "kv_cache_precision": "u8"}
    settings = Settings(model="https://u:p@host/m.tar?sig=s", engine_args=args, api_key="key")
    expected = {"model": "https://host/m.tar", "engine_args.kv_cache_precision": "u8"}
    assert describe(settings, {}) == expected


async def test_deleting_the_output_starts_over(batch, finished):
    OUT.unlink()
    await batch("a.jsonl", "-i", "temperature=0")
    assert batch.asked == PROMPTS


async def test_an_input_edited_during_the_run(batch):
    def script(body):
        with Path("a.jsonl").open("r+") as file:
            file.seek(size - 5)
            file.write("y")
        return echo(body)

    rows = [row | {"pad": "x" * 1000} for row in numbered(200)]
    size, batch.triton.script = Path(write("a.jsonl", rows)).stat().st_size, script
    with pytest.raises(errors.JobChanged, match="while the job ran"):
        await batch("a.jsonl")


@pytest.mark.parametrize(
    ("output", "resume", "message"),
    [
        (lambda ours: ours, None, "E1406 .* no out.jsonl.resume"),
        (lambda ours: b"", lambda ours: b"my notes", "E1406 .* not a batch's"),
        (lambda ours: b"my notes", lambda ours: ours, "E1407 .* line 1 is not a result"),
        (lambda ours: b'{"id": "r0"}', lambda ours: ours, "E1407 .* line 1 is not a result"),
        (lambda ours: ours[:50] + b"\n" + ours, lambda ours: ours, "E1407 .* line 1"),
        (lambda ours: ours + ours, lambda ours: ours, "E1407 .* line 6 repeats"),
        (lambda ours: ours, lambda ours: ours.replace(b": 2,", b": 3,", 1), "format 3.* Upgrade"),
        (lambda ours: ours, lambda ours: ours[:30], "E1407 .* line 1 is damaged"),
        (lambda ours: ours, lambda ours: ours[:-20], "E1407 .* line 6 is damaged"),
    ],
)
async def test_a_file_that_is_not_ours_is_left_alone(batch, finished, output, resume, message):
    OUT.write_bytes(output(finished))
    if resume:
        RESUME.write_bytes(resume(RESUME.read_bytes()))
    else:
        RESUME.unlink()
    before = files()
    with pytest.raises(errors.UserError, match=message):
        await batch("a.jsonl")
    assert files() == before


async def test_two_runs_cannot_share_an_output_under_any_name(batch):
    await batch(write("a.jsonl", [{"id": "r0", "prompt": ""}]))  # so that mending replaces the file
    go = asyncio.Event()
    batch.triton.script = lambda body: [go, *echo(body)]
    first = asyncio.create_task(batch(write("a.jsonl", ROWS)))
    await eventually(lambda: batch.triton.requests)
    Path("link").symlink_to(OUT)
    with pytest.raises(errors.OutputBusy):
        await batch("a.jsonl", output="link")
    go.set()
    assert said(await first) == PROMPTS


async def test_a_disk_that_fills_in_mid_line(batch, monkeypatch):
    def until_full(file, data, offset, pwrite=os.pwrite):
        if offset >= 400:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(file, data[: 400 - offset], offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", until_full)
        with pytest.raises(errors.StorageError, match="No space left"):
            await batch(write("a.jsonl", ROWS))
    assert len(results()) == 2
    assert said(await batch("a.jsonl")) == PROMPTS
    assert batch.progress.succeeded == 3


async def test_a_disk_too_full_to_sort_loses_nothing(batch, finished, monkeypatch):
    def full(file):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    unsorted = b"".join(reversed(finished.splitlines(keepends=True)))
    OUT.write_bytes(unsorted)
    with monkeypatch.context() as patch:
        patch.setattr(
            os, "fsync", lambda file: os.fstat(file).st_size == len(unsorted) and full(file)
        )
        with pytest.raises(errors.StorageError, match=r"out\.jsonl: No space"):
            await batch("a.jsonl")
    assert OUT.read_bytes() == unsorted
    assert len(list(Path().iterdir())) == 3
