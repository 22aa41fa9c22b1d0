"""A cache of folders, in which an entry is either whole or absent."""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ...errors import StorageError
from ...system.log import logger, size_text
from ...system.resource_errors import naming_shortages, shortage_behind
from .. import digests

# Part of every entry's path. A change to the layout of entries needs a new one.
FORMAT = "v1"
INVENTORY = ".inventory.json"
# Beside an entry: a file that names its origins, and its builder's lock.
ORIGINS = ".origins"
LOCK = ".lock"
# The entries that we compute. Reading one whole is little beside the work of making it.
_COMPUTED = ("openvino", "vocabularies", "merged")


class NotCached(Exception):
    """The entry would have to be built, and this process was told not to."""


def slug(label: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", label)[-60:].strip("-")


def key_digest(key: Sequence[object]) -> str:
    return hashlib.sha256(json.dumps(list(key)).encode()).hexdigest()[:20]


class Hold:
    """A shared lock on an entry, which `cache remove` respects. It ends with this object.

    Taking one sets the inventory's time of access, which stands for the entry's last use.
    """

    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder / INVENTORY, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        with contextlib.suppress(OSError):  # a baked cache may be read-only
            os.utime(descriptor, ns=(time.time_ns(), os.fstat(descriptor).st_mtime_ns))


class Cache:
    def __init__(self, root: Path, *, may_build: bool = True) -> None:
        self.root = root
        self.may_build = may_build
        self.holds: list[Hold] = []  # on every entry that it has given out
        self.damaged: set[Path] = set()  # the files for which it has built an entry again
        # Each raises if the files that an entry is being made from have changed meanwhile.
        self.guards: list[Callable[[], None]] = []
        # Each asks a source, and returns whether the copy that was given out is outdated.
        self.checks: list[Callable[[], bool]] = []
        self.on_success: list[Callable[[], None]] = []
        self.outage: str | None = None  # why a copy that may lack files was taken

    def commit(self) -> None:
        """Record the versions that were fetched, now that they have proved whole."""
        with storage_errors(self.root):
            while self.on_success:
                self.on_success.pop()()

    def path_of(self, kind: str, label: str, key: Sequence[object]) -> Path:
        return self.root / FORMAT / kind / "-".join(filter(None, (slug(label), key_digest(key))))

    def entry(
        self,
        kind: str,
        label: str,
        key: Sequence[object],
        build: Callable[[Path], None],
        origins: Sequence[str],
    ) -> Path:
        """Return the folder for `key`. If there is none, `build` fills one first.

        `origins` are the names of the models that it is made from, and must be safe to show.
        """
        folder = self.path_of(kind, label, key)
        with storage_errors(self.root):
            if self.hold(folder) and not _damaged_files(folder):
                return folder
            if not self.may_build:
                raise NotCached
            with locked(folder):
                damaged = _damaged_files(folder)
                if damaged:
                    if damaged != [INVENTORY]:
                        logger.warning("%s is damaged, and is made again.", folder / damaged[0])
                    self.damaged |= {folder / name for name in damaged}
                    _build(folder, build, self.guards, in_full=kind in _COMPUTED)
                    with contextlib.suppress(OSError):  # the entry is whole without it
                        folder.with_suffix(ORIGINS).write_text(json.dumps(list(origins)))
                self.hold(folder)
        return folder

    def hold(self, folder: Path) -> bool:
        """Keep the folder from being removed, if it is an entry."""
        try:
            self.holds.append(Hold(folder))
        except OSError as error:
            if shortage_behind(error):
                raise
            return False
        return True


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes from building or removing the entry."""
    from filelock import FileLock, Timeout

    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_suffix(LOCK))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        logger.info("Waiting for another process that is preparing the same weights")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _build(
    folder: Path,
    build: Callable[[Path], None],
    guards: Sequence[Callable[[], None]],
    *,
    in_full: bool,
) -> None:
    staging = folder.with_suffix(".partial")
    for stale in (folder, staging):
        shutil.rmtree(stale, ignore_errors=True)
    staging.mkdir()
    try:
        build(staging)
        for guard in guards:
            guard()
        for name in (INVENTORY, digests.NAME):
            (staging / name).unlink(missing_ok=True)  # the source may be a copy of an entry
        sizes = file_sizes(staging)
        digests.write_digests(staging, sizes, in_full=in_full)
        (staging / INVENTORY).write_text(json.dumps(sizes))
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _damaged_files(folder: Path) -> list[str]:
    """Those that were removed, or that a power cut left short or full of zeros."""
    try:
        sizes = json.loads((folder / INVENTORY).read_text())
        short = [name for name, size in sizes.items() if first_damaged(folder, {name: size})]
        return short or digests.changed_files(folder, sizes)
    except (OSError, ValueError, AttributeError, LookupError, TypeError) as error:
        if shortage_behind(error):  # which says nothing of the entry, and must not cost it
            raise
        return [INVENTORY]


def file_sizes(folder: Path) -> dict[str, int]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): path.stat().st_size for path in files}


def first_damaged(folder: Path, sizes: dict[str, int]) -> str | None:
    for name, size in sizes.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            return name
    return None


def free_space(place: Path) -> int:
    existing = next(path for path in (place, *place.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    return shutil.disk_usage(existing).free


def require_space(place: Path, size: int, purpose: str) -> None:
    free = free_space(place)
    if free < size:
        raise StorageError(
            f"{purpose} needs {size_text(size)}, but the disk of {place} has only "
            f"{size_text(free)} free. Free some space, or use another disk (see cache_dir)."
        )


@contextlib.contextmanager
def storage_errors(place: Path) -> Iterator[None]:
    try:
        with naming_shortages(place):
            yield
    except OSError as error:
        problem = os.strerror(error.errno or errno.EIO)
        raise StorageError(
            f"Cannot use {error.filename or place}: {problem}. Fix that, or use another folder "
            "(see cache_dir)."
        ) from error
