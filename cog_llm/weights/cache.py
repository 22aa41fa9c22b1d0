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

from ..errors import StorageError
from ..system.log import logger, size_text

# Part of every entry's path. A change to the layout of entries needs a new one.
FORMAT = "v1"
INVENTORY = ".inventory.json"
# Beside an entry: a file that names its origins, and its builder's lock.
ORIGINS, LOCK = ".origins", ".lock"
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class NotCached(Exception):
    """The entry would have to be built, and this process was told not to."""


def slug(label: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", label)[-60:].strip("-")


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
        digest = hashlib.sha256(json.dumps(list(key)).encode()).hexdigest()[:20]
        folder = self.root / FORMAT / kind / "-".join(filter(None, (slug(label), digest)))
        if not (self.hold(folder) and _is_whole(folder)):
            if not self.may_build:
                raise NotCached
            with storage_errors(self.root), _locked(folder):
                if not _is_whole(folder):
                    _build(folder, build)
                    folder.with_suffix(ORIGINS).write_text(json.dumps(list(origins)))
                self.hold(folder)
        return folder

    def hold(self, folder: Path) -> bool:
        """Keep the folder from being removed, if it is an entry."""
        try:
            self.holds.append(Hold(folder))
        except OSError:
            return False
        return True


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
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


def _build(folder: Path, build: Callable[[Path], None]) -> None:
    staging = folder.with_suffix(".partial")
    for stale in (folder, staging):
        shutil.rmtree(stale, ignore_errors=True)
    staging.mkdir()
    try:
        build(staging)
        (staging / INVENTORY).unlink(missing_ok=True)  # the source may be a copy of an entry
        (staging / INVENTORY).write_text(json.dumps(file_sizes(staging)))
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _is_whole(folder: Path) -> bool:
    """Sizes expose a file that was removed, or that a power cut left short."""
    try:
        return not first_damaged(folder, json.loads((folder / INVENTORY).read_text()))
    except (OSError, ValueError, AttributeError):
        return False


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
    if (free := free_space(place)) < size:
        raise StorageError(
            f"{purpose} needs {size_text(size)}, but the disk of {place} has only "
            f"{size_text(free)} free. Free some space, or use another disk (see cache_dir)."
        )


@contextlib.contextmanager
def storage_errors(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in DISK_FULL
        problem = "the disk is full" if full else os.strerror(error.errno or errno.EIO)
        raise StorageError(
            f"Cannot use {error.filename or place}: {problem}. Fix that, or use another folder "
            "(see cache_dir)."
        ) from error
