"""The table in an .xlsx workbook, with each cell as the sheet shows it."""

import datetime
import itertools
import pickle
import posixpath
import re
import tempfile
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import openpyxl
from defusedxml import ElementTree
from openpyxl.utils import coordinate_to_tuple, range_boundaries
from openpyxl.xml.constants import REL_NS, SHEET_MAIN_NS

from ...errors import MissingColumn, UnreadableInput, brief, suggest
from ...system.log import logger
from .arrow import library_errors
from .number_formats import format_moment, format_number, general
from .options import InputOptions
from .records import MAX_ROW_CHARS, FormattedNumber, Record, listed, normalize
from .tables import HEADER_WITHIN, Header, TableRow

# Real workbooks unpack to some 10 times their size. One shared string can fill many cells.
_MAX_UNPACKED_RATIO = 100
_MAX_TEXT_RATIO = 1000
_SMALL_WORKBOOK_BYTES = 300_000  # a smaller one may expand as far as one of this size
_ESCAPED_CONTROL = re.compile(r"_x(005F|00[01][0-9A-F])_", re.IGNORECASE)
_XML = f"{{{SHEET_MAIN_NS}}}"

Area = tuple[int, int, int, int]  # left, top, right and bottom, counted from 1


class SheetTable:
    """The rows of one sheet. XML is slow and a job reads them several times, so they are copied."""

    def __init__(
        self, path: Path, wanted: Collection[str], options: InputOptions, cleanup: ExitStack
    ) -> None:
        self._name = options.name
        self._size = max(path.stat().st_size, _SMALL_WORKBOOK_BYTES)
        self._copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        if not zipfile.is_zipfile(path):
            raise UnreadableInput(
                f"{self._name} is not an .xlsx workbook, is cut short or has a password. Save it "
                "again as .xlsx or CSV. If it is text, give --format."
            )
        with library_errors(self._name), path.open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # of styles that it cannot keep
            self._read(file, wanted, options)

    def records(self) -> Iterator[Record]:
        return self._header.records(self._copied_rows())

    def _read(self, file: IO[bytes], wanted: Collection[str], options: InputOptions) -> None:
        archive = zipfile.ZipFile(file)
        if sum(part.file_size for part in archive.infolist()) > _MAX_UNPACKED_RATIO * self._size:
            raise self._too_large()
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        with closing(book):
            sheet = self._choose_sheet(book.worksheets, wanted, options.sheet)
            start = self._first_rows(sheet, options.header_line or 1)
            self._header = Header(start, wanted, options, "row")
            header_line = self._header.row.line
            merged, uncalculated = _scan_sheet(archive, sheet.title)
            rows = (row for row in self._rows(sheet, uncalculated) if row.line > header_line)
            for row in _fill_merged(rows, [area for area in merged if area[1] > header_line]):
                pickle.dump(row, self._copy)
            self._copy.flush()

    def _copied_rows(self) -> Iterator[TableRow]:
        with Path(f"/dev/fd/{self._copy.fileno()}").open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)

    def _choose_sheet(self, sheets: list[Any], wanted: Collection[str], asked: str | None) -> Any:
        """Return the sheet that was asked for, or else the only one with a wanted column."""
        if asked is not None:
            for sheet in sorted(sheets, key=lambda sheet: sheet.title != asked):
                if normalize(sheet.title) == normalize(asked):
                    return sheet
            advice = suggest(asked, (sheet.title for sheet in sheets))
            raise UnreadableInput(f"{self._name} has no sheet {brief(asked)}. {advice}")
        starts = {sheet: self._first_rows(sheet, 1) for sheet in sheets}
        used = [sheet for sheet in sheets if starts[sheet]]
        if len(used) < 2:
            return (used or sheets)[0]
        matching = [sheet for sheet in used if any(row.has_any(wanted) for row in starts[sheet])]
        matching = [sheet for sheet in matching if sheet.sheet_state == "visible"] or matching
        titles = listed(sheet.title for sheet in matching or used)
        if not matching:
            raise MissingColumn(
                f"No sheet of {self._name} has a column {' or '.join(map(brief, wanted))}. Give "
                f"--prompt-column, and --sheet with one of: {titles}."
            )
        if len(matching) > 1:
            raise UnreadableInput(f"{self._name} has the sheets {titles}. Give --sheet.")
        others = listed(sheet.title for sheet in used if sheet not in matching)
        logger.warning("%s: reading the sheet %s, not %s. See --sheet.", self._name, titles, others)
        return matching[0]

    def _first_rows(self, sheet: Any, first: int) -> list[TableRow]:
        """Return the rows that could be the header, all as wide as the widest."""
        rows = (row for row in self._rows(sheet, {}) if row.line >= first)
        start = list(itertools.islice(rows, HEADER_WITHIN))
        width = max((len(row.cells) for row in start), default=0)
        return [replace(row, cells=row.cells + [""] * (width - len(row.cells))) for row in start]

    def _rows(self, sheet: Any, uncalculated: dict[int, str]) -> Iterator[TableRow]:
        """Yield the rows that have something in them."""
        sheet.reset_dimensions()  # some programs state too few rows
        total = 0
        for number, cells in enumerate(sheet.iter_rows(), 1):
            texts = []
            size = len(cells)
            for cell in cells:
                texts.append(_shown(cell))
                size += len(texts[-1])
                if size > MAX_ROW_CHARS or total + size > _MAX_TEXT_RATIO * self._size:
                    raise self._too_large()
            total += size + 1
            while texts and not texts[-1]:
                texts.pop()
            if number in uncalculated:
                problem = (
                    f"The formula in {uncalculated[number]} has no value yet. Open the file in a "
                    "spreadsheet program, and save it."
                )
                yield TableRow(number, number, texts, problem=problem)
            elif texts:
                yield TableRow(number, number, texts)

    def _too_large(self) -> UnreadableInput:
        return UnreadableInput(f"{self._name} expands too far to be read. Save the sheet as CSV.")


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return format_moment(value, cell.number_format)
    if isinstance(value, str):
        text = _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), value)
        return text.replace("\r\n", "\n").replace("\r", "\n")
    if cell.number_format in ("General", ""):
        return general(value)
    number = FormattedNumber(format_number(value, cell.number_format))
    number.unformatted = general(value)
    return number


