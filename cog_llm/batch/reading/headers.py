"""Which row of a table is its header.

It is found by the names it must have, and the delimiter is the one that reveals them. That is surer
than csv.Sniffer's statistics, since prompts are full of punctuation.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ...errors import UnreadableInput, brief
from .records import loose, no_such_column

HEADER_WITHIN = 50  # lines
SAMPLE_LINES = 200


@dataclass(frozen=True, slots=True)
class TableRow:
    line: int
    last_line: int
    cells: list[str]
    delimiter: str = ""  # a sheet has none
    is_padded: bool = False  # a space follows each delimiter, as in prose
    starts_file: bool = False  # it has a byte-order mark
    problem: str | None = None

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.names))


def find_header(
    readings: Mapping[str, Sequence[TableRow]], wanted: Collection[str], name: str, unit: str
) -> TableRow:
    """`readings` are the first rows, split by each delimiter. The format's own comes first."""
    rows = [row for rows in readings.values() for row in rows if row.filled]
    rows = [row for row in rows if row.line <= HEADER_WITHIN]
    if not rows:
        raise UnreadableInput(f"{name} has no rows.")
    keys = set(map(loose, wanted))
    matching = [row for row in rows if keys.intersection(map(loose, row.cells))]
    if not matching:
        best = max(rows, key=lambda row: (min(row.filled, 2), -row.line, len(row.cells)))
        advice = " If there is no header, give --header-line 0 and --prompt-column column_1."
        raise no_such_column(f"{name}, {unit} {best.line}", wanted, best.names, advice)
    header, *later = sorted(matching, key=lambda row: (row.line, -len(row.cells)))
    for rival in later:
        if not _could_be_title(header, rival, readings):
            continue
        if not _is_title(header, rival, readings):
            raise UnreadableInput(
                f"{name}: the header could be {unit} {header.line} or {unit} {rival.line}. Give "
                f"--header-line {header.line} or --header-line {rival.line}."
            )
        header = rival
        break
    doubt = _row_above(header, readings[header.delimiter])
    if doubt:
        raise UnreadableInput(
            f"{name}: {unit} {header.line} has the name of the prompt's column, but the table "
            f"seems to start on {unit} {doubt.line}, with {brief(doubt.names[0], 30)}. Give "
            f"--header-line {header.line} if the header is there, or name another column with "
            "--prompt-column."
        )
    return header


def _below(top: TableRow, rows: Sequence[TableRow]) -> list[TableRow]:
    return [row for row in rows if row.line > top.last_line and row.filled]


def _could_be_title(
    first: TableRow, rival: TableRow, readings: Mapping[str, Sequence[TableRow]]
) -> bool:
    """A title can have the very word that is wanted, but the table under it is wider."""
    rows = _below(first, readings[rival.delimiter])
    if rival.line <= first.last_line or rival.filled <= first.filled:
        return False
    if any(row.filled >= rival.filled for row in rows if row.line < rival.line):
        return False
    widths = [len(row.cells) for row in _below(rival, rows)]
    if widths.count(len(rival.cells)) <= len(widths) * 0.8:
        return False
    if first.filled == 1:
        return not rival.is_padded or len(first.cells) > 1
    under_first = _below(rival, readings[first.delimiter])
    return all(len(row.cells) != len(first.cells) for row in under_first) or (
        first.delimiter == rival.delimiter and not first.names[-1]
    )


def _is_title(first: TableRow, rival: TableRow, readings: Mapping[str, Sequence[TableRow]]) -> bool:
    if _below(first, readings[rival.delimiter])[0].line < rival.line:
        return False  # what is between may be rows
    if first.filled > 1:
        return len(first.cells) < len(rival.cells) and first.is_padded and not rival.is_padded
    # A spreadsheet pads a title to the table's width, and would quote its own delimiter in a cell.
    return len(first.cells) == len(rival.cells) or rival.delimiter == next(iter(readings))


def _row_above(header: TableRow, rows: Sequence[TableRow]) -> TableRow | None:
    """Where the table starts, if what was taken for its header looks like one of its rows."""
    above = [row for row in rows if row.line < header.line and row.filled]
    if not above or above[-1].last_line + 1 < header.line:
        return None  # a blank line sets a title apart
    if len(header.cells) == 1:
        return above[0] if len(above) > 1 else None
    below = _below(header, rows)
    if sum(len(row.cells) == 1 for row in below) > len(below) / 2 or header.is_padded > bool(below):
        return above[0]  # one column, and this cell happens to have a delimiter
    alike = (row for row in above if row.is_padded <= header.is_padded)
    return next((row for row in alike if row.filled >= max(header.filled, 2)), None)
