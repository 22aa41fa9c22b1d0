"""The table in a workbook: which sheet it is on, and its records."""

import itertools
import pickle
import tempfile
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path

from ...errors import MissingColumn, UnreadableInput, brief, suggest
from ...system.log import logger
from .arrow import library_errors
from .grid import TableHints, above_header, check_names, table_records, unnamed_header
from .headers import SAMPLE_LINES, TableRow, find_header
from .records import Record, loose
from .warnings import Remark
from .workbooks import Workbook

_SAMPLE_CHARS = 4 << 20


class Sheet:
    def __init__(
        self, path: Path, name: str, wanted: Collection[str], hints: TableHints, cleanup: ExitStack
    ) -> None:
        """XML is slow and a job reads its input several times, so the rows are copied once."""
        self._hints = hints
        self._copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with library_errors(name), ExitStack() as reading, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # of styles that it cannot keep
            book = Workbook(path, name, reading)
            for row in book.rows(_choose(book, name, wanted, hints.sheet)):
                pickle.dump(row, self._copy)
            self._copy.flush()
        self._header = self._find_header(name, wanted)
        check_names(self._header, f"{name}, row {self._header.line}")

    def records(self) -> Iterator[Record | Remark]:
        header = self._header
        title = _start(self._rows())[:1]
        if title and title[0].line < header.line:
            yield above_header(header, " ".join(title[0].names))
        rows = (row for row in self._rows() if isinstance(row, Remark) or row.line > header.line)
        yield from table_records(header, rows, self._hints, "row")

    def _find_header(self, name: str, wanted: Collection[str]) -> TableRow:
        number = self._hints.header_line
        start = _start(self._rows(), number or 1)
        # A sheet is as wide as its widest row.
        width = max((len(row.cells) for row in start), default=1)
        if number is None:
            rows = [
                TableRow(r.line, r.line, r.cells + [""] * (width - len(r.cells))) for r in start
            ]
            number = find_header({"": rows}, wanted, name, "row").line
        if number == 0:
            return unnamed_header(width)
        for row in start:
            if row.line == number:
                return row
        raise UnreadableInput(f"{name} has no header on row {number}. Check --header-line.")

    def _rows(self) -> Iterator[TableRow | Remark]:
        with Path(f"/dev/fd/{self._copy.fileno()}").open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)


def _start(rows: Iterator[TableRow | Remark], first: int = 1) -> list[TableRow]:
    filled = (row for row in rows if isinstance(row, TableRow) and row.filled and row.line >= first)
    start = []
    chars = 0
    for row in itertools.islice(filled, SAMPLE_LINES):
        start.append(row)
        chars = chars + sum(map(len, row.cells))
        if chars > _SAMPLE_CHARS:
            break
    return start


def _choose(book: Workbook, name: str, wanted: Collection[str], asked: str | None) -> str:
    if asked is not None:
        for sheet in sorted(book.sheets, key=lambda sheet: sheet != asked):
            if loose(sheet) == loose(asked):
                return sheet
        raise UnreadableInput(f"{name} has no sheet {brief(asked)}. {suggest(asked, book.sheets)}")
    keys = set(map(loose, wanted))
    used = []
    matching = []
    for sheet in book.sheets:
        start = _start(book.rows(sheet))
        if start:
            used.append(sheet)
            if any(keys.intersection(map(loose, row.cells)) for row in start):
                matching.append(sheet)
    if not used:
        raise UnreadableInput(f"{name} has no rows.")
    if len(used) == 1:
        return used[0]
    matching = [sheet for sheet in matching if sheet not in book.hidden] or matching
    if not matching:
        raise MissingColumn(
            f"No sheet of {name} has a column {' or '.join(map(brief, wanted))}. Give "
            f"--prompt-column, and --sheet with one of: {_listed(used)}."
        )
    if len(matching) > 1:
        raise UnreadableInput(f"{name} has the sheets {_listed(matching)}. Give --sheet.")
    others = _listed([sheet for sheet in used if sheet not in matching])
    logger.warning("%s: reading the sheet %r, and not %s. See --sheet.", name, matching[0], others)
    return matching[0]


def _listed(sheets: list[str]) -> str:
    return ", ".join(map(brief, sheets[:20])) + (", ..." if len(sheets) > 20 else "")
