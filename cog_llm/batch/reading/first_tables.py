"""CSV and TSV by the first rules, for the jobs that began under them. This can never change."""

import itertools
from collections.abc import Collection, Iterator

from .grid import to_record
from .headers import HEADER_WITHIN, TableRow
from .records import Record, loose
from .splitting import Punctuation, Splitter
from .tables import BROKEN_QUOTE, DELIMITERS, NO_DELIMITER
from .text import TextFile, encoding_problem


def read_first_table(file: TextFile, wanted: Collection[str]) -> Iterator[Record]:
    start = list(itertools.islice(file.lines(), HEADER_WITHIN))
    keys = set(map(loose, wanted))
    matching = [
        TableRow(taken[0].number, taken[-1].number, cells, delimiter)
        for delimiter in DELIMITERS
        for taken, cells in Splitter(start, Punctuation(delimiter, padded=True), file.name)
        if cells and keys.intersection(map(loose, cells))
    ]
    if not matching:
        return
    header = max(matching, key=lambda row: (min(row.filled, 2), -row.line, len(row.cells)))
    names = header.names
    delimiter = header.delimiter if len(names) > 1 else NO_DELIMITER
    padded = start[header.line - 1].text.count(f"{delimiter} ") == len(names) - 1 > 0
    lines = itertools.islice(file.lines(), header.last_line, None)
    for taken, cells in Splitter(lines, Punctuation(delimiter, padded=padded), file.name):
        number = taken[0].number
        text = "".join([line.text for line in taken])
        if cells is None and delimiter == "\t":
            cells = text.rstrip("\n").split("\t")
            cells = cells if len(cells) == len(names) else None
        if cells is None:
            yield Record(f"line {number}", problem=BROKEN_QUOTE)
            continue
        row = TableRow(number, number, cells, delimiter, problem=encoding_problem(text))
        if row.filled and row.names != names:
            yield to_record(names, row, "line")
