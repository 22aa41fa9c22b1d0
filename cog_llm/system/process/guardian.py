"""Runs a command, and removes every trace of it when it or our process ends.

    python -I -S guardian.py RUN_FOLDER COMMAND...

mpirun's ranks leave its process group, and a parent-death signal reaches only direct children,
so neither ends a whole tree. The guardian leads a session of its own, adopts orphans, and holds
a pipe from our process that closes however that ends. It uses only the standard library, to start
in milliseconds.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")
# The guardian's last line, since the command's own exit status cannot pass through ours.
EXIT_MARK = "cog-llm guardian: exit "
CORES_VARIABLE = "COG_LLM_RUN_ON_CORES"
_PR_SET_CHILD_SUBREAPER = 36


def _processes() -> Iterator[tuple[int, int, int]]:
    """Yield the id, the parent and the session of each live process."""
    for entry in os.scandir("/proc"):
        if entry.name.isdigit():
            with contextlib.suppress(OSError, ValueError):
                stat = Path(entry.path, "stat").read_bytes()
                state, parent, _, session = stat.rpartition(b")")[2].split()[:4]
                if state not in (b"Z", b"X"):
                    yield int(entry.name), int(parent), int(session)


def session_members(session: int) -> list[int]:
    return [pid for pid, _, sid in _processes() if sid == session and pid != os.getpid()]


def _adopted() -> list[int]:
    return [pid for pid, parent, _ in _processes() if parent == os.getpid()]


def _kill(pids: list[int]) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def _is_tracker(pid: int) -> bool:
    """Say whether this is Python's cleaner, which frees shared memory once its users end."""
    with contextlib.suppress(OSError):
        return b"multiprocessing.resource_tracker" in Path(f"/proc/{pid}/cmdline").read_bytes()
    return False


def kill_session(session: int) -> None:
    """Kill every other process of a session, and wait until they are gone."""
    started = time.monotonic()
    # Bounded, since a process stuck in a driver cannot be killed.
    while (members := session_members(session)) and (waited := time.monotonic() - started) < 10:
        _kill([pid for pid in members if waited > 2 or not _is_tracker(pid)])
        time.sleep(0.01)


def remove_files(folder: Path) -> None:
    """Remove a run folder, and the shared memory that is named after it."""
    for path in (*SHARED_MEMORY.glob(f"{folder.name}*"), folder):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            with contextlib.suppress(OSError):
                path.unlink()


def _watch(command: list[str]) -> int | None:
    """Return the command's exit code, or None once we are told to end it."""
    parent = os.getppid()
    wake_read, wake_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake_write)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    try:
        child = os.posix_spawnp(
            command[0],
            command,
            os.environ,
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
            setsigdef=[signal.SIGPIPE],
        )
    except OSError as error:
        print(f"error: cannot run {command[0]}: {error.strerror}", flush=True)
        return 127
    # A fork of our process would keep the pipe open, so watch the parent's id too.
    while os.getppid() == parent:
        readable = select.select([0, wake_read], [], [], 1)[0]
        if 0 in readable:
            request = os.read(0, 1)
            if not request:
                return None
            os.kill(child, request[0])
        if wake_read in readable and set(os.read(wake_read, 512)) != {signal.SIGCHLD}:
            return None
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                return os.waitstatus_to_exitcode(ended[1])
    return None


def _end_descendants() -> None:
    kill_session(os.getpid())
    # Those that left the session are ours now. One may be a guardian, so let it finish first.
    started = time.monotonic()
    while (orphans := _adopted()) and (waited := time.monotonic() - started) < 10:
        if waited > 3:
            _kill(orphans)
        time.sleep(0.01)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def main(folder: Path, command: list[str]) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        cores = os.environ.pop(CORES_VARIABLE, "")
        if cores:
            os.sched_setaffinity(0, map(int, cores.split(",")))
        (folder / "session").write_text(str(os.getpid()))
        code = _watch(command)
        if code is not None:
            os.write(1, f"\n{EXIT_MARK}{code}\n".encode())
    finally:
        _end_descendants()
        remove_files(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
