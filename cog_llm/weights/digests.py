"""Finding a cached file that is damaged at its right size, without reading gigabytes at each start.

A small file is read whole, and a large one in samples. A large one that we computed is also read
whole if something has written to it since.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

NAME = ".digests.json"
_WHOLE_BELOW = 16 << 20
_SAMPLES = 64
_SAMPLE_BYTES = 4096
_BLOCK_BYTES = 1 << 17
_SECOND = 10**9
_TEXTS = (".xml", ".json", ".jinja")
_TENSORS = (".bin", ".safetensors", ".engine")

# A file's checksum as a start takes it, that of all its bytes if we have it, and its time.
Digest = tuple[int, int | None, int]


def write_digests(folder: Path, names: Iterable[str], *, in_full: bool) -> None:
    def digest(path: Path) -> Digest:
        stat = path.stat()
        whole = _checksum(blocks(path)) if in_full and stat.st_size >= _WHOLE_BELOW else None
        return _quick_checksum(path), whole, stat.st_mtime_ns

    (folder / NAME).write_text(json.dumps({name: digest(folder / name) for name in names}))


def changed_files(folder: Path, names: Iterable[str]) -> list[str]:
    try:
        digests: dict[str, Digest] = json.loads((folder / NAME).read_text())
    except FileNotFoundError:  # the first release kept none
        return [name for name in names if looks_zeroed(folder / name)]
    changed = []
    touched = {}
    for name in names:
        (quick, whole, written) = digests[name]
        path = folder / name
        now = path.stat().st_mtime_ns
        # An image's layers and most archives keep only whole seconds.
        is_touched = whole is not None and now not in (written, written // _SECOND * _SECOND)
        if _quick_checksum(path) != quick or (is_touched and _checksum(blocks(path)) != whole):
            changed.append(name)
        elif is_touched:
            touched[name] = quick, whole, now
    if touched and not changed:
        _rewrite(folder, digests | touched)  # so that a copied cache is read whole only once
    return changed


def _rewrite(folder: Path, digests: dict[str, Digest]) -> None:
    new = folder / f"{NAME}.{os.urandom(4).hex()}"
    with contextlib.suppress(OSError):  # a baked cache may be read-only
        try:
            new.write_text(json.dumps(digests))
            new.replace(folder / NAME)
        finally:
            new.unlink(missing_ok=True)


def looks_zeroed(path: Path) -> bool:
    """For a file that we have no checksum of."""
    if path.name.startswith("._"):  # macOS puts one of these, full of zeros, beside each file
        return False
    if path.suffix in _TEXTS:
        return any(bytes(16) in sample for sample in samples(path))
    blank = [not sample.strip(b"\0") for sample in samples(path)] if path.suffix in _TENSORS else []
    if path.suffix == ".safetensors":  # an adapter's tensors may well be zeros, but not its header
        return any(blank[:1])
    return 2 * sum(blank) > len(blank)


def _quick_checksum(path: Path) -> int:
    return _checksum(blocks(path) if path.stat().st_size < _WHOLE_BELOW else samples(path))


def _checksum(pieces: Iterable[bytes]) -> int:
    value = 0
    for piece in pieces:
        value = zlib.crc32(piece, value)
    return value


def blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            yield block


def samples(path: Path) -> Iterator[bytes]:
    """Evenly spread, from the file's first bytes to its last."""
    size = path.stat().st_size
    last = max(size - _SAMPLE_BYTES, 0)
    with path.open("rb", buffering=0) as file:
        for start in sorted({last * n // (_SAMPLES - 1) for n in range(_SAMPLES) if size}):
            yield os.pread(file.fileno(), _SAMPLE_BYTES, start)
