"""Opening a text file of any size, in whichever encoding it was saved."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple, cast

from ...config.files import guess_encoding
from ...errors import InvalidArgument, UnreadableInput, brief
from ...system.log import logger
from .records import MAX_ROW_CHARS, Record
from .warnings import Remark, blank

_CHUNK = 1 << 20
# Bytes that the encoding lacks are read as these, so that they spoil only their own row.
_UNDECODED = re.compile("[\udc80-\udcff]")
_BEYOND_ASCII = re.compile("[^\0-\x7f\udc80-\udcff]")
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Line(NamedTuple):
    number: int
    text: str
    has_mark: bool  # a byte-order mark, as where files were joined


class TextFile:
    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        self.name = name
        self._path = path
        with path.open("rb") as file:
            self._is_gzip = file.read(2) == b"\x1f\x8b"
        self._encoding = _checked(encoding) if encoding else self._detect()

    def open(self) -> IO[str]:
        """Every kind of line ending is read as \\n, inside cells too."""
        return io.TextIOWrapper(self._bytes(), self._encoding, errors="surrogateescape")

    def lines(self) -> Iterator[Line]:
        number = 0
        with self.open() as file:
            while line := file.readline(MAX_ROW_CHARS + 1):
                number += 1
                if len(line) > MAX_ROW_CHARS:
                    raise UnreadableInput(
                        f"{self.name}, line {number} has over {MAX_ROW_CHARS:,} characters. Put "
                        "each row on a line of its own."
                    )
                # Joined files have a mark at each joint, and DOS ends a file with Ctrl-Z.
                yield Line(number, line.lstrip("\ufeff").removesuffix("\x1a"), line[0] == "\ufeff")

    def _bytes(self) -> IO[bytes]:
        return cast(IO[bytes], gzip.open(self._path)) if self._is_gzip else self._path.open("rb")

    def _detect(self) -> str:
        with self._bytes() as file:
            chunk = file.read(_CHUNK)
            if chunk.startswith(_WORKBOOKS):
                raise UnreadableInput(
                    f"{self.name} is a workbook or a zip file. For an .xlsx workbook, give "
                    "--format xlsx. Save any other as .xlsx or CSV."
                )
            encoding = guess_encoding(chunk)
            if chunk[:256].decode(encoding, "replace").count("\0") > 1:  # one may be a stray
                raise UnreadableInput(f"{self.name} is not text. Save it as UTF-8.")
            if encoding != "utf-8-sig":
                return encoding
            decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
            is_ascii = True
            while chunk:
                is_ascii = is_ascii and chunk.isascii()
                if not is_ascii and _BEYOND_ASCII.search(decoder.decode(chunk)):
                    return encoding
                chunk = file.read(_CHUNK)
        if is_ascii:
            return encoding
        logger.warning("%s is not UTF-8. Reading it as Windows-1252; see --encoding.", self.name)
        return "cp1252"


def _checked(encoding: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, ValueError):
        raise InvalidArgument(
            f"--encoding cannot be {brief(encoding)}. Give a name such as utf-8 or shift_jis."
        ) from None
    return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding


def encoding_problem(text: str) -> str | None:
    if text.isascii() or not (match := _UNDECODED.search(text)):
        return None
    return (
        f"The byte 0x{ord(match[0]) - 0xDC00:02X} does not fit the file's encoding. Save the "
        "whole file as UTF-8, or give --encoding."
    )


def read_plain(file: TextFile) -> Iterator[Record | Remark]:
    for number, line, _ in file.lines():
        if line.strip():
            yield Record(f"line {number}", {"prompt": line.rstrip("\n")}, encoding_problem(line))
        else:
            yield blank(number)
