"""CSV and TSV, read by the `csv` module in its strict mode. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

from ...errors import UnreadableInput
from .options import InputOptions
from .records import MAX_ROW_CHARS, Record
from .tables import HEADER_WITHIN, Header, TableRow
from .text import TextFile, without_marks

_DELIMITERS = ",;\t|"
# With one column, a spreadsheet leaves other locales' delimiters unquoted.
_NO_DELIMITER = "\x1f"
_ENCLOSED_IN_TSV = re.compile(r'(?:^|\t)"((?:[^"]|"")*+)"')
_BROKEN_QUOTE = (
    'a quote is not closed, or text follows it. Inside quotes, write " as "". If quotes are only '
    "text in this file, give --quoting off."
)
_CHOOSE_QUOTING = "Give --quoting on if quotes enclose cells, or --quoting off if they are text."

csv.field_size_limit(2**31 - 1)  # from 128 Ki characters, for the whole process


class CsvTable:
    """The rows of a CSV or TSV file. Its delimiter is the one that reveals a `wanted` name.

    That is surer than `csv.Sniffer`, since prompts are full of punctuation.
    """

    def __init__(
        self, file: TextFile, wanted: Collection[str], options: InputOptions, own_delimiter: str
    ) -> None:
        self._file = file
        self._options = options
        self._quoting = options.quoting != "off"
        self._header = Header(self._first_rows(wanted, own_delimiter), wanted, options, "line")
        header = self._header.row
        self._delimiter = header.delimiter
        if len(header.cells) == 1:
            self._delimiter = options.delimiter or _NO_DELIMITER
        if header.delimiter == "\t" and options.quoting is None:
            self._quoting = self._tsv_has_quoting()

    def records(self) -> Iterator[Record]:
        return self._header.records(self._rows())

    def _first_rows(self, wanted: Collection[str], own_delimiter: str) -> list[TableRow]:
        """Read a row from each of the first lines, with the delimiter that suits it best."""
        header_line = self._options.header_line
        delimiters = self._options.delimiter or own_delimiter
        if header_line != 0 and not self._options.delimiter:
            delimiters += _DELIMITERS
        skipped = (header_line or 1) - 1
        lines = list(itertools.islice(self._file.lines(), skipped, skipped + HEADER_WITHIN))
        lines = list(map(without_marks, lines))
        rows = []
        for at in range(len(lines)):
            readings = [self._first_row(lines[at:], skipped + at + 1, each) for each in delimiters]
            rows.append(max(readings, key=lambda row: (row.has_any(wanted), len(row.cells))))
        return rows

    def _first_row(self, lines: list[str], number: int, delimiter: str) -> TableRow:
        reader = self._reader(iter(lines), delimiter, is_spaced=delimiter != " ")
        try:
            cells = next(reader)
        except csv.Error:
            cells = lines[0].split(delimiter)
            return TableRow(number, number, cells, delimiter, problem=_BROKEN_QUOTE)
        is_spaced = delimiter != "\t" and lines[0].count(f"{delimiter} ") == len(cells) - 1 > 0
        return TableRow(number, number + reader.line_num - 1, cells, delimiter, is_spaced)

    def _reader(self, lines: Iterator[str], delimiter: str, *, is_spaced: bool) -> Any:
        return csv.reader(
            lines,
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if self._quoting else csv.QUOTE_NONE,
            skipinitialspace=is_spaced,
            strict=True,
        )

    def _split(self) -> Iterator[tuple[int, list[str], list[str] | None]]:
        """Yield each row's line number, lines and cells. The last has no cells if it is broken."""
        header = self._header.row
        number = header.last_line + 1
        lines: list[str] = []

        def feed() -> Iterator[str]:
            size = 0
            for line in itertools.islice(self._file.lines(), header.last_line, None):
                size = size + len(line) if lines else len(line)
                if size > MAX_ROW_CHARS:
                    raise csv.Error
                lines.append(line)
                yield without_marks(line)

        try:
            for cells in self._reader(feed(), self._delimiter, is_spaced=header.is_spaced):
                yield number, lines, cells
                number += len(lines)
                lines = []
        except csv.Error:
            yield number, lines, None

    def _rows(self) -> Iterator[TableRow]:
        for number, lines, cells in self._split():
            last = number + len(lines) - 1
            if cells is None:  # past this, there is no telling where a row starts
                raise UnreadableInput(f"{self._file.name}, line {number}: {_BROKEN_QUOTE}")
            if last > number and self._options.quoting is None and self._may_be_rows(cells):
                raise UnreadableInput(
                    f"{self._file.name}, lines {number} to {last} are either one row with a quoted "
                    f"cell, or a row each with a stray quote. {_CHOOSE_QUOTING}"
                )
            yield TableRow(number, last, cells, self._delimiter, has_bom=lines[0][0] == "\ufeff")

    def _may_be_rows(self, cells: list[str]) -> bool:
        """Whether the lines that a pair of quotes joins would also fit the header one by one."""
        header = self._header.row
        width = len(header.cells)
        if width == 1:  # any line fits, but only in a TSV are quotes often text
            return header.delimiter == "\t"
        spanning = [cell for cell in cells if "\n" in cell]
        if len(spanning) > 1 or '"' in spanning[0]:
            return False  # its writer quotes as CSV asks
        text = self._delimiter.join(cell if "\n" in cell else "x" if cell else "" for cell in cells)
        lines = [line for line in text.split("\n") if line.strip()]
        between_cells = re.escape(self._delimiter)
        if self._delimiter != "\t" and not header.is_spaced:
            # In prose, a space or a line break follows a comma.
            between_cells += "(?! )"
            if width == 2 and cells[-1]:
                lines = [line for line in lines if not line.endswith(self._delimiter)]
        fits = [len(re.split(between_cells, line)) == width for line in lines]
        return len(fits) > 1 and fits[0] and fits[-1] and sum(fits) > len(fits) / 2

    def _tsv_has_quoting(self) -> bool:
        """Whether quotes enclose cells, as from a spreadsheet. Most programs' TSV has none."""
        header = self._header.row
        for line in itertools.islice(self._file.lines(), max(header.line - 1, 0), header.line):
            if '"' in line:
                return True
        is_quoted = False  # a cell is in quotes that a spreadsheet would have needed
        odd_line = None  # the first with quotes that no spreadsheet would have written
        has_needless_quotes = False
        for number, lines, cells in self._split():
            if cells is None:
                return is_quoted  # if so, the file is damaged, and reading it says where
            if '"' not in lines[0]:
                continue
            text = "".join(lines)
            enclosed = _ENCLOSED_IN_TSV.findall(text)
            needless = [cell for cell in enclosed if re.fullmatch('[^",;\t\n]+', cell)]
            is_quoted |= len(needless) < len(enclosed)
            has_needless_quotes |= bool(needless)
            if needless or '"' in _ENCLOSED_IN_TSV.sub("", text):
                odd_line = odd_line or number
        if has_needless_quotes or (odd_line and is_quoted):
            raise UnreadableInput(
                f"{self._file.name}, line {odd_line}: its quotes can be read in two ways. "
                f"{_CHOOSE_QUOTING}"
            )
        return True
