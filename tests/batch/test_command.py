"""The real command, on real Triton, ended in every way."""

import contextlib
import fcntl
import json
import os
import pty
import re
import shutil
import signal
import struct
import subprocess
import termios
import time
from pathlib import Path

import pytest

from cog_llm import LLM, errors
from tests.support.processes import COMMAND, STUB, descendants, is_alive, wait_for

from .support import OUT, RESUME, numbered, results, write

pytestmark = pytest.mark.slow

ROWS = numbered(160)
LENGTHS = ("-i", "min_tokens=24", "-i", "max_tokens=24")


def whole_lines():
    return OUT.read_bytes().split(b"\n")[:-1] if OUT.exists() else []


def arguments(model, output=OUT):
    return [
        "batch",
        "a.jsonl",
        "-o",
        str(output),
        "--model",
        str(model),
        "--max-concurrency=4",
        *LENGTHS,
    ]


@contextlib.contextmanager
def running(model, until, output=OUT, **options):
    with subprocess.Popen([*COMMAND, *arguments(model, output)], **options) as process:
        try:
            while not until():
                assert process.poll() is None
                time.sleep(0.002)
            yield process
        finally:
            process.kill()


def has_lines(count):
    return lambda: len(whole_lines()) >= count


def test_killed_at_several_points_a_job_ends_with_every_id_once(tiny_model):
    write("a.jsonl", ROWS)
    kept = set()
    for until in (OUT.exists, RESUME.exists, has_lines(20)):
        with running(tiny_model, until) as process:
            tree = descendants(process.pid)
        assert process.returncode == -signal.SIGKILL
        assert kept <= set(whole_lines())
        kept = set(whole_lines())
        wait_for(lambda tree=tree: not any(map(is_alive, tree)))

    with running(tiny_model, has_lines(len(kept) + 5), stderr=subprocess.PIPE) as process:
        process.terminate()
        assert b"The same command goes on from here" in process.communicate()[1]
    assert process.returncode == 128 + signal.SIGTERM
    kept = set(whole_lines())

    # The last run loses its engine, and then whoever was reading its log.
    with running(tiny_model, has_lines(len(kept) + 5), stderr=subprocess.PIPE) as process:
        assert f"Rows to run: {len(ROWS) - len(kept)},".encode() in process.stderr.readline()
        process.stderr.close()
        descendants(process.pid, STUB)[0].kill()
        assert process.wait() == 0
    assert kept <= set(whole_lines())
    assert [(line["id"], line["prompt"]) for line in results()] == [tuple(r.values()) for r in ROWS]
    assert {line["usage"]["completion_tokens"] for line in results()} == {24}
    assert sorted(map(str, Path().iterdir())) == ["a.jsonl", str(OUT), str(RESUME)]


async def test_a_csv_output_survives_a_kill(tiny_model, batch):
    write("a.jsonl", [row | {"note": 'two\n"lines"'} for row in ROWS])
    output = Path("out.csv")
    journal = Path("out.csv.journal")
    with running(tiny_model, lambda: journal.exists() and journal.stat().st_size > 5000, output):
        pass
    kept = [json.loads(line) for line in journal.read_bytes().split(b"\n")[:-1]]
    async with LLM(tiny_model) as llm:
        lines = await batch("a.jsonl", *LENGTHS, output=output, llm=llm)
    assert [line["id"] for line in lines] == [row["id"] for row in ROWS]
    assert batch.progress.earlier == len(kept) > 0
    assert {row["seed"] for row in kept} < {line["seed"] for line in lines}
    assert not journal.exists()


async def test_a_terminal_shows_a_bar_a_failed_row_fails_and_new_weights_are_noticed(
    batch, tiny_model
):
    model = shutil.copytree(tiny_model, Path("model").absolute())
    write("a.jsonl", [*ROWS, {"id": "bad"}])
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    shown = b""
    with running(model, lambda: True, stderr=terminal) as process:
        os.close(terminal)
        with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):  # noqa: PTH123
            while data := file.read(4096):
                shown += data
        assert process.wait() == 1
    assert re.search(rb"%\|.*\| \d+/161 rows, .*tokens/s, \d\d:\d\d left", shown)
    assert b"160 of 161 rows done, 1 failed (1 E1001 PromptRequired)" in shown

    # Neither run has a row to do. A copy of the weights passes, and other weights do not.
    write("a.jsonl", ROWS)
    (model / "config.json").touch()
    unstarted = LLM(model)
    await batch("a.jsonl", *LENGTHS, llm=unstarted)
    assert not unstarted.healthy
    with (model / "model.safetensors").open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(bytes(64))
    with pytest.raises(errors.JobChanged, match="the weights or the tokenizer"):
        await batch("a.jsonl", *LENGTHS, llm=LLM(model))


def test_ctrl_c_while_waiting_for_standard_input(tiny_model):
    command = [*COMMAND, "batch", "-", "-o", OUT, "--model", tiny_model]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        wait_for(OUT.exists)
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (128 + signal.SIGINT, b"")
    assert not list(Path().iterdir())
