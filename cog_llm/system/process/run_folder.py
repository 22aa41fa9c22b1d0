"""A private folder for one child process, and the sweep of those that a crash left behind."""

import contextlib
import fcntl
import os
import tempfile
from pathlib import Path

from ...errors import StorageError
from . import guardian

PREFIX = "cog-llm-run-"
MARKER_VARIABLE = "COG_LLM_RUN"


class RunFolder:
    """A temporary folder. It is locked while its owner lives, so a later start can tell."""

    def __init__(self) -> None:
        try:
            sweep()
            self.path = Path(tempfile.mkdtemp(prefix=PREFIX))
            # Locked before it has its name, so that no sweep sees it unlocked.
            self._lock = (self.path / "lock.new").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            (self.path / "lock.new").rename(self.path / "lock")
        except OSError as error:
            raise StorageError(
                f"Cannot make a temporary folder: {error}. Free some space or set TMPDIR."
            ) from None

    def remove(self) -> None:
        guardian.remove_files(self.path)
        self._lock.close()


def sweep() -> None:
    """Remove this user's run folders whose owners have died, and end what they left running."""
    for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError), (folder / "lock").open() as lock:
            if folder.lstat().st_uid == os.getuid():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _kill_survivors(folder)
                guardian.remove_files(folder)


def _kill_survivors(folder: Path) -> None:
    """End an engine whose guardian was killed together with its owner."""
    marker = f"{MARKER_VARIABLE}={folder}".encode()
    with contextlib.suppress(OSError, ValueError):
        session = int((folder / "session").read_text())
        # The id may since have gone to a stranger, who would not carry our marker.
        for pid in guardian.session_members(session):
            with contextlib.suppress(OSError):
                if marker in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                    guardian.kill_session(session)
                    return