def _scan_sheet(archive: zipfile.ZipFile, title: str) -> tuple[list[Area], dict[int, str]]:
    """Return a sheet's merged areas, and by row a formula that was saved without its value.

    openpyxl tells of these only if it loads the whole sheet into memory.
    """
    merged = []
    uncalculated = {}
    with archive.open(_sheet_part(archive, title)) as stream:
        for _, element in ElementTree.iterparse(stream):
            if element.tag == f"{_XML}mergeCell":
                merged.append(range_boundaries(element.get("ref")))
            elif element.tag == f"{_XML}row":
                for cell in element.findall(f"{_XML}c[@r][{_XML}f]"):
                    # A formula that gives an empty text has the type "str".
                    if cell.get("t") not in ("str", "inlineStr") and not cell.findtext(f"{_XML}v"):
                        uncalculated[coordinate_to_tuple(cell.get("r"))[0]] = cell.get("r")
                element.clear()
    return merged, uncalculated


def _sheet_part(archive: zipfile.ZipFile, title: str) -> str:
    """Return the path of a sheet's XML within the workbook."""
    book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    ids = {sheet.get("name"): sheet.get(f"{{{REL_NS}}}id") for sheet in book.iter(f"{_XML}sheet")}
    targets: dict[str, str] = {link.get("Id"): link.get("Target") for link in links}
    return posixpath.normpath(posixpath.join("/xl", targets[ids[title]])).lstrip("/")


def _fill_merged(rows: Iterable[TableRow], merged: list[Area]) -> Iterator[TableRow]:
    """Give every cell of a merged area the text of its top left cell."""
    ahead = sorted(merged, key=lambda area: area[1], reverse=True)
    texts: dict[Area, str] = {}  # of the areas that the current row crosses
    for row in rows:
        cells = row.cells
        while ahead and ahead[-1][1] <= row.line:
            area = ahead.pop()
            has_text = area[1] == row.line and area[0] <= len(cells)
            texts[area] = cells[area[0] - 1] if has_text else ""
        texts = {area: text for area, text in texts.items() if area[3] >= row.line}
        for (left, _, right, _), text in texts.items():
            cells += [""] * (right - len(cells))
            cells[left - 1 : right] = [text] * (right - left + 1)
        yield row
