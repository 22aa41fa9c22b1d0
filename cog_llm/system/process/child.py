"""A command running under a guardian, with its output kept for error messages."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from ..credentials import scrubbed, secrets_in
from ..package_data import IMPORT_ROOT
from . import guardian
from .run_folder import MARKER_VARIABLE, RunFolder

_MAX_LINE = 4096
_CAUSE = re.compile(
    r"^[EF]\d{4} |error|fail|exception|fatal|abort|(?<!de)fault|out of memory", re.I
)
# The level that a line gives itself, after the name of its process or its time.
_MINOR = re.compile(r"[IW]\d{4} |(\([^)]*\) |[\d ,:-]+ - \w+ - )?(WARNING|INFO|DEBUG)\b")


def python_command(module: str, *arguments: str) -> list[str]:
    """Return the command that runs one of our modules, even if the package is not installed."""
    start = (
        "import runpy, sys; sys.path.append(sys.argv.pop(1)); "
        "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    )
    return [sys.executable, "-P", "-u", "-c", start, str(IMPORT_ROOT), module, *arguments]


def describe_exit(code: int) -> str:
    """Say how a process with this exit code ended, in words that can follow its name."""
    with contextlib.suppress(ValueError):
        if code < 0:
            hint = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
            return f"was killed by {signal.Signals(-code).name}{hint}"
    return f"exited with code {code}"


def has_died(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True
    except OSError:  # we have no descriptor to look with
        return False


@contextlib.contextmanager
def on_exit(pids: Iterable[int], callback: Callable[[int], None]) -> Iterator[None]:
    """Call back with each of these processes as it ends, where the kernel can tell us."""
    loop = asyncio.get_running_loop()

    def ended(descriptor: int, pid: int) -> None:
        loop.remove_reader(descriptor)
        callback(pid)

    with contextlib.ExitStack() as stack:
        for pid in pids:
            with contextlib.suppress(OSError, AttributeError):
                descriptor = os.pidfd_open(pid)
                stack.callback(os.close, descriptor)
                loop.add_reader(descriptor, ended, descriptor, pid)
                stack.callback(loop.remove_reader, descriptor)
        yield


def _quoted(lines: Iterable[str]) -> str:
    return "".join(f"\n  {line[:500]}" for line in lines)


class Child:
    """A command that runs under a guardian, and the end of its output.

    It takes over the run folder. `stop` removes that, and so does the death of our process.
    """

    def __init__(
        self,
        command: Sequence[str],
        folder: RunFolder,
        *,
        env: Mapping[str, str] = os.environ,
        cwd: Path | None = None,
        on_line: Callable[[str], None] = lambda line: None,
        secrets: Iterable[str] = (),
        harmless: str | None = None,
        aftermath: str | None = None,
    ) -> None:
        """Start the command.

        Its output is kept without the `secrets`, and without those in its environment. No line that
        matches `harmless` is quoted as a cause, nor any from the first that matches `aftermath` on.
        """
        given = [*secrets, *(value for _, value in secrets_in(env))]
        # PWD, or the name of a file of credentials, is no secret.
        self._secrets = [value for value in given if not os.path.exists(value)]  # noqa: PTH110
        self.exit_code: int | None = None
        self.lines: deque[str] = deque(maxlen=300)
        # Lines with their times, up to a death, whose tracebacks would push its cause out.
        self._last_words: deque[tuple[float, str]] = deque(maxlen=300)
        self._is_aftermath = False
        self._harmless = harmless
        self._aftermath = aftermath
        self._folder = folder
        self._on_line = on_line
        self._partial = b""
        self._ended = asyncio.Event()
        self._stopping: asyncio.Future[None] | None = None
        self._guardian = subprocess.Popen(
            [sys.executable, "-I", "-S", guardian.__file__, str(folder.path), *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            cwd=cwd,
            env={**env, MARKER_VARIABLE: str(folder.path)},
            start_new_session=True,
        )
        assert self._guardian.stdin
        assert self._guardian.stdout
        self._control = self._guardian.stdin
        self._output = self._guardian.stdout
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._output, self._read)

    @property
    def pid(self) -> int:
        """The guardian's process id, which is also the id of the whole tree's session."""
        return self._guardian.pid

    def processes(self) -> list[psutil.Process]:
        found = []
        for pid in guardian.session_members(self.pid):
            with contextlib.suppress(psutil.Error):
                found.append(psutil.Process(pid))
        return found

    def has_ended(self) -> bool:
        return self._ended.is_set() or self._guardian.poll() is not None

    async def wait(self, seconds: float | None = None) -> bool:
        """Wait for the command to end, and say whether it has."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._ended.wait()
        return self.has_ended()

    def send_signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._control.write(bytes([number]))

    def ending(self) -> str:
        """Say how the command ended."""
        return "was killed" if self.exit_code is None else describe_exit(self.exit_code)

    def cause(self) -> str:
        """Quote the lines of the log that name what went wrong, or else its last few."""
        return _quoted(self._causes(self.lines) or list(self.lines)[-8:]) or " (nothing)"

    def recent_cause(self, seconds: float) -> str:
        """Quote the errors of the last `seconds`, if any. A killed process logs none."""
        since = time.monotonic() - seconds
        recent = (line for when, line in self._last_words if when >= since)
        return _quoted(self._causes(line for line in recent if not _MINOR.match(line)))

    def _causes(self, lines: Iterable[str]) -> list[str]:
        """Return the first four and the last four distinct lines that report an error."""
        named = [line for line in dict.fromkeys(lines) if _CAUSE.search(line)]
        if self._harmless:
            named = [line for line in named if not re.search(self._harmless, line, re.I)]
        return named[:4] + named[4:][-4:]

    def forget_log(self) -> None:
        self.lines.clear()
        self._last_words.clear()
        self._is_aftermath = False

    async def stop(self) -> None:
        """End the whole tree at once. A cancelled caller does not interrupt that."""
        if self._stopping is None:
            self._control.close()
            self._stopping = asyncio.ensure_future(self._clean_up())
        await asyncio.shield(self._stopping)

    async def _clean_up(self) -> None:
        # Short of descriptors or threads, we leave it to the guardian and the next start's sweep.
        with contextlib.suppress(OSError, RuntimeError):
            await asyncio.to_thread(self._reap)
        await self.wait(0.5)
        self._loop.remove_reader(self._output)
        self._output.close()
        self._ended.set()

    def _reap(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._guardian.wait(4)
        if self._guardian.returncode != 0:  # it was killed or is stuck, so do its job
            guardian.kill_session(self.pid)
            self._guardian.wait()
        self._folder.remove()

    def _read(self) -> None:
        data = self._output.read(65536)
        *lines, self._partial = (self._partial + (data or b"\n")).split(b"\n")
        self._partial = self._partial[:_MAX_LINE]
        for raw in lines:
            line = scrubbed(raw[:_MAX_LINE].decode(errors="replace").rstrip(), self._secrets)
            match = re.fullmatch(rf"{guardian.EXIT_MARK}(-?\d+)", line)
            if match:
                self.exit_code = int(match[1])
                self._ended.set()
            elif line:
                self.lines.append(line)
                if self._aftermath and re.search(self._aftermath, line):
                    self._is_aftermath = True
                if not self._is_aftermath:
                    self._last_words.append((time.monotonic(), line))
                self._on_line(line)
        if not data:
            self._loop.remove_reader(self._output)
            self._ended.set()
