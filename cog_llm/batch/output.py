"""The output file, which is also the journal: a row is finished once its line is whole.

Lines are appended as rows end, and put in input order when the job does. The lock is on the file
itself, so it holds under any name for it and ends with the process.
"""

import codecs
import contextlib
import fcntl
import json
import os
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..errors import CannotResume, InvalidArgument, OutputBusy
from .durable import disk_errors, replace_file
from .reading.records import Object

_START = b'{"id": '
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
# JSON allows these bare, but many readers would end the line there.
_LINE_BREAKS = {char: f"\\u{ord(char):04x}" for char in "\x85\u2028\u2029"}
_ABSENT = -1


@dataclass(frozen=True, slots=True)
class Result:
    id: Any
    line: int
    offset: int


class Output:
    def __init__(self, path: Path) -> None:
        if str(path) == "-" or (path.exists() and not path.is_file()):
            raise InvalidArgument(
                f"-o must name a file, and {str(path)!r} is not one: a job is resumed from its "
                "output, and sorted there."
            )
        self.name = str(path)
        self.path = Path(os.path.realpath(path))
        self.keep_if_empty = True
        self._offsets = array("q")  # of each row's line, by its position in the input
        self._end = 0  # of the last whole line
        self._has_waste = False  # lines that no row points to

    def __enter__(self) -> Self:
        with disk_errors(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.keep_if_empty = self.path.exists()
            while True:
                self._file = self._lock(self.path)
                # The run that held the lock may have replaced or removed the file meanwhile.
                with contextlib.suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(self._file), self.path.stat()):
                        return self
                os.close(self._file)

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):
            os.fsync(self._file)
            if self.is_empty and not self.keep_if_empty:
                self.path.unlink()
        os.close(self._file)

    def _lock(self, path: Path) -> int:
        file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(file)
            if not isinstance(error, BlockingIOError):
                raise
            raise OutputBusy(
                f"Another run is writing {self.name}. Wait for it, or give each run its own -o."
            ) from None
        return file

    @property
    def is_empty(self) -> bool:
        return os.fstat(self._file).st_size == 0

    def read(self, total_rows: int) -> Iterator[Result]:
        """Yield the rows that succeeded in earlier runs, changing nothing."""
        self._offsets = array("q", [_ABSENT]) * total_rows
        with disk_errors(self.path), self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                content, offset = _parse(line), self._end
                if content is None and _is_torn(line):
                    return
                if content is None and line.strip():
                    raise CannotResume(
                        f"{self.name}, line {number} is not a result. Remove that line and its "
                        "row runs again; if the file is another program's, choose another -o."
                    )
                self._end += len(line)
                if content is None or content.get("error"):
                    self._has_waste = True
                    continue
                self._has_waste |= not line.endswith(b"\n")
                yield Result(content["id" if "output" in content else "custom_id"], number, offset)

    def keep(self, position: int, result: Result) -> None:
        if self.has(position):
            raise CannotResume(f"{self.name}, line {result.line} repeats a result. Remove it.")
        self._offsets[position] = result.offset

    def has(self, position: int) -> bool:
        return self._offsets[position] != _ABSENT

    def repair(self) -> None:
        """Drop a torn last line, and the lines of failed rows, which are about to run again."""
        with disk_errors(self.path):
            if os.fstat(self._file).st_size > self._end:
                os.ftruncate(self._file, self._end)
        if self._has_waste:
            self._rewrite()

    def append(self, position: int, content: Object) -> None:
        text = _encode(content)
        if not text.isascii():
            for char, escape in _LINE_BREAKS.items():
                text = text.replace(char, escape)
        # A lone surrogate comes out as its JSON escape.
        line, written = f"{text}\n".encode(errors="backslashreplace"), 0
        with disk_errors(self.path):
            try:
                while written < len(line):
                    written += os.pwrite(self._file, line[written:], self._end + written)
            except OSError:
                os.ftruncate(self._file, self._end)  # a shorter line may yet fit
                raise
        self._offsets[position] = self._end
        self._end += len(line)

    def sync(self) -> None:
        with disk_errors(self.path):
            os.fsync(self._file)

    def sort(self) -> None:
        previous = _ABSENT
        for offset in self._offsets:
            if _ABSENT < offset < previous:
                self._rewrite()
                return
            previous = max(previous, offset)

    def results(self) -> Iterator[Object]:
        with disk_errors(self.path), self.path.open("rb") as file:
            yield from map(json.loads, file)

    def _rewrite(self) -> None:
        offsets, end, files = array("q", self._offsets), 0, [self._file]

        def lines() -> Iterator[bytes]:
            nonlocal end
            # Through our own descriptor, in case the file has been moved or removed.
            with open(self._file, "rb", closefd=False) as file:
                for position, offset in enumerate(self._offsets):
                    if offset != _ABSENT:
                        file.seek(offset)
                        line = file.readline().removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n") + b"\n"
                        offsets[position], end = end, end + len(line)
                        yield line

        try:
            # The new file is locked before it has the name, so no other run can slip in.
            replace_file(self.path, lines(), lambda staging: files.append(self._lock(staging)))
            self._file, self._offsets, self._end = files[-1], offsets, end
            self._has_waste = False
        finally:
            for file in set(files) - {self._file}:
                os.close(file)


def _parse(line: bytes) -> Object | None:
    try:
        content = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not (isinstance(content, dict) and "id" in content):
        return None
    shapes = ({"output", "finish_reason", "usage"}, {"custom_id", "response"}, {"error"})
    is_ours = any(all(content.get(key) is not None for key in shape) for shape in shapes)
    return content if is_ours else None


def _is_torn(line: bytes) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(line)
        return False  # whole, so another program's
    # After a power cut, a file can end in zeros.
    return not line.endswith(b"\n") and _START.startswith(line.rstrip(b"\0")[: len(_START)])
