"""Reading a text file of any size, gzipped or not. Its encoding is never guessed."""

import codecs
import gzip
import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, cast

import webencodings

from ...errors import InvalidArgument, UnreadableInput, brief
from .records import MAX_ROW_CHARS, Record

_CHUNK_BYTES = 1 << 20
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_ADVICE = "Save it as UTF-8, or name its encoding with --encoding, such as cp1252 or shift_jis."


class TextFile:
    """A file in the encoding of its byte-order mark, or else in `encoding`, or else in UTF-8."""

    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        self.name = name
        self._path = path
        with path.open("rb") as file:
            start = file.read(4)
        if start.startswith(_WORKBOOK_STARTS):
            raise UnreadableInput(
                f"{name} is a workbook or a zip file. For an .xlsx workbook, give --format xlsx. "
                "Save any other as .xlsx or CSV."
            )
        self._is_gzip = start.startswith(b"\x1f\x8b")
        self._encoding = self._check_encoding(_lookup(encoding or "utf-8"))
        with self.open() as stream:
            self.start = stream.read(4096).lstrip("\ufeff")
        # UTF-16 without its mark can pass for UTF-8 that is full of NULs. One may be a stray.
        if self.start[:256].count("\0") > 1:
            raise UnreadableInput(f"{name}, line 1 is not text in {self._encoding}. {_ADVICE}")

    def open(self) -> IO[str]:
        """Open it so that every kind of line ending is read as \\n, inside cells too."""
        return io.TextIOWrapper(self._open_bytes(), self._encoding)

    def lines(self) -> Iterator[str]:
        with self.open() as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARS + 1), ""), 1):
                if len(line) > MAX_ROW_CHARS:
                    raise UnreadableInput(
                        f"{self.name}, line {number} has over {MAX_ROW_CHARS:,} characters. Put "
                        "each row on a line of its own."
                    )
                yield line

    def _open_bytes(self) -> IO[bytes]:
        return cast(IO[bytes], gzip.open(self._path)) if self._is_gzip else self._path.open("rb")

    def _check_encoding(self, fallback: webencodings.Encoding) -> str:
        """Decode the whole file once, and return the name of its encoding."""
        line = 1
        try:
            with self._open_bytes() as file:
                chunks = iter(partial(file.read, _CHUNK_BYTES), b"")
                texts, encoding = webencodings.iter_decode(chunks, fallback, errors="strict")
                for text in texts:
                    line += text.count("\n") or text.count("\r")
        except UnicodeDecodeError as error:
            before = error.object[: error.start]
            line += before.count(b"\n") or before.count(b"\r")
            name = fallback.name if error.encoding == "charmap" else error.encoding
            raise UnreadableInput(f"{self.name}, line {line} is not {name}. {_ADVICE}") from None
        except UnicodeError as error:
            raise UnreadableInput(f"Cannot decode {self.name}: {error}. {_ADVICE}") from None
        return str(encoding.codec_info.name)


def _lookup(name: str) -> webencodings.Encoding:
    """Look an encoding up among Python's names, which are more than the web's."""
    try:
        io.TextIOWrapper(io.BytesIO(), name)  # which refuses codecs such as hex
    except (LookupError, ValueError):
        raise InvalidArgument(
            f"--encoding cannot be {brief(name)}. Give a name such as cp1252 or shift_jis."
        ) from None
    return webencodings.Encoding(name, codecs.lookup(name))


def without_marks(line: str) -> str:
    """Strip a byte-order mark, which joined files have at each joint, and DOS's end of file."""
    return line.lstrip("\ufeff").removesuffix("\x1a")


def read_plain(file: TextFile) -> Iterator[Record]:
    """Yield each line that is not blank as a prompt."""
    for number, line in enumerate(map(without_marks, file.lines()), 1):
        if line.strip():
            yield Record(f"line {number}", {"prompt": line.rstrip("\n")})
