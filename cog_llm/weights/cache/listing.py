"""Listing what the cache holds, and removing from it what no process uses."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...system.resource_errors import shortage_behind
from . import storage_errors
from .store import FORMAT, INVENTORY, LOCK, ORIGINS, slug

# Each kind of entry, by the name of its folder, as `cache list` calls it.
_KINDS = {
    "hub": "Hub files",
    "tarballs": "unpacked",
    "openvino": "converted",
    "gguf": "GGUF tokenizer",
    "merged": "merged",
    "adapters": "adapter",
    "compiled": "compiled",
    "vocabularies": "vocabulary",
    "checksums": "checksum",
    "links": "links",
}
_UNFINISHED = "unfinished"
_DOWNLOADS = "Hub download"


@dataclass(frozen=True, slots=True)
class CacheItem:
    """One row of `cache list`: an entry, an unfinished one, or a download from the Hub."""

    path: Path
    kind: str  # in words
    origins: Sequence[str]
    size: int
    last_used: float
    lock_entries: Sequence[Path]  # the entries whose locks say that it is in use

    def is_from(self, model: str) -> bool:
        """Say whether it was made from this model, which is a Hub id, a URL or a path."""
        paths = [os.path.realpath(name) for name in self.origins if name.startswith("/")]
        if model in self.origins or os.path.realpath(model) in paths:
            return True
        # An entry without a list of origins has only its label to go by.
        label = self.path.name.rpartition("-")[0]
        name = Path(model).name
        labels = (slug(model), slug(f"{name}-f16"), slug(f"{name}-int8"))
        return label == self.origins[0] and label in labels

    @property
    def is_in_use(self) -> bool:
        with self.claimed() as is_free:
            return not is_free

    @contextlib.contextmanager
    def claimed(self) -> Iterator[bool]:
        """Yield whether it is free. If so, nobody can begin to use or build it meanwhile."""
        with contextlib.ExitStack() as stack:
            yield all(
                _try_lock(entry / INVENTORY, stack) and _try_lock(entry.with_suffix(LOCK), stack)
                for entry in self.lock_entries
            )

    def delete(self) -> None:
        """Remove its files. Call this while it is claimed."""
        with storage_errors(self.path):
            if not self.path.is_dir():
                self.path.unlink(missing_ok=True)
                return
            (self.path / INVENTORY).unlink(missing_ok=True)  # so that half of it is never used
            shutil.rmtree(self.path)
            if self.kind != _UNFINISHED:
                self.path.with_name(self.path.name + ORIGINS).unlink(missing_ok=True)


def _try_lock(lock: Path, stack: contextlib.ExitStack) -> bool:
    """Lock the file until `stack` closes. Return False if another process has it locked."""
    try:
        fcntl.flock(stack.enter_context(lock.open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:  # there is no such file, or this file system has no locks
        shortage = shortage_behind(error)
        if shortage:
            raise shortage.error(lock) from error
    return True


def list_stored(root: Path) -> list[CacheItem]:
    """List the cache, the most recently used first. A file with several links counts once."""
    seen: set[tuple[int, int]] = set()
    found = []
    for path in sorted((root / FORMAT).glob("*/*")):
        if path.parent.name in _KINDS and path.suffix not in (LOCK, ORIGINS):
            entry = path.with_name(path.name.partition(".")[0])
            kind = _KINDS[path.parent.name] if path == entry else _UNFINISHED
            used = _last_use(path)
            found.append(CacheItem(path, kind, _origins(entry), _size(path, seen), used, [entry]))
    entries = found.copy()
    for path in sorted((root / "huggingface").glob("models--*")):
        repo = path.name.removeprefix("models--").replace("--", "/")
        users = [item for item in entries if item.is_from(repo)]
        used = max([item.last_used for item in users], default=_last_use(path))
        locks = list(dict.fromkeys(entry for item in users for entry in item.lock_entries))
        found.append(CacheItem(path, _DOWNLOADS, [repo], _size(path, seen), used, locks))
    return sorted(found, key=lambda item: -item.last_used)


def shared_downloads(stored: Iterable[CacheItem]) -> dict[str, int]:
    """Return the size of these models in the Hub's own cache, which other programs use too."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repos = {name for item in stored if item.kind == _KINDS["hub"] for name in item.origins}
    folders = {repo: Path(HF_HUB_CACHE, f"models--{repo.replace('/', '--')}") for repo in repos}
    return {repo: _size(path, set()) for repo, path in sorted(folders.items()) if path.is_dir()}


def _origins(entry: Path) -> list[str]:
    try:
        return [str(name) for name in json.loads(entry.with_suffix(ORIGINS).read_text())]
    except (OSError, ValueError, TypeError):  # the first release kept none
        return [entry.name.rpartition("-")[0] or "?"]


def _last_use(path: Path) -> float:
    with contextlib.suppress(OSError):
        return (path / INVENTORY).stat().st_atime
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return 0


def _size(path: Path, seen: set[tuple[int, int]]) -> int:
    """Add up the files whose inodes are not yet in `seen`, and put them there."""
    files = [Path(folder, name) for folder, _, names in os.walk(path) for name in names]
    total = 0
    for file in files if path.is_dir() else [path]:
        with contextlib.suppress(OSError):
            stat = file.lstat()
            inode = (stat.st_dev, stat.st_ino)
            if inode not in seen:
                seen.add(inode)
                total += stat.st_size
    return total
