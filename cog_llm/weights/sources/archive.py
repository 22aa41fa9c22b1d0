"""Hashing and unpacking a tarball that may be damaged or hostile, in one pass and flat memory."""

import bz2
import contextlib
import errno
import gzip
import lzma
import os
import shutil
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, Self

import zstandard

from ...errors import BadArchive, ChecksumMismatch, brief
from ...system.timeline import phase
from ..cache import require_space
from ..cache.checksums import blocks
from ..gguf.header import MAGIC
from ..model import WEIGHTS_FILE
from ..progress import ByteProgress
from .hashing_reader import HashingReader

_BUFFER = 1 << 20
_MAX_DEPTH = 100  # making and removing folders both recurse
_EXTENDED = (b"L", b"K", b"x", b"X", b"g")  # the types of header whose data tarfile reads whole
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError, ValueError)
# What the archive's own names cause, and not the disk.
_BAD_NAMES = (errno.EEXIST, errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG)

# Creates the file for a member, given the offset and the size of its bytes in the stream.
CreateFile = Callable[[Path, int, int], None]
# Gets the folder of each file of weights, before that file is written.
BeforeWeights = Callable[[Path], None]


def _open_zstd(file: IO[bytes]) -> IO[bytes]:
    decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
    return decompressor.stream_reader(file, read_across_frames=True)


# By the bytes that a file starts with.
_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"BZh": bz2.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"\x50\x2a\x4d\x18": _open_zstd,  # pzstd starts with a skippable frame
}


def decompressor_for(start: bytes) -> Any:
    """Return what opens a file that starts with these bytes, or None if it is not compressed."""
    return next((v for k, v in _DECOMPRESSORS.items() if start.startswith(k)), None)


class _StrictHeader(tarfile.TarInfo):
    """Refuses the damaged headers that tarfile would accept, or take for the archive's end."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        header = super().frombuf(buf, encoding, errors)
        if header.size < 0 or (header.type in _EXTENDED and header.size > _BUFFER):
            raise tarfile.ReadError("a header has an impossible size")
        return header

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except (IndexError, RecursionError):  # a sparse file's map is cut, or headers never end
            raise tarfile.ReadError("a header is invalid") from None
        except tarfile.HeaderError as error:
            # tarfile takes any bad header for the end, so an archive cut between files would pass.
            if type(error).__name__ != "EOFHeaderError":
                raise tarfile.ReadError(str(error)) from None
            raise


def check_start(start: bytes) -> None:
    """Refuse a file that is commonly mistaken for a tarball, given its first bytes."""
    text = start.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if start[257:262] == b"ustar":
        return
    for marks, kind, advice in (
        ((b"<", b"{"), "a web page or an error message", "Use the URL of the file itself"),
        ((b"pk\x03\x04",), "a zip file", "Make a tarball with `cog-llm pack`"),
        ((b"version https://git-lfs",), "a Git LFS pointer", "Use the file it points to"),
    ):
        if text.startswith(marks):
            raise BadArchive(f"The weights are {kind}, not a tarball. {advice}.")


def compare_checksums(found: str, checksum: str) -> None:
    if found != checksum:
        raise ChecksumMismatch(
            f"The file's SHA-256 is {found}, not {checksum}. Upload it again, or correct the "
            "#sha256= in its address."
        )


def unpack_file(
    tarball: Path, target: Path, checksum: str | None, before_weights: BeforeWeights
) -> None:
    """Check and extract a tarball that is on this machine."""
    size = tarball.stat().st_size
    require_space(target, size, "Unpacking the weights")

    def chunks() -> Iterator[bytes]:
        for block in blocks(tarball, _BUFFER):
            progress.update(len(block))
            yield block

    with (
        phase("Unpacked", "unpacking the weights"),
        ByteProgress(desc="Unpacking", total=size) as progress,
    ):
        unpack(chunks(), target, checksum, before_weights)


def _create_empty(path: Path, offset: int, size: int) -> None:
    require_space(path, size, f"Unpacking {brief(path.name)}")
    path.touch()


def unpack(
    chunks: Iterator[bytes],
    target: Path,
    checksum: str | None,
    before_weights: BeforeWeights,
    create_file: CreateFile = _create_empty,
    gguf_name: str | None = None,
) -> str:
    """Extract a plain or compressed tarball into `target` as it comes, and return its SHA-256.

    What is in `target` is unverified until this returns. With `gguf_name`, a GGUF file is taken
    too, and written under that name.
    """
    with HashingReader(chunks) as reader:
        start = reader.peek(512)
        check_start(start)
        try:
            if gguf_name and start.startswith(MAGIC):
                create_file(target / gguf_name, 0, sys.maxsize)
                _write(reader, target / gguf_name)
            else:
                _extract(reader, target, before_weights, create_file)
        except BadArchive:
            if checksum:  # which tells a damaged copy from a tarball that was badly made
                compare_checksums(reader.sha256(), checksum)
            raise
        digest = reader.sha256()
    if checksum:
        compare_checksums(digest, checksum)
    return digest


def _extract(
    reader: HashingReader, target: Path, before_weights: BeforeWeights, create_file: CreateFile
) -> None:
    decompress = decompressor_for(reader.peek(512))
    with naming_damage():
        if decompress:
            _extract_members(decompress(reader), target, before_weights, _create_empty)
        else:
            _extract_members(reader, target, before_weights, create_file)


@contextlib.contextmanager
def naming_damage() -> Iterator[None]:
    """Turn what a damaged tarball makes the libraries raise into a coded error."""
    try:
        yield
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, *_BAD_NAMES):
            raise
        raise BadArchive(
            f"The weights are not a whole tarball ({error}). Upload it again; it may be "
            "plain, gzip, xz or zstd."
        ) from None


def members_of(stream: Any, target: Path) -> Iterator[tuple[tarfile.TarInfo, Path, Any]]:
    """Make a plain tarball's folders, and yield each other member with its path and content."""
    # This mode only seeks forwards here, and unlike "r|" does not copy each byte several times.
    with tarfile.open(fileobj=stream, mode="r:", tarinfo=_StrictHeader) as archive:
        for member in archive:
            path = _inside(target, member.name)
            if member.isdir():
                path.mkdir(parents=True, exist_ok=True)
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            yield member, path, archive.extractfile(member) if member.isfile() else None


