"""The rows of an .xlsx file, as text.

openpyxl reads the parts and types the cells. The loops are ours, since even its read-only mode
holds every shared string and a little of every row, and shows an uncalculated formula as empty.
"""

import datetime
import os
import re
import tempfile
import zipfile
from array import array
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from defusedxml.ElementTree import iterparse
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.utils import get_column_letter
from openpyxl.worksheet._reader import FORMULA_TAG, ROW_TAG, WorkSheetParser
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from ...errors import UnreadableInput
from .headers import TableRow
from .warnings import Remark

# Real workbooks unpack to some 10 times their size.
_MAX_RATIO = 100
_ANY_RATIO_BYTES = 32 << 20
_MAX_HELD_BYTES = 8 << 20  # of XML in memory: one row, or a part that is read whole
# One shared string can fill a million cells.
_ANY_RATIO_CHARS = 256 << 20
_MAX_CHARS_RATIO = 1000
_CHARS_PER_CELL = 8
_ESCAPED_CONTROL = re.compile(r"_x(005F|00[01][0-9A-F])_", re.IGNORECASE)
_ERROR_CELL = "a cell shows an error such as #N/A, which is taken as its text."


def _too_large(name: str, why: str) -> UnreadableInput:
    return UnreadableInput(f"{name} expands too far to be read: {why}. Save the sheet as CSV.")


class _Metered:
    """A stream that stops the XML parser before it holds too much."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._stream = stream
        self._name = name
        self.held = 0

    def read(self, size: int) -> bytes:
        self.held += size
        if self.held > _MAX_HELD_BYTES:
            raise _too_large(self._name, f"one row has over {_MAX_HELD_BYTES >> 20} MiB")
        return self._stream.read(size)


class _SharedStrings:
    """On disk, since they are all the text of the workbook."""

    def __init__(self, file: IO[bytes], texts: Iterator[str]) -> None:
        self._file = file
        self._ends = array("q", [0])
        for text in texts:
            self._ends.append(self._ends[-1] + file.write(text.encode()))
        file.flush()

    def __getitem__(self, index: int) -> str:
        start = self._ends[index]
        end = self._ends[index + 1]
        return os.pread(self._file.fileno(), end - start, start).decode()


class Workbook:
    def __init__(self, path: Path, name: str, cleanup: ExitStack) -> None:
        self._name = name
        self._size = path.stat().st_size
        if not zipfile.is_zipfile(path):
            raise UnreadableInput(
                f"{name} is not an .xlsx workbook, is cut short or has a password. Save it again "
                "as .xlsx or CSV. If it is text, give --format."
            )
        file = cleanup.enter_context(path.open("rb"))
        reader = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
        self._archive = archive = cleanup.enter_context(reader.archive)
        # zipfile reads no more of a part than the size that is stated for it.
        unpacked = sum(part.file_size for part in archive.infolist())
        if unpacked > max(_ANY_RATIO_BYTES, _MAX_RATIO * self._size):
            raise _too_large(name, f"its {self._size:,} bytes unpack to {unpacked:,}")
        archive.read = self._read_whole
        reader.read_manifest()
        reader.read_workbook()
        apply_stylesheet(archive, reader.wb)
        self._book = reader.wb
        sheets = [pair for pair in reader.parser.find_sheets() if "chartsheet" not in pair[1].Type]
        self.sheets: dict[str, str] = {sheet.name: link.target for sheet, link in sheets}
        self.hidden = {sheet.name for sheet, _ in sheets if sheet.state != "visible"}
        part = reader.package.find(SHARED_STRINGS)
        items = self._elements(part.PartName[1:], f"{{{SHEET_MAIN_NS}}}si") if part else ()
        self._strings = _SharedStrings(
            cleanup.enter_context(tempfile.TemporaryFile()),  # noqa: SIM115
            (Text.from_tree(item).content for item in items),
        )

    def rows(self, sheet: str) -> Iterator[TableRow | Remark]:
        """Those that have something in them."""
        book = self._book
        owner = SimpleNamespace(parent=self._book)
        parser = WorkSheetParser(
            None, self._strings, True, book.epoch, book._date_formats, book._timedelta_formats
        )
        most = left = max(_ANY_RATIO_CHARS, _MAX_CHARS_RATIO * self._size)
        for element in self._elements(self.sheets[sheet], ROW_TAG):
            children = list(element)
            element[:] = []
            number, _ = parser.parse_row(element)
            parser.row_dimensions.clear()
            texts: dict[int, str] = {}
            problem = None
            held = 0
            for child in children:  # one at a time, so that the size is checked as it grows
                cell = ReadOnlyCell(owner, **parser.parse_cell(child))
                if cell.value is not None:
                    texts[cell.column] = _text(cell)
                    held = held + len(texts[cell.column])
                    if held > _MAX_HELD_BYTES:
                        raise _too_large(self._name, f"row {number} has over {held:,} characters")
                elif cell.data_type != "str" and child.find(FORMULA_TAG) is not None:
                    problem = (
                        f"The formula in {get_column_letter(cell.column)}{number} has no value "
                        "yet. Open the file in a spreadsheet program, and save it."
                    )
                if cell.data_type == "e":
                    yield Remark(number, number, _ERROR_CELL)
            width = max(texts, default=0)
            left = left - held - _CHARS_PER_CELL * width
            if left < 0:
                raise _too_large(self._name, f"its cells have over {most:,} characters")
            if texts or problem:
                cells = [texts.get(column + 1, "") for column in range(width or 1)]
                yield TableRow(number, number, cells, problem=problem)

    def _read_whole(self, part: str) -> bytes:
        entry = self._archive.getinfo(part)
        if entry.file_size > min(_MAX_HELD_BYTES, max(1 << 20, _MAX_RATIO * entry.compress_size)):
            raise _too_large(self._name, f"{part} in it has {entry.file_size:,} bytes")
        with self._archive.open(entry) as stream:
            return bytes(stream.read(entry.file_size))

    def _elements(self, part: str, tag: str) -> Iterator[Any]:
        """Each is dropped once it has been used, as is all that lies between them."""
        with self._archive.open(part) as stream:
            source = _Metered(stream, self._name)
            parents = []
            inside = 0
            for event, element in iterparse(source, ("start", "end")):
                if event == "start":
                    parents.append(element)
                    inside += element.tag == tag
                    continue
                parents.pop()
                if element.tag == tag:
                    inside -= 1
                    yield element
                if parents and not inside:
                    parents[-1].remove(element)
                    source.held = 0


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, str):
        text = _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), value)
        return text.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        # A spreadsheet shows 15 digits, so 0.1 + 0.2 is 0.3 there.
        text = f"{value:.15g}" if value % 1 or abs(value) >= 1e21 else str(int(value))
        is_code = text.isdigit() and not cell.number_format.strip("0")  # 7, shown as 007
        return text.zfill(len(cell.number_format)) if is_code else text
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return str(value)
