"""However our process ends, nothing of it is left."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from cog_llm.system.process import Child, RunFolder
from cog_llm.text.tokenizer import Tokenizer
from tests.support import SMOLLM2
from tests.support.cog_client import CogClient, first_output, rest_of
from tests.support.processes import (
    COMMAND,
    Server,
    descendants,
    eventually,
    is_alive,
    run_files,
    wait_for,
)
from tests.support.scripted_triton import tokens
from tests.support.tiny_tokenizer import EOS

ENDLESS = ["-i", "min_tokens=8000", "-i", "max_tokens=8000"]


class Tree:
    def __init__(self, pid, program="tritonserver"):
        self.processes = descendants(pid)
        self.files = run_files(self.processes)
        assert any(process.name() == program for process in self.processes)
        assert any(path.parent.name == "shm" for path in self.files)

    def assert_gone(self):
        wait_for(lambda: not any(map(is_alive, self.processes)), 5)
        assert not [path for path in self.files if path.exists()]


def predicting(*arguments):
    command = [*COMMAND, "predict", "Tell me a story.", "--model", SMOLLM2, *ENDLESS, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen(command, **pipes, start_new_session=True)
    assert process.stdout.read(1), process.stderr.read()
    return process


@pytest.mark.parametrize(
    ("number", "launcher", "status"),
    [
        (signal.SIGINT, "direct", 130),
        (signal.SIGTERM, "mpirun", 143),
    ],
)
@pytest.mark.slow
def test_a_signal_in_mid_stream(number, launcher, status):
    with predicting("--launcher", launcher) as process:
        tree = Tree(process.pid)
        os.killpg(process.pid, number)  # as a terminal does
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == status
    tree.assert_gone()


@pytest.mark.slow
def test_a_reader_that_closes_the_pipe():
    with predicting() as process:
        tree = Tree(process.pid)
        process.stdout.close()
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == 141
    tree.assert_gone()


@pytest.mark.slow
def test_a_script_that_exits_without_closing_its_model(tiny_model):
    script = (
        "import asyncio, sys; from cog_llm import LLM; "
        "asyncio.run(LLM(sys.argv[1]).start()); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tiny_model], **pipes) as process:
        process.stdout.readline()
        tree = Tree(process.pid)
        process.communicate(b"\n")
    tree.assert_gone()


def test_if_the_guardian_is_killed_too_the_next_start_cleans_up():
    script = (
        "import asyncio, sys; from cog_llm.system.process import Child, RunFolder\n"
        "async def main():\n"
        "    child = Child(['sh', '-c', sys.argv[1]], RunFolder(), on_line=print)\n"
        "    await child.wait()\n"
        "asyncio.run(main())"
    )
    engine = 'touch "/dev/shm/$(basename "$COG_LLM_RUN")"; echo ready; sleep 100 & sleep 100'
    command = [sys.executable, "-u", "-c", script, engine]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        tree = Tree(process.pid, "sh")
        (guardian,) = psutil.Process(process.pid).children()
        guardian.suspend()
        process.kill()
        process.wait()
        guardian.kill()
    wait_for(lambda: not is_alive(guardian))
    RunFolder().remove()
    tree.assert_gone()


async def test_shared_memory_that_python_tracks_is_removed():
    """vLLM's workers talk through it, under names that we cannot choose."""
    script = (
        "from multiprocessing.shared_memory import SharedMemory; import time; "
        "block = SharedMemory(create=True, size=1); print(block.name, flush=True); time.sleep(100)"
    )
    child = Child([sys.executable, "-c", script], RunFolder(), on_line=lambda line: None)
    path = Path("/dev/shm", await eventually(lambda: child.lines and child.lines[0]))
    assert path.exists()
    await child.stop()
    assert not path.exists()


def test_a_sweep_leaves_a_living_owners_folder_alone():
    first = RunFolder()
    second = RunFolder()
    assert first.path.exists()
    first.remove()
    second.remove()


@pytest.mark.slow
def test_killing_the_cog_server(tiny_model):
    with Server("--api", "cog", "--model", tiny_model, "--launcher", "mpirun") as server:
        tree = Tree(server.pid)
        server.process.kill()
        tree.assert_gone()


@pytest.mark.parametrize("has_time", [True, False])
@pytest.mark.slow
async def test_after_sigterm_a_stream_may_finish_until_drain_timeout(triton, tiny_model, has_time):
    flags = ["--api", "cog", "--model", tiny_model, "--engine-url", triton.url]
    server = Server(*flags, "--drain-timeout", 200 if has_time else 0.2, "--log-level", "debug")
    with contextlib.ExitStack() as stack:
        await asyncio.to_thread(stack.enter_context, server)  # which needs this loop's Triton
        processes = descendants(server.pid)
        go = asyncio.Event()
        stack.callback(go.set)
        ids = Tokenizer.load(tiny_model).encode("red green")
        triton.script = [*tokens(*ids), go, *tokens(*ids, EOS)]
        async with CogClient(server.url).stream(prompt="Hi") as events:
            await first_output(events)
            server.process.terminate()
            if has_time:
                await eventually(lambda: "Received SIGTERM" in server.log)
                go.set()
                _, prediction = await rest_of(events)
                assert prediction["metrics"]["output_token_count"] == 2 * len(ids) + 1
            assert await asyncio.to_thread(server.process.wait, 60) == 0
    assert processes
    await eventually(lambda: not any(map(is_alive, processes)), 5)
