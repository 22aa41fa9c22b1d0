"""CSV and TSV. Every cell stays text, and every line is a row, the header or in a remark."""

import itertools
import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from ...errors import UnreadableInput
from .grid import TableHints, above_header, check_names, table_records, unnamed_header
from .headers import SAMPLE_LINES, TableRow, find_header
from .records import MAX_ROW_CHARS, Record, loose
from .splitting import Punctuation, Splitter, fits, tsv_quoting
from .text import Line, TextFile, encoding_problem
from .warnings import Remark, blank

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # with one column, a spreadsheet leaves other locales' delimiters unquoted
BROKEN_QUOTE = (
    'A quote is not closed, or text follows it. Inside quotes, write " as "". If quotes are only '
    "text in this file, give --quoting off."
)
_SWALLOWED = (
    "read as one row, since a quote opens on its first line and closes on its last. If each line "
    "is a row, give --quoting off."
)
_LONG = "a quoted cell goes on over several lines."
_UNQUOTED = "its quotes enclose no cell, so they are kept as text."


class Table:
    def __init__(
        self, file: TextFile, wanted: Collection[str], hints: TableHints, *, is_tsv: bool
    ) -> None:
        """The header is a row with one of the `wanted` names."""
        self._file = file
        self._hints = hints
        own = "\t" if is_tsv else ","
        self._header = header = self._find_header(wanted, hints.delimiter or own + DELIMITERS)
        check_names(header, f"{file.name}, line {header.line}")
        self._remarks: list[Remark] = []
        above = itertools.islice(file.lines(), max(header.line - 1, 0))
        title = next((line for line in above if line.text.strip(f'{DELIMITERS}" \n')), None)
        if title:
            self._remarks.append(above_header(header, title.text))
        elif header.line > 1:
            self._remarks.append(blank(1, header.line - 1))
        delimiter = header.delimiter if len(header.cells) > 1 else hints.delimiter or NO_DELIMITER
        self._dialect = Punctuation(delimiter, hints.quoting is not False, header.is_padded)
        self._may_be_plain = header.delimiter == "\t" and hints.quoting is None
        if self._may_be_plain and not self._has_quoted_header():
            quoting, remark = tsv_quoting(self._body(), self._dialect, len(header.cells), file.name)
            self._dialect = replace(self._dialect, quoting=quoting)
            self._remarks += [remark] if remark else []

    def records(self) -> Iterator[Record | Remark]:
        yield from self._remarks
        yield from table_records(self._header, self._rows(), self._hints, "line")

    def _find_header(self, wanted: Collection[str], delimiters: str) -> TableRow:
        number = self._hints.header_line
        name = self._file.name
        start = _sample(itertools.islice(self._file.lines(), max((number or 0) - 1, 0), None))
        readings = {each: list(self._read_start(start, each)) for each in dict.fromkeys(delimiters)}
        if number is None:
            return find_header(readings, wanted, name, "line")
        if number == 0:
            # Nothing reveals the delimiter, so it is the format's own.
            widths = (len(row.cells) for row in readings[delimiters[0]] if row.filled)
            return unnamed_header(next(widths, 1), delimiters[0])
        rows = [rows[0] for rows in readings.values() if rows and rows[0].filled]
        if not rows:
            raise UnreadableInput(f"{name} has no header on line {number}. Check --header-line.")
        keys = set(map(loose, wanted))
        return max(rows, key=lambda row: (bool(keys & set(map(loose, row.cells))), len(row.cells)))

    def _read_start(self, start: list[Line], delimiter: str) -> Iterator[TableRow]:
        dialect = Punctuation(delimiter, self._hints.quoting is not False, padded=True)
        for taken, found in Splitter(start, dialect, self._file.name):
            cells = found or dialect.plain(taken[0])
            text = taken[0].text
            is_padded = text.count(f"{delimiter} ") == len(cells) - 1 > 0
            row = _row(taken, cells, delimiter)
            problem = BROKEN_QUOTE if found is None and delimiter != "\t" else row.problem
            yield replace(row, is_padded=is_padded and delimiter != "\t", problem=problem)

    def _has_quoted_header(self) -> bool:
        header = self._header
        lines = itertools.islice(self._file.lines(), max(header.line - 1, 0), header.line)
        return any(list(map(str.strip, self._dialect.plain(at))) != header.names for at in lines)

    def _body(self) -> Iterator[Line]:
        return itertools.islice(self._file.lines(), self._header.last_line, None)

    def _rows(self) -> Iterator[TableRow | Remark]:
        dialect = self._dialect
        width = len(self._header.cells)
        for taken, cells in Splitter(self._body(), dialect, self._file.name):
            first = taken[0].number
            last = taken[-1].number
            if cells is None and self._may_be_plain and fits(dialect.plain(taken[0]), width):
                cells = dialect.plain(taken[0])
                yield Remark(first, last, _UNQUOTED)
            if cells is None:
                yield TableRow(first, last, [], problem=BROKEN_QUOTE)
                continue
            if last > first and self._hints.quoting is None:
                widths = [len(dialect.plain(line)) for line in taken[1:] if line.text.strip()]
                if 2 * sum(found >= width for found in widths) >= len(widths):
                    yield Remark(first, last, _SWALLOWED)
                else:
                    yield Remark(first, last, _LONG, logging.INFO)
            yield _row(taken, cells, dialect.delimiter)


def _row(taken: list[Line], cells: list[str], delimiter: str) -> TableRow:
    problem = encoding_problem("".join([line.text for line in taken]))
    first = taken[0]
    last = taken[-1]
    return TableRow(first.number, last.number, cells, delimiter, False, first.has_mark, problem)


def _sample(lines: Iterable[Line]) -> list[Line]:
    sample = []
    chars = 0
    for line in itertools.islice(lines, SAMPLE_LINES):
        sample.append(line)
        chars = chars + len(line.text)
        if chars > MAX_ROW_CHARS // 8:
            break
    return sample
