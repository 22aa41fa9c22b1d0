"""Running the real command, and looking at the processes it leaves."""

import asyncio
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

STUB = "triton_python_backend_stub"
COMMAND = [sys.executable, "-m", "cog_llm"]


def run_cli(*arguments, env=None, command=COMMAND, **options):
    return subprocess.run(
        [*command, *map(str, arguments)],
        env=os.environ | (env or {}),
        capture_output=True,
        encoding="utf-8",
        check=False,
        **options,
    )


def assert_refused(result, code):
    assert result.returncode != 0
    assert code in result.stderr, result.stderr
    assert "Traceback" not in result.stderr


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


async def eventually(condition, seconds=60):
    return await asyncio.to_thread(wait_for, condition, seconds)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def descendants(pid, program=None):
    """The live descendants of one of our processes, or those that run `program`."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error, IndexError):
            if is_alive(process) and program in (None, Path(process.cmdline()[0]).name):
                found.append(process)
    return found


def engine_process(llm, program):
    return descendants(llm._pipeline.supervisor.process.child.pid, program)[0]


def engine_key(llm):
    return llm._pipeline.supervisor.engine.api_key


def reach_engine(llm, monkeypatch):
    """The URL of the server that `llm` launched, whose key is now in the environment."""
    monkeypatch.setenv("COG_LLM_ENGINE_API_KEY", engine_key(llm))
    return llm._pipeline.supervisor.process.url


def logged_requests(log, what, max_tokens):
    """The tokens that each request had when the CPU engine, at log_level debug, logged `what`."""
    return [int(n) for n in re.findall(rf"Request {what} at (\d+) of {max_tokens} ", log)]


def run_files(processes):
    """The run folders of these processes, and their shared memory."""
    folders = set()
    for process in processes:
        with contextlib.suppress(psutil.Error, KeyError):
            folders.add(Path(process.environ()["COG_LLM_RUN"]))
    return [*folders, *(p for f in folders for p in Path("/dev/shm").glob(f"{f.name}*"))]


def listening(processes):
    return {
        (process.name(), connection.laddr.ip)
        for process in processes
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


class Server:
    """`cog-llm serve` on a free loopback port."""

    def __init__(self, *arguments, env=None, command=COMMAND, cwd=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, "serve", "--port", "0", *map(str, arguments)],
            env=os.environ | (env or {}),
            cwd=cwd,
            stdout=self._log,
            stderr=self._log,
        )
        self.pid = self.process.pid

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def __enter__(self):
        def address():
            assert self.process.poll() is None, self.log
            return re.search(r"Serving .* at (http://[^/\s]+)", self.log)

        try:
            self.url = wait_for(address, 240)[1]
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        try:
            self.process.wait(40)
        finally:
            self.process.kill()
            self._log.close()
