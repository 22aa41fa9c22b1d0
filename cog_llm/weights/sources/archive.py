"""Unpacking a tarball that may be damaged or hostile, in constant memory."""

import bz2
import errno
import gzip
import lzma
import os
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import IO, Any, Self

import zstandard

from ...errors import BadArchive, ChecksumMismatch, brief
from ..cache import require_space
from ..cache.checksums import sha256_of
from ..progress import ByteProgress

_BUFFER = 1 << 20
_MAX_DEPTH = 100  # making and removing folders both recurse
_EXTENDED = (b"L", b"K", b"x", b"X", b"g")  # the types of header whose data tarfile reads whole
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError, ValueError)
# What the archive's own names cause, and not the disk.
_BAD_NAMES = (errno.EEXIST, errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG)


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


def verify_checksum(path: Path, checksum: str | None) -> None:
    if checksum:
        compare_checksums(sha256_of(path), checksum)


def unpack(tarball: Path, target: Path, checksum: str | None = None) -> None:
    """Check a plain or compressed tarball, and extract it into `target`."""
    size = tarball.stat().st_size
    with tarball.open("rb") as file:
        start = file.read(512)
        check_start(start)
        require_space(target, size, "Unpacking the weights")
        verify_checksum(tarball, checksum)
        file.seek(0)
        opener = next((v for k, v in _DECOMPRESSORS.items() if start.startswith(k)), None)
        try:
            with ByteProgress.wrapattr(file, "read", total=size, desc="Unpacking") as counted:
                _extract(opener(counted) if opener else counted, target)
        except (*_DAMAGE, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (None, *_BAD_NAMES):
                raise
            raise BadArchive(
                f"The weights are not a whole tarball ({error}). Upload it again; it may be "
                "plain, gzip, xz or zstd."
            ) from None


def _extract(stream: Any, target: Path) -> None:
    # Symbolic links are made last, so that no file is ever written through one.
    links: dict[Path, str] = {}
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictHeader, bufsize=_BUFFER) as archive:
        for member in archive:
            path = _inside(target, member.name)
            if member.isdir():
                path.mkdir(parents=True, exist_ok=True)
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if member.issym():
                links[path] = member.linkname
            elif member.islnk() and not _inside(target, member.linkname).is_dir():
                os.link(target / member.linkname, path)
            elif member.isfile():
                require_space(target, member.size, f"Unpacking {brief(member.name)}")
                _write(archive.extractfile(member), path)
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
    path.unlink(missing_ok=True)
    with path.open("wb") as file:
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
