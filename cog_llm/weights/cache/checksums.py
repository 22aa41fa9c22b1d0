"""Finding a cached file that is damaged at its right size, without reading gigabytes at each start.

A small file is read whole, and a large one in samples. A large one that we computed is also read
whole if something has written to it since.
"""

import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from .disk import write_atomically

DIGESTS = ".digests.json"
_WHOLE_BELOW = 16 << 20
_SAMPLES = 64
_SAMPLE_BYTES = 4096
_BLOCK_BYTES = 1 << 17
_SECOND = 10**9
_TEXTS = (".xml", ".json", ".jinja")
_TENSORS = (".bin", ".safetensors", ".engine")

# A file's quick checksum, the checksum of all its bytes if we took one, and its modification time.
Digest = tuple[int, int | None, int]


def write_digests(folder: Path, names: Iterable[str], *, in_full: bool) -> None:
    """Record the files' checksums. `in_full` adds a checksum of all the bytes of large files."""
    digests: dict[str, Digest] = {}
    for name in names:
        path = folder / name
        stat = path.stat()
        whole = _checksum(blocks(path)) if in_full and stat.st_size >= _WHOLE_BELOW else None
        digests[name] = (_quick_checksum(path), whole, stat.st_mtime_ns)
    (folder / DIGESTS).write_text(json.dumps(digests))


def changed_files(folder: Path, names: Iterable[str]) -> list[str]:
    """Return the files that no longer match their recorded checksums."""
    try:
        digests: dict[str, Digest] = json.loads((folder / DIGESTS).read_text())
    except FileNotFoundError:  # the first release kept none
        return [name for name in names if looks_zeroed(folder / name)]
    changed = []
    touched = {}
    for name in names:
        quick, whole, written = digests[name]
        path = folder / name
        now = path.stat().st_mtime_ns
        # An image's layers and most archives keep only whole seconds.
        is_touched = whole is not None and now not in (written, written // _SECOND * _SECOND)
        if _quick_checksum(path) != quick or (is_touched and _checksum(blocks(path)) != whole):
            changed.append(name)
        elif is_touched:
            touched[name] = (quick, whole, now)
    if touched and not changed:  # record the new times, so that a copied cache is read only once
        with contextlib.suppress(OSError):  # a baked cache may be read-only
            write_atomically(folder / DIGESTS, json.dumps(digests | touched))
    return changed


def looks_zeroed(path: Path) -> bool:
    """Guess whether a file that has no recorded checksum was overwritten with zeros."""
    if path.name.startswith("._"):  # macOS puts one of these, full of zeros, beside each file
        return False
    if path.suffix in _TEXTS:
        return any(bytes(16) in sample for sample in samples(path))
    if path.suffix not in _TENSORS:
        return False
    blank = [not sample.strip(b"\0") for sample in samples(path)]
    if path.suffix == ".safetensors":  # an adapter's tensors may well be zeros, but not its header
        return any(blank[:1])
    return 2 * sum(blank) > len(blank)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _quick_checksum(path: Path) -> int:
    return _checksum(blocks(path) if path.stat().st_size < _WHOLE_BELOW else samples(path))


def _checksum(pieces: Iterable[bytes]) -> int:
    value = 0
    for piece in pieces:
        value = zlib.crc32(piece, value)
    return value


def blocks(path: Path, size: int = _BLOCK_BYTES) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        while block := file.read(size):
            yield block


def samples(path: Path) -> Iterator[bytes]:
    """Yield evenly spread pieces of the file, from its first bytes to its last."""
    size = path.stat().st_size
    last = max(size - _SAMPLE_BYTES, 0)
    with path.open("rb", buffering=0) as file:
        for start in sorted({last * n // (_SAMPLES - 1) for n in range(_SAMPLES) if size}):
            yield os.pread(file.fileno(), _SAMPLE_BYTES, start)
