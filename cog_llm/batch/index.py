"""One pass over the whole input before any work: which rows there are, in a few bytes each."""

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ..errors import DuplicateId, InvalidArgument, JobChanged, brief
from .rows import Row, id_key

_MAX_COLUMNS = 10_000


@dataclass(frozen=True, slots=True)
class Selection:
    start: int = 0
    end: int | None = None
    shard: int = 0
    shards: int = 1

    def __post_init__(self) -> None:
        if self.start < 0 or (self.end is not None and self.end <= self.start):
            raise InvalidArgument(
                "--start counts rows from 0, and --end, the first row to leave out, must be "
                "above it."
            )
        if not 0 <= self.shard < self.shards:
            raise InvalidArgument("--shard I/N counts from 0: four shards are 0/4 to 3/4.")

    def of(self, total: int) -> range:
        """Shards are runs of rows, so their outputs join in input order."""
        rows = range(total)[self.start : self.end]
        first, last = (len(rows) * n // self.shards for n in (self.shard, self.shard + 1))
        return rows[first:last]


class Index:
    def __init__(self, name: str, rows: Callable[[], Iterator[Row]]) -> None:
        """Ids are checked across the whole input, since its shards will be joined."""
        self.positions: dict[int, int] = {}  # by the id's key, in input order
        self.fingerprints = array("Q")
        self.columns: dict[str, Row] = {}  # each with its first cell
        self._name = name
        self._rows = rows
        first: Row | None = None
        repeats = 0
        for row in rows():
            if self.positions.setdefault(id_key(row.id), row.index) != row.index:
                first = first or row
                repeats = repeats + 1
            self.fingerprints.append(row.fingerprint)
            for column, value in row.cells.items():
                if column not in self.columns and len(self.columns) < _MAX_COLUMNS:
                    self.columns[column] = replace(row, cells={column: value})
        if first:
            position = self.positions[id_key(first.id)]
            earlier = next(row for row in rows() if row.index == position)
            others = f" In all, {repeats:,} rows repeat an id." if repeats > 1 else ""
            raise DuplicateId(
                f"{name} has the id {brief(first.id)} on {earlier.place} and again on "
                f"{first.place}.{others} Give each row its own, or name another column with "
                "--id-column."
            )

    def reread(self, chosen: range) -> Iterator[Row]:
        """All rows up to the last chosen one. They are not held, so they could have been edited."""
        rows = self._rows()
        for at in range(chosen.stop):
            row = next(rows, None)
            if row is None or (at in chosen and row.fingerprint != self.fingerprints[at]):
                raise JobChanged(f"{self._name} changed while the job ran. Run it again.")
            yield row
