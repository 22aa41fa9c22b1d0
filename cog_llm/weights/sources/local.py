"""Identifying files on this machine by their bytes.

A path, a size and a time of change prove nothing: `tar` and `cp -p` set the time. So whatever is
made from local files is keyed by their SHA-256. That is remembered under their inodes and status
change times, which no program can set, so that a later start need not read them again.
"""

import hashlib
import json
import time
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from ...errors import CorruptWeights
from ..cache import Cache, storage_errors
from ..digests import blocks, samples

HASHED_AT_EACH_START = 32 << 20  # bytes
_READ_WHOLE_BELOW = 1 << 20
_SECOND = 10**9


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _status(path: Path) -> list[object]:
    stat = path.stat()
    return [str(path.absolute()), stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns]


class LocalFiles:
    def __init__(self, name: str, paths: Iterable[Path], cache: Cache) -> None:
        self._name = name
        self._paths = sorted(paths)
        self._cache = cache
        self._statuses = [_status(path) for path in self._paths]
        self._digests: list[str] | None = None
        cache.guards.append(self._check_unchanged)

    @property
    def stamp(self) -> str:
        """A text that changes whenever one of the files is written or replaced."""
        return repr([self._statuses, self._fingerprint])

    def sha256(self) -> str:
        """Return the digest of a single file, or else that of the files' names and digests."""
        if self._digests is None:
            with storage_errors(Path(self._name)):
                self._digests = self._remembered_digests()
        if len(self._paths) == 1:
            return self._digests[0]
        listing = [[path.name for path in self._paths], self._digests]
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()

    def version(self) -> str:
        """Describe the bytes. Files that an engine loads in place are not read through for this."""
        if self._digests is None:
            return f"fingerprint {self._fingerprint}"
        return f"sha256 {self.sha256()}"

    @cached_property
    def _fingerprint(self) -> str:
        total = hashlib.sha256()
        for path in self._paths:
            size = path.stat().st_size
            total.update(json.dumps([path.name, size]).encode())
            for piece in blocks(path) if size < _READ_WHOLE_BELOW else samples(path):
                total.update(piece)
        return total.hexdigest()[:16]

    def _remembered_digests(self) -> list[str]:
        if sum(path.stat().st_size for path in self._paths) <= HASHED_AT_EACH_START:
            return [sha256_of(path) for path in self._paths]

        def write(staging: Path) -> None:
            self._wait_for_the_clock()
            digests = [sha256_of(path) for path in self._paths]
            (staging / "sha256.json").write_text(json.dumps(digests))

        label = Path(self._name).name
        entry = self._cache.entry("checksums", label, [self.stamp], write, [self._name])
        digests: list[str] = json.loads((entry / "sha256.json").read_text())
        return digests

    def _wait_for_the_clock(self) -> None:
        """A second write within one tick of the file system's clock would leave no sign."""
        changed = max(path.stat().st_ctime_ns for path in self._paths)
        tick = 2 * _SECOND if changed % _SECOND == 0 else _SECOND // 50
        age = max(time.time_ns() - changed, 0)
        time.sleep(max(tick - age, 0) / _SECOND)

    def _check_unchanged(self) -> None:
        now = [_status(path) for path in self._paths if path.exists()]
        if now != self._statuses:
            raise CorruptWeights(
                f"{self._name} changed while it was being read. Start again once it is whole."
            )
