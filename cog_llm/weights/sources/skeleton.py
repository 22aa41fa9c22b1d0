"""A model's skeleton: its small files, and empty files of the right size in place of its weights.

It is enough to check and to size the model, and takes a few megabytes to read. A GGUF file keeps
its header. Only a cache that `skips_weights` has skeletons, and it is thrown away afterwards.
"""

import io
import os
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ...config.files import read_model_json
from ...errors import CorruptWeights
from ..gguf.header import MAGIC, has_whole_metadata
from ..manifest import NAME
from ..model import WEIGHTS_FILE, leads_outside
from .archive import check_start, decompressor_for, members_of, naming_damage
from .download import open_remote
from .hashing_reader import HashingReader
from .remote_file import RemoteFile

_BLOCK_BYTES = 1 << 20
_MAX_KEPT_BYTES = 100 << 20  # of any file but an adapter's


class NeedsDownload(Exception):
    """The small files cannot be had without the weights. The text says why."""


def from_url(url: str, target: Path, gguf_name: str) -> None:
    with open_remote(url, is_quick=True) as file:
        facts = file.probe()
        if facts.size and facts.has_ranges:
            ranges = io.BufferedReader(_Ranges(file, facts.size, facts.version), _BLOCK_BYTES)
            from_stream(ranges, facts.size, target, gguf_name)
            return

        def read_start() -> None:
            with HashingReader(file.read(None, facts.version)) as stream:
                from_stream(stream, facts.size or 0, target, gguf_name, can_skip=False)

        file.retrying(read_start)


def from_stream(
    stream: Any, size: int, target: Path, gguf_name: str = "", *, can_skip: bool = True
) -> None:
    """Write the skeleton of a tarball, or with `gguf_name` of a GGUF file, into `target`."""
    start = stream.peek(512)[:512]
    check_start(start)
    if gguf_name and start.startswith(MAGIC):
        write_gguf_header(stream, size, target / gguf_name)
        return
    decompress = decompressor_for(start)
    with naming_damage():
        archive = decompress(stream) if decompress else stream
        _write_members(members_of(archive, target), can_skip=can_skip and not decompress)


def _write_members(members: Iterator[tuple[tarfile.TarInfo, Path, Any]], *, can_skip: bool) -> None:
    for member, path, content in members:
        if member.issym() or member.islnk():
            raise NeedsDownload("its tarball has links")
        if not member.isfile():
            continue
        if path.suffix == ".gguf":
            write_gguf_header(content, member.size, path)
        elif _is_kept(path.name, member.size):
            with path.open("wb") as file:
                shutil.copyfileobj(content, file)
            continue
        else:
            _write_hole(path, member.size)
        if not can_skip and member.size > _BLOCK_BYTES:
            _write_the_rest(path.parent)
            return


def _is_kept(name: str, size: int) -> bool:
    is_small = size < _MAX_KEPT_BYTES and not WEIGHTS_FILE.fullmatch(name)
    return is_small or name.startswith("adapter_model.")


def _write_the_rest(folder: Path) -> None:
    """Add the files that the manifest lists, if they are all weights."""
    sizes = read_model_json(folder / NAME).get("files")
    if not isinstance(sizes, dict):
        raise NeedsDownload("its tarball can only be read in order, and `pack` did not make it")
    for name, size in sizes.items():
        if leads_outside(name) or not isinstance(size, int) or size < 0:
            raise CorruptWeights(f"{NAME} is not a manifest. Pack the weights again.")
        if not (folder / name).exists():
            if not WEIGHTS_FILE.fullmatch(name):
                raise NeedsDownload("its tarball has small files after the weights")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            _write_hole(folder / name, size)


def write_gguf_header(content: IO[bytes], size: int, path: Path) -> None:
    """Copy a GGUF file as far as its metadata goes."""
    start = content.read(_BLOCK_BYTES)
    while not has_whole_metadata(start) and len(start) < _MAX_KEPT_BYTES:
        more = content.read(len(start))
        if not more:
            break
        start += more
    path.write_bytes(start)
    os.truncate(path, max(size, len(start)))


def _write_hole(path: Path, size: int) -> None:
    path.touch()
    os.truncate(path, size)


class _Ranges(io.RawIOBase):
    """A remote file that can be read at any place."""

    def __init__(self, file: RemoteFile, size: int, version: str | None) -> None:
        self._file = file
        self._size = size
        self._version = version
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        span = (self._position, min(self._position + len(buffer), self._size))
        if span[0] >= span[1]:
            return 0
        data = self._file.retrying(lambda: b"".join(self._file.read(span, self._version)))
        data = data[: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
