"""A job's rows: their ids, the index of them all, and the interface of their two forms."""

import hashlib
import json
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import CogLLMError, DuplicateId, JobChanged, UnreadableInput, brief
from ..llm import LLM
from .output import Outcome
from .reading.records import Object, is_blank
from .reading.source import RowSource

_MAX_COLUMNS = 10_000
_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def digest(value: Any, size: int) -> int:
    """Hash a JSON value to `size` bytes. Resume files and seeds hold these, so it cannot change."""
    return int.from_bytes(hashlib.sha256(_canonical(value).encode()).digest()[:size])


def id_key(row_id: object) -> int:
    """Hash an id. 7 and "7" are one, so that a row has one seed whichever format holds it."""
    return digest(str(row_id), 12)


@dataclass(frozen=True, slots=True)
class Row:
    position: int  # in the whole input, from 0
    id: str | int | float
    place: str
    cells: Object
    problem: str | None  # why it cannot run

    @property
    def fingerprint(self) -> int:
        """A hash of the cells. A row that cannot run matches no row that has."""
        return 0 if self.problem else digest(self.cells, 8)

    def seed_input(self, job_seed: int | None) -> Object:
        """Return its seed, of 30 bits, so that with a sample's number it fits every provider."""
        return {} if job_seed is None else {"seed": digest([job_seed, str(self.id)], 4) >> 2}


@dataclass(frozen=True, slots=True)
class RowRequest:
    """A row, checked as far as it can be without the model."""

    row: Row
    inputs: Object
    samples: int  # how many places it takes in the engine


class RowForm(ABC):
    """How rows become requests, and replies become lines: plain rows, or OpenAI's batch lines."""

    name: str
    input_columns: Mapping[str, str]  # each with the input that it sets

    @abstractmethod
    def id_column(self, cells: Object) -> str | None: ...

    @abstractmethod
    def check_columns(self, index: "Index") -> None:
        """Refuse an input whose columns do not suit the job, and log what becomes of them."""

    def check_cells(self, cells: Object) -> str | None:
        """Return why a row with these cells cannot run, if it is plain to see."""
        return None

    @abstractmethod
    def request(self, row: Row, job_seed: int | None) -> RowRequest: ...

    @abstractmethod
    async def answer(self, llm: LLM, request: RowRequest) -> Outcome: ...

    @abstractmethod
    def failure(self, row: Row, error: Object) -> Outcome: ...

    @abstractmethod
    def is_jobs_fault(self, row: Row, error: CogLLMError) -> bool:
        """Whether every other row would fail in the same way."""


class Index:
    """Which rows the input has, in a few bytes each. Making it reads and checks them all.

    Ids are checked across the whole input, since its shards will be joined.
    """

    def __init__(self, source: RowSource, form: RowForm) -> None:
        self.name = source.name
        self.positions: dict[int, int] = {}  # by the id's key, in input order
        self.fingerprints = array("Q")
        self.columns: Object = {}  # each with its first value
        self._source = source
        self._form = form
        repeat = None
        for row in self.rows():
            if self.positions.setdefault(id_key(row.id), row.position) != row.position:
                repeat = repeat or row
            self.fingerprints.append(row.fingerprint)
            if len(self.columns) < _MAX_COLUMNS:
                for column, value in row.cells.items():
                    self.columns.setdefault(column, value)
        if not self.columns:
            for row in self.rows():
                problem = row.problem or "It is empty."
                raise UnreadableInput(f"No row can be read. {self.name}, {row.place}: {problem}")
            raise UnreadableInput(f"{self.name} has no rows.")
        form.check_columns(self)
        if repeat:
            first = next(row for row in self.rows() if str(row.id) == str(repeat.id))
            raise DuplicateId(
                f"{self.name} has the id {brief(repeat.id)} on {first.place} and again on "
                f"{repeat.place}. Give each row its own, or name another column with --id-column."
            )

    def __len__(self) -> int:
        return len(self.fingerprints)

    def rows(self) -> Iterator[Row]:
        has_ids = self._form.id_column(self._source.first_cells()) is not None
        for position, record in enumerate(self._source.records()):
            problem = record.problem or self._form.check_cells(record.cells)
            column = self._form.id_column(record.cells)
            row_id: Any = None if column is None else record.cells[column]
            if isinstance(row_id, bool | list | dict):
                problem = f"An id is text or a number, not {brief(row_id)}."
                row_id = None
            if is_blank(row_id):
                # Among rows with ids, a bare number could be another row's.
                row_id = f"row-{position}" if has_ids else position
            elif isinstance(row_id, str):
                row_id = row_id.strip()
            yield Row(position, row_id, record.place, record.cells, problem)

    def reread(self, chosen: range) -> Iterator[Row]:
        """Yield all rows up to the last chosen one, and check that those have not been edited."""
        rows = self.rows()
        for position in range(chosen.stop):
            row = next(rows, None)
            if row is None or (
                position in chosen and row.fingerprint != self.fingerprints[position]
            ):
                raise JobChanged(f"{self.name} changed while the job ran. Run it again.")
            yield row
