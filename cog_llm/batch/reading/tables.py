"""CSV and TSV. Every cell stays text.

The header is found by the names it must have, and the delimiter is the one that reveals them.
That is surer than csv.Sniffer's statistics, since prompts are full of punctuation.
"""

import csv
import itertools
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ...errors import UnreadableInput, brief
from ...system.log import logger
from .records import MAX_ROW_CHARS, Record, loose, no_such_column
from .text import TextFile, encoding_problem

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # with one column, a spreadsheet leaves other locales' delimiters unquoted
_HEADER_WITHIN = 50

Line = tuple[int, str]


@dataclass(frozen=True, slots=True)
class _Header:
    line: int
    last_line: int
    names: list[str]
    delimiter: str
    padded: bool = False  # typed as `a, b`


class _Rows:
    """Splits lines into cells. After broken quoting it goes on from the very next line."""

    def __init__(self, lines: Iterator[Line], delimiter: str, *, padded: bool) -> None:
        self._lines, self._delimiter, self._padded = lines, delimiter, padded
        self._again: deque[Line] = deque()
        self._taken: list[Line] = []

    def __iter__(self) -> Iterator[tuple[list[Line], list[str] | None]]:
        while True:
            reader = csv.reader(
                self._feed(), delimiter=self._delimiter, skipinitialspace=self._padded, strict=True
            )
            try:
                for cells in reader:
                    taken, self._taken = self._taken, []
                    yield taken, cells
                return
            except csv.Error:
                (first, *rest), self._taken = self._taken, []
                self._again.extendleft(reversed(rest))
                yield [first], None

    def _feed(self) -> Iterator[str]:
        while line := self._again.popleft() if self._again else next(self._lines, None):
            self._taken.append(line)
            yield line[1]


class Table:
    def __init__(self, file: TextFile, wanted: Collection[str]) -> None:
        """The header is a row with one of the `wanted` names."""
        csv.field_size_limit(MAX_ROW_CHARS)
        self._file = file
        start = list(itertools.islice(file.lines(), _HEADER_WITHIN))
        self._header = header = _find_header(start, file.name, wanted)
        if any(text.strip(f'{_DELIMITERS}" \n') for _, text in start[: header.line - 1]):
            logger.info("%s: skipping what is above the header on line %d.", file.name, header.line)
        names = [loose(name) for name in header.names]
        for index, name in enumerate(names):
            if name and name in names[:index]:
                raise UnreadableInput(
                    f"{file.name}, line {header.line}: two columns are named "
                    f"{brief(header.names[index])}. Rename one."
                )

    def records(self) -> Iterator[Record]:
        header = self._header
        lines = itertools.islice(self._file.lines(), header.last_line, None)
        for taken, cells in _Rows(lines, header.delimiter, padded=header.padded):
            place, text = f"line {taken[0][0]}", "".join([line for _, line in taken])
            if cells is None and header.delimiter == "\t":  # TSV often has no quoting at all
                cells = text.rstrip("\n").split("\t")
                cells = cells if len(cells) == len(header.names) else None
            if cells is None:
                problem = 'A quote is not closed, or text follows it. Inside quotes, write " as "".'
                yield Record(place, problem=problem)
            elif (trimmed := [cell.strip() for cell in cells]) != header.names and any(trimmed):
                yield self._record(place, cells, encoding_problem(text))

    def _record(self, place: str, cells: list[str], problem: str | None) -> Record:
        names = self._header.names
        if any(cell.strip() for cell in cells[len(names) :]):
            return Record(
                place,
                problem=f"It has {len(cells)} cells and the header has {len(names)}. Put quotes "
                f"around text that has {self._header.delimiter!r} in it.",
            )
        pairs = enumerate(itertools.zip_longest(names, cells, fillvalue=""), 1)
        found = {name or f"column_{n}": cell for n, (name, cell) in pairs if name or cell.strip()}
        return Record(place, found, problem)


def _find_header(start: list[Line], name: str, wanted: Collection[str]) -> _Header:
    rows = [
        _Header(taken[0][0], taken[-1][0], [cell.strip() for cell in cells], delimiter)
        for delimiter in _DELIMITERS
        for taken, cells in _Rows(iter(start), delimiter, padded=True)
        if cells and any(cell.strip() for cell in cells)
    ]
    if not rows:
        raise UnreadableInput(f"{name} has no rows.")
    keys = set(map(loose, wanted))
    matching = [row for row in rows if keys.intersection(map(loose, row.names))]
    # A title can be the very word that is wanted, but it is narrower than the header.
    best = max(
        matching or rows,
        key=lambda row: (min(sum(map(bool, row.names)), 2), -row.line, len(row.names)),
    )
    if not matching:
        raise no_such_column(f"{name}, line {best.line}", wanted, best.names)
    text = start[best.line - 1][1]
    if problem := encoding_problem(text):
        raise UnreadableInput(f"{name}, line {best.line}: {problem}")
    delimiter = best.delimiter if len(best.names) > 1 else _NO_DELIMITER
    padded = text.count(f"{delimiter} ") == len(best.names) - 1 > 0
    return _Header(best.line, best.last_line, best.names, delimiter, padded)
