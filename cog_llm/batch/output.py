"""The output file, which is also the journal: a row is finished once its line is whole.

Lines are appended as rows end, and put in input order when the job does. The lock is on the file
itself, so it holds under any name for it and ends with the process.
"""

import codecs
import contextlib
import fcntl
import os
import threading
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..errors import CannotResume, InvalidArgument, OutputBusy
from ..system.log import logger
from .atomic_write import disk_errors, replace_file
from .layouts import JsonLines, Layout, Outcome, cut_replies
from .reading.records import Object
from .table_layout import TableLayout

_ABSENT = -1
_DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_NOT_WRITTEN = ".xlsx .xlsm .xls .ods .parquet .pq .arrow .feather .gz .bz2 .xz .zst .zip".split()  # noqa: SIM905


@dataclass(frozen=True, slots=True)
class Result:
    id: Any
    line: int
    offset: int
    cut: int  # replies that ran out of tokens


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
        self._layout = _layout_for(path)
        self._offsets = array("q")  # of each row's line, by its position in the input
        self._end = 0  # of the last whole line
        self._has_waste = False  # lines that no row points to
        self._swapping = threading.Lock()  # a rewrite closes the file that a sync may be using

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

    @property
    def has_results(self) -> bool:
        return any(content and not content.get("error") for _, _, content in self._entries())

    def read(self, total_rows: int) -> Iterator[Result]:
        """Yield the rows that succeeded in earlier runs, changing nothing."""
        self._offsets = array("q", [_ABSENT]) * total_rows
        for number, entry, content in self._entries():
            offset = self._end
            self._end = self._end + len(entry)
            if content is None or content.get("error"):
                self._has_waste |= (offset, entry) != (0, self._layout.header)
                continue
            self._has_waste |= not entry.endswith(b"\n")
            row_id = content["id" if "output" in content else "custom_id"]
            yield Result(row_id, number, offset, cut_replies(content))

    def _entries(self) -> Iterator[tuple[int, bytes, Object | None]]:
        """The whole ones, each with its line. A header and a blank line have no content."""
        number = 1
        with disk_errors(self.path), self.path.open("rb") as file:
            while entry := self._layout.take(file):
                content = None
                layout = self._layout.under(entry)
                if layout:
                    if self._layout.header not in (b"", layout.header):
                        raise CannotResume(
                            f"{self.name}, line {number} is a header with other columns than the "
                            "first. Shards whose columns differ can be joined only as JSON lines."
                        )
                    self._layout = layout
                elif (content := self._layout.parse(entry)) is None:
                    if self._layout.is_torn(entry):
                        return
                    if entry.strip():
                        raise CannotResume(
                            f"{self.name}, line {number} is not a result. Remove that line and its "
                            "row runs again; if another program saved the file, choose another -o."
                        )
                yield number, entry, content
                number += entry.count(b"\n")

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
            self._rewrite(self._layout)

    def append(self, position: int, outcome: Outcome) -> None:
        layout = self._layout.widened(outcome)
        if layout is not self._layout:
            self._rewrite(layout)
        line = layout.encode(outcome)
        written = 0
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
        with self._swapping, disk_errors(self.path):
            os.fsync(self._file)

    def sort(self) -> None:
        previous = _ABSENT
        for offset in self._offsets:
            if _ABSENT < offset < previous:
                self._rewrite(self._layout)
                return
            previous = max(previous, offset)

    def results(self) -> Iterator[Object]:
        """In input order."""
        with disk_errors(self.path):
            yield from (self._layout.parse(entry) or {} for _, entry in self._kept())

    def _kept(self) -> Iterator[tuple[int, bytes]]:
        # Through our own descriptor, in case the file has been moved or removed.
        with open(self._file, "rb", closefd=False) as file:
            for position, offset in enumerate(self._offsets):
                if offset != _ABSENT:
                    file.seek(offset)
                    yield position, self._layout.take(file)

    def _rewrite(self, layout: Layout) -> None:
        offsets = array("q", self._offsets)
        end = len(layout.header)
        files = [self._file]

        def lines() -> Iterator[bytes]:
            nonlocal end
            yield layout.header
            for position, entry in self._kept():
                line = layout.moved(entry, self._layout)
                offsets[position] = end
                end = end + len(line)
                yield line

        with self._swapping:
            try:
                # The new file is locked before it has the name, so no other run can slip in.
                replace_file(self.path, lines(), lambda staging: files.append(self._lock(staging)))
                self._file = files[-1]
                self._offsets = offsets
                self._end = end
                self._layout = layout
                self._has_waste = False
            finally:
                for file in set(files) - {self._file}:
                    os.close(file)


def _layout_for(path: Path) -> Layout:
    suffix = path.suffix.lower()
    start = b""
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(4).removeprefix(codecs.BOM_UTF8)
    # The first release wrote JSON lines under any name, and its jobs go on so.
    if not start.startswith(b"{"):
        if suffix in _DELIMITERS:
            return TableLayout(_DELIMITERS[suffix])
        if suffix in _NOT_WRITTEN:
            raise InvalidArgument(
                f"-o cannot write {suffix}. Name a .jsonl file, or a .csv or .tsv file, which a "
                "spreadsheet opens."
            )
    if suffix in (*_DELIMITERS, *_NOT_WRITTEN, ".json"):
        logger.warning("%s holds JSON lines, one for each row, despite its name.", path)
    return JsonLines()
