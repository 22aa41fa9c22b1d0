"""From the lines of a CSV or TSV file to its cells, and whether its quotes are CSV's."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...errors import UnreadableInput
from .records import MAX_ROW_CHARS
from .text import Line
from .warnings import Remark

_MAX_ROW_LINES = 250_000
_REREADS_PER_LINE = 4
_AS_TEXT = (
    "quotes are kept as text, here and in the whole file. If they enclose cells, give --quoting on."
)
_AS_QUOTING = "quotes are taken to enclose cells. If they are only text, give --quoting off."


@dataclass(frozen=True, slots=True)
class Punctuation:
    delimiter: str
    quoting: bool = True
    padded: bool = False  # typed as `a, b`

    def plain(self, line: Line) -> list[str]:
        """The cells of a line in which quotes are only text."""
        cells = line.text.rstrip("\n").split(self.delimiter)
        return [cell.lstrip(" ") for cell in cells] if self.padded else cells


def allow_long_cells() -> None:
    """The csv module stops at 128 Ki characters, and has one limit for the whole process."""
    csv.field_size_limit(2**31 - 1)


class Splitter:
    """Yields each row's lines and cells. After broken quoting it goes on from the next line."""

    def __init__(self, lines: Iterable[Line], dialect: Punctuation, name: str) -> None:
        allow_long_cells()
        self._lines = iter(lines)
        self._dialect = dialect
        self._name = name
        self._again: deque[Line] = deque()
        self._taken: list[Line] = []
        self._chars = 0
        self._rereads_left = _REREADS_PER_LINE * _MAX_ROW_LINES

    def __iter__(self) -> Iterator[tuple[list[Line], list[str] | None]]:
        dialect = self._dialect
        if not dialect.quoting:
            yield from (([line], dialect.plain(line)) for line in self._lines)
            return
        while True:
            reader = csv.reader(
                self._feed(),
                delimiter=dialect.delimiter,
                skipinitialspace=dialect.padded,
                strict=True,
            )
            try:
                for cells in reader:
                    yield self._take(), cells
                return
            except csv.Error:
                first, *rest = self._take()
            # Otherwise a file in which every line opens a quote would take quadratic time.
            self._rereads_left += _REREADS_PER_LINE - len(rest)
            if self._rereads_left < 0:
                raise UnreadableInput(
                    f"{self._name}, line {first.number}: a quote is not closed, as on many lines "
                    "before it. If quotes are only text in this file, give --quoting off."
                )
            self._again.extendleft(reversed(rest))
            yield [first], None

    def _take(self) -> list[Line]:
        taken = self._taken
        self._taken = []
        self._chars = 0
        return taken

    def _feed(self) -> Iterator[str]:
        while line := self._again.popleft() if self._again else next(self._lines, None):
            self._taken.append(line)
            self._chars += len(line.text)
            if self._chars > MAX_ROW_CHARS or len(self._taken) > _MAX_ROW_LINES:
                raise csv.Error
            yield line.text


def fits(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not "".join(cells[width:]).strip()


def tsv_quoting(
    lines: Iterable[Line], dialect: Punctuation, width: int, name: str
) -> tuple[bool, Remark | None]:
    """Whether a TSV file quotes its cells. Spreadsheets do, and most other programs do not."""
    needed = broken = 0  # rows that fit the header only with quoting, and only without
    first: dict[str, list[Line]] = {}  # of each kind of row that fits both ways
    for taken, cells in Splitter(lines, dialect, name):
        if width == 1 and taken[0].text.strip() == '""':  # how the csv module writes an empty row
            first.setdefault("empty", taken)
            continue
        if '"' not in taken[0].text:
            if "," in taken[0].text:
                first.setdefault("bare comma", taken)
            continue
        plain = [dialect.plain(line) for line in taken if line.text.strip()]
        fits_plain = all(fits(row, width) for row in plain)
        if cells is None or (cells != plain[0] and fits_plain and not fits(cells, width)):
            broken += 1
        elif not fits_plain and fits(cells, width):
            needed += 1
        elif len(taken) > 1:
            first.setdefault("long", taken)
        else:
            for cell, text in zip(cells, plain[0], strict=False):
                first.setdefault(_kind_of(cell, text), taken)

    def remark(kinds: tuple[str, ...], text: str) -> Remark | None:
        taken = next((first[kind] for kind in kinds if kind in first), None)
        return Remark(taken[0].number, taken[-1].number, text) if taken else None

    as_text = remark(("escaped", "long", "wrapped", "wrapped comma"), _AS_TEXT)
    if needed > broken:
        return True, None
    if broken or "bare" in first:
        if needed:
            raise UnreadableInput(
                f"{name} has rows that fit the header only if quotes enclose cells, and rows that "
                "fit only if quotes are text. Give --quoting on or --quoting off."
            )
        return False, as_text
    if "escaped" in first:
        return True, remark(("escaped",), _AS_QUOTING)
    if "long" in first and width > 1:
        raise UnreadableInput(
            f"{name}, lines {first['long'][0].number} to {first['long'][-1].number} are either one "
            "row with a quoted cell, or a row each. Give --quoting on for one row, or --quoting "
            "off for a row each."
        )
    if "long" in first:
        return True, None  # each such row gets a remark of its own
    # Excel quotes the cells that have a comma, and no others.
    if first.keys().isdisjoint({"wrapped", "bare comma"}):
        return True, remark(("wrapped comma", "empty"), _AS_QUOTING)
    return False, as_text


def _kind_of(cell: str, text: str) -> str:
    """What a cell, and the text that it was read from, say of the program that wrote them."""
    if cell == text:  # one that quotes would have quoted a quote
        return "bare" if '"' in cell else "bare comma" if "," in cell else "plain"
    if '"' in cell:
        return "escaped"
    return "wrapped comma" if "," in cell else "wrapped"
