"""From a table's header and cells to records, for text files and sheets alike."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...errors import InvalidArgument, UnreadableInput, brief
from .headers import TableRow
from .records import Record, loose
from .warnings import Remark, blank

_SKIPPED = "the header again, so skipped. If that is a row, give --repeated-header keep."
_KEPT = "the same as the header, and taken as a row. To leave it out, give --repeated-header skip."
_REORDERED = (
    "the header's names in another order, taken as a row. If files were joined there, their "
    "columns are mixed up: run each file by itself."
)
_SHORT = "fewer cells than the header has. The last columns are taken as empty."


@dataclass(frozen=True, slots=True)
class TableHints:
    """What the user said about a table. The rest is found from the file."""

    header_line: int | None = None  # 0 if it has none
    delimiter: str | None = None
    quoting: bool | None = None
    keeps_repeated_header: bool | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if (self.header_line or 0) < 0:
            raise InvalidArgument("--header-line counts from 1, and 0 means that there is none.")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise InvalidArgument(
                f"--delimiter takes one character, or the word tab, not {brief(self.delimiter)}."
            )


def check_names(header: TableRow, where: str) -> None:
    if header.problem:
        raise UnreadableInput(f"{where}: {header.problem}")
    names = [name or f"column_{n}" for n, name in enumerate(header.names, 1)]
    counts = Counter(map(loose, names))
    for name in reversed(names):
        if counts[loose(name)] > 1:
            raise UnreadableInput(f"{where}: two columns are named {brief(name)}. Rename one.")


def unnamed_header(width: int, delimiter: str = "") -> TableRow:
    return TableRow(0, 0, [f"column_{n + 1}" for n in range(width)], delimiter)


def above_header(header: TableRow, first_text: str) -> Remark:
    text = f"above the header, so skipped ({brief(first_text.strip(), 40)}). If the header is "
    return Remark(1, header.line - 1, f"{text}elsewhere, give --header-line.")


def table_records(
    header: TableRow, rows: Iterable[TableRow | Remark], hints: TableHints, unit: str
) -> Iterator[Record | Remark]:
    names = header.names
    keys = [loose(name) for name in names if name]
    longest = max(map(len, names), default=0)
    key_set = set(keys)
    width = max((n for n, name in enumerate(names, 1) if name), default=0)
    for row in rows:
        if isinstance(row, Remark):
            yield row
            continue
        filled = [cell for cell in row.names if cell]
        if not (filled or row.problem):
            yield blank(row.line, row.last_line)
            continue
        is_like = len(filled) == len(keys) and len(filled[0] if filled else "") <= 2 * longest
        if is_like and loose(filled[0]) in key_set and header.line:
            found = list(map(loose, filled))
            if found == keys and hints.keeps_repeated_header is not True:
                # One word can well be a row. Several names in a row hardly ever are.
                if len(keys) > 1 or row.starts_file or hints.keeps_repeated_header is False:
                    yield Remark(row.line, row.last_line, _SKIPPED)
                    continue
                yield Remark(row.line, row.last_line, _KEPT)
            elif found != keys and set(found) == key_set:
                yield Remark(row.line, row.last_line, _REORDERED)
        if row.cells and len(row.cells) < width and row.delimiter:
            yield Remark(row.line, row.last_line, _SHORT)
        yield to_record(names, row, unit)


def to_record(names: list[str], row: TableRow, unit: str) -> Record:
    place = f"{unit} {row.line}"
    cells = row.cells
    if not cells:
        return Record(place, problem=row.problem)
    if row.delimiter and any(cell.strip() for cell in cells[len(names) :]):
        return Record(
            place,
            problem=f"It has {len(cells)} cells and the header has {len(names)}. Put quotes "
            f"around text that has {row.delimiter!r} in it.",
        )
    pairs = enumerate(itertools.zip_longest(names, cells, fillvalue=""), 1)
    found = {name or f"column_{n}": cell for n, (name, cell) in pairs if name or cell.strip()}
    return Record(place, found, row.problem)
