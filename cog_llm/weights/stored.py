"""What the cache holds, and removing from it what no process uses."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..system.resource_errors import shortage_behind
from .cache import FORMAT, INVENTORY, LOCK, ORIGINS, slug, storage_errors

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
class Stored:
    path: Path
    kind: str  # in words
    origins: Sequence[str]
    size: int
    last_used: float
    users: Sequence[Path]  # the entries whose locks say that it is in use

    def is_from(self, model: str) -> bool:
        """An entry without a list of origins has only its label to go by."""
        labels = [slug(model), *(slug(f"{Path(model).name}-{p}") for p in ("f16", "int8"))]
        paths = [os.path.realpath(name) for name in self.origins if name.startswith("/")]
        is_labelled = self.path.name.rpartition("-")[0] == self.origins[0] in labels
        return is_labelled or model in self.origins or os.path.realpath(model) in paths

    @property
    def is_in_use(self) -> bool:
        with self.claimed() as is_free:
            return not is_free

    @contextlib.contextmanager
    def claimed(self) -> Iterator[bool]:
        """Yields whether it is free. If so, nobody can begin to use or build it meanwhile."""
        with contextlib.ExitStack() as stack:
            locks = [lock for e in self.users for lock in (e / INVENTORY, e.with_suffix(LOCK))]
            yield all(_take(lock, stack) for lock in locks)

    def delete(self) -> None:
        """Call this while it is claimed."""
        with storage_errors(self.path):
            if not self.path.is_dir():
                return self.path.unlink(missing_ok=True)
            (self.path / INVENTORY).unlink(missing_ok=True)  # so that half of it is never used
            shutil.rmtree(self.path)
            if self.kind != _UNFINISHED:
                self.path.with_name(self.path.name + ORIGINS).unlink(missing_ok=True)
        return None


def _take(lock: Path, stack: contextlib.ExitStack) -> bool:
    try:
        fcntl.flock(stack.enter_context(lock.open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:  # there is no such file, or this file system has no locks
        shortage = shortage_behind(error)
        if shortage:
            raise shortage.error(lock) from error
    return True


def list_stored(root: Path) -> list[Stored]:
    """The most recently used come first. A file with several links counts once."""
    seen: set[tuple[int, int]] = set()
    found = []
    for path in sorted((root / FORMAT).glob("*/*")):
        if path.parent.name in _KINDS and path.suffix not in (LOCK, ORIGINS):
            entry = path.with_name(path.name.partition(".")[0])
            kind = _KINDS[path.parent.name] if path == entry else _UNFINISHED
            used = _last_use(path)
            found.append(Stored(path, kind, _origins(entry), _size(path, seen), used, [entry]))
    entries = found.copy()
    for path in sorted((root / "huggingface").glob("models--*")):
        repo = path.name.removeprefix("models--").replace("--", "/")
        users = [item for item in entries if item.is_from(repo)]
        used = max([item.last_used for item in users], default=_last_use(path))
        locks = list(dict.fromkeys(entry for item in users for entry in item.users))
        found.append(Stored(path, _DOWNLOADS, [repo], _size(path, seen), used, locks))
    return sorted(found, key=lambda item: -item.last_used)


def shared_downloads(stored: Iterable[Stored]) -> dict[str, int]:
    """The size of these models in the Hub's own cache, which other programs use too."""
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
    files = [Path(folder, name) for folder, _, names in os.walk(path) for name in names]
    total = 0
    for file in files if path.is_dir() else [path]:
        with contextlib.suppress(OSError):
            stat = file.lstat()
            total += 0 if (stat.st_dev, stat.st_ino) in seen else stat.st_size
            seen.add((stat.st_dev, stat.st_ino))
    return total
