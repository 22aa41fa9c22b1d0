"""What CSV files and workbooks share: finding the header, and naming each row's cells by it."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ...errors import UnreadableInput, brief
from ...system.log import logger
from .options import InputOptions
from .records import Record, no_such_column, normalize

HEADER_WITHIN = 50  # lines


@dataclass(frozen=True, slots=True)
class TableRow:
    line: int
    last_line: int
    cells: list[str]
    delimiter: str = ""  # a sheet has none
    is_spaced: bool = False  # a space follows each delimiter, as in prose
    has_bom: bool = False
    problem: str | None = None

    @property
    def texts(self) -> list[str]:
        """The cells that are not blank, stripped."""
        return list(filter(None, map(str.strip, self.cells)))

    def has_any(self, names: Collection[str]) -> bool:
        return not set(map(normalize, names)).isdisjoint(map(normalize, self.texts))


class Header:
    """A table's header: the row that --header-line names, or the first with a `wanted` name.

    `start` holds the table's first rows, from the line of that flag if it was given.
    """

    def __init__(
        self, start: Sequence[TableRow], wanted: Collection[str], options: InputOptions, unit: str
    ) -> None:
        self._options = options
        self._unit = unit  # "line" or "row"
        self._has_warned = False
        start = [row for row in start if row.texts]
        if not start:
            raise UnreadableInput(f"{options.name} has no rows.")
        if options.header_line is None:
            self.row = self._find(start, wanted)
        elif options.header_line == 0:
            width = max(len(row.cells) for row in start) if unit == "row" else len(start[0].cells)
            names = [f"column_{n}" for n in range(1, width + 1)]
            self.row = TableRow(0, 0, names, start[0].delimiter)
        elif start[0].line == options.header_line:
            self.row = start[0]
        else:
            raise self._error(options.header_line, "it is blank. Check --header-line.")
        self._names = [cell.strip() for cell in self.row.cells]
        self._keys = [normalize(name) for name in self._names if name]
        self._width = max(n for n, name in enumerate(self._names, 1) if name)
        self._check_names()

    def _find(self, rows: Sequence[TableRow], wanted: Collection[str]) -> TableRow:
        header = next((row for row in rows if row.has_any(wanted)), None)
        if header is None:
            likeliest = max(rows, key=lambda row: min(len(row.texts), 2))
            where = f"{self._options.name}, {self._unit} {likeliest.line}"
            advice = " If there is no header, give --header-line 0 and --prompt-column column_1."
            raise no_such_column(where, wanted, likeliest.texts, advice)
        # A title can have the wanted word too, but the table under it is wider.
        below = [row for row in rows if row.line > header.last_line]
        wider = next((row for row in below if len(row.texts) > len(header.texts)), None)
        if wider and wider.has_any(wanted):
            if not (wider is below[0] and _is_title(header, wider)):
                raise self._ambiguous(header, wider)
            header = wider
        above = [row for row in rows if row.line < header.line]
        if _continues_table(above, header):
            raise self._ambiguous(above[0], header)
        if above:
            logger.warning(
                "%s: the header is %s %d, and what is above it is skipped (%s). See --header-line.",
                *(self._options.name, self._unit, header.line, brief(above[0].texts[0], 40)),
            )
        return header

    def _check_names(self) -> None:
        if self.row.problem:
            raise self._error(self.row.line, self.row.problem)
        keys = [normalize(name) or f"column_{n}" for n, name in enumerate(self._names, 1)]
        key, count = Counter(keys).most_common(1)[0]
        if count > 1:
            raise self._error(self.row.line, f"two columns are named {brief(key)}. Rename one.")

    def records(self, rows: Iterable[TableRow]) -> Iterator[Record]:
        """Yield a record for each of the rows below the header, unless it is blank."""
        for row in rows:
            texts = row.texts
            if (texts or row.problem) and not self._is_repeated(row, texts):
                yield self._record(row)

    def _is_repeated(self, row: TableRow, texts: list[str]) -> bool:
        """Whether the row is the header again, as where two files were joined."""
        choice = self._options.repeated_header
        if choice == "keep" or not self.row.line or len(texts) != len(self._keys):
            return False
        if not all(normalize(text) in self._keys for text in texts):
            return False
        keys = list(map(normalize, texts))
        if keys != self._keys:
            if set(keys) != set(self._keys):
                return False
            raise self._error(
                row.line,
                "it has the header's names in another order. If files were joined there, run "
                "each by itself. If it is a row, give --repeated-header keep.",
            )
        # One word can well be a row. Several names in a row hardly ever are.
        is_header = len(keys) > 1 or row.has_bom or choice == "skip"
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s, %s %d is the same as the header, and is %s. See --repeated-header.",
                *(self._options.name, self._unit, row.line, "skipped" if is_header else "run"),
            )
        return is_header

    def _record(self, row: TableRow) -> Record:
        place = f"{self._unit} {row.line}"
        problem = row.problem
        if row.delimiter and "".join(row.cells[len(self._names) :]).strip():
            return Record(
                place,
                problem=f"It has {len(row.cells)} cells and the header has {len(self._names)}. "
                f"Put quotes around text that has {row.delimiter!r} in it.",
            )
        if row.delimiter and len(row.cells) < self._width and self._options.short_rows != "pad":
            problem = (
                f"It has only {len(row.cells)} of the header's {self._width} cells, so it may be "
                "cut off. If the last cells are just empty, give --short-rows pad."
            )
        pairs = enumerate(itertools.zip_longest(self._names, row.cells, fillvalue=""), 1)
        cells = {name or f"column_{n}": cell for n, (name, cell) in pairs if name or cell.strip()}
        return Record(place, cells, problem)

    def _ambiguous(self, first: TableRow, second: TableRow) -> UnreadableInput:
        return UnreadableInput(
            f"{self._options.name}: the header could be {self._unit} {first.line} or {self._unit} "
            f"{second.line}. Give --header-line {first.line} or --header-line {second.line}."
        )

    def _error(self, line: int, problem: str) -> UnreadableInput:
        return UnreadableInput(f"{self._options.name}, {self._unit} {line}: {problem}")


def _is_title(row: TableRow, header: TableRow) -> bool:
    """Whether a lone cell is set apart from the header, or padded as a spreadsheet pads it."""
    is_apart = row.last_line + 1 < header.line
    is_padded = len(row.cells) == len(header.cells) and bool(row.cells[0].strip())
    return len(row.texts) == 1 and (is_apart or is_padded)


def _continues_table(above: Sequence[TableRow], header: TableRow) -> bool:
    """Whether what was taken for the header could be a row of a table that starts above it."""
    if not above or above[-1].last_line + 1 < header.line:
        return False  # a blank line sets a title apart
    if len(header.texts) == 1 or header.is_spaced:
        return len(above) > 1 or len(above[0].texts) >= max(len(header.texts), 2)
    alike = [row for row in above if row.delimiter == header.delimiter and not row.is_spaced]
    return any(len(row.texts) >= len(header.texts) for row in alike)