def _extract_members(
    stream: Any, target: Path, before_weights: BeforeWeights, create_file: CreateFile
) -> None:
    # Symbolic links are made last, so that no file is ever written through one.
    links: dict[Path, str] = {}
    for member, path, content in members_of(stream, target):
        if member.issym():
            links[path] = member.linkname
        elif member.islnk() and not _inside(target, member.linkname).is_dir():
            os.link(target / member.linkname, path)
        elif member.isfile():
            if WEIGHTS_FILE.fullmatch(path.name):
                before_weights(path.parent)
            path.unlink(missing_ok=True)
            create = _create_empty if member.issparse() else create_file
            create(path, member.offset_data, member.size)
            _write(content, path)
        else:
            raise BadArchive(f"{brief(member.name)} in the tarball is not a file. Remove it.")
    while stream.read(_BUFFER):  # a compressed stream checks itself only at its end
        pass
    _make_links(links, target)


def _make_links(links: dict[Path, str], target: Path) -> None:
    """Make the symbolic links, and refuse any that leads out of `target`."""
    for path, destination in links.items():
        path.symlink_to(destination)  # fails if the archive also used this name as a folder
    root = target.resolve()
    for path, destination in links.items():
        # The folder is renamed afterwards, so a link may not go out and come back in, either.
        climbs = os.path.normpath(path.parent.relative_to(target) / destination).split("/")[0]
        if climbs in ("", "..") or not Path(os.path.realpath(path)).is_relative_to(root):
            raise _escape(f"The link {brief(str(path.relative_to(target)))}")


def _write(content: Any, path: Path) -> None:
    with path.open("r+b") as file:  # a resumed download is reading its start from this very file
        shutil.copyfileobj(content, file, _BUFFER)


def _inside(target: Path, name: str) -> Path:
    """Return where a member of the archive goes, and refuse a name that leads out of `target`."""
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts:
        raise _escape(f"The name {brief(name)}")
    if len(relative.parts) > _MAX_DEPTH:
        raise BadArchive(f"{brief(name)} in the tarball is nested too deeply. Remove it.")
    return target / relative


def _escape(what: str) -> BadArchive:
    return BadArchive(
        f"{what} in the tarball leads outside it. Make it with `cog-llm pack`, or with `tar -h` "
        "from inside the model's folder."
    )
