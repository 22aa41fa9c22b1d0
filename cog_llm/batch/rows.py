"""A row, and what the two forms of row have in common: plain ones and OpenAI's batch lines."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import CogLLMError, brief
from ..llm import LLM
from .layouts import Outcome
from .reading.records import Object, Record, is_blank
from .reading.source import RowSource

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def digest(value: Any, size: int) -> int:
    """Resume files and seeds are made of these, so this can never change."""
    return int.from_bytes(hashlib.sha256(_canonical(value).encode()).digest()[:size])


def id_key(row_id: object) -> int:
    """7 and "7" are one id, so that a row has one seed whichever format holds it."""
    return digest(str(row_id), 12)


@dataclass(frozen=True, slots=True)
class Row:
    index: int  # in the whole input, from 0
    id: str | int | float
    place: str
    cells: Object
    problem: str | None

    @property
    def fingerprint(self) -> int:
        return digest(self.cells, 8)

    def seeded(self, job_seed: int | None) -> Object:
        """30 bits, so that with a sample's number added it fits every provider's integers."""
        return {} if job_seed is None else {"seed": digest([job_seed, str(self.id)], 4) >> 2}


@dataclass(frozen=True, slots=True)
class Answer:
    outcome: Outcome
    usage: dict[str, int]


@dataclass(frozen=True, slots=True)
class RowRequest:
    """A row, checked as far as it can be without the model."""

    row: Row
    inputs: Object
    samples: int  # how many places it takes in the engine


class Form(ABC):
    name: str

    @abstractmethod
    def id_column(self, cells: Object) -> str | None: ...

    @abstractmethod
    def check_columns(self, source: RowSource) -> None:
        """Refuse an input in which no row could run."""

    @abstractmethod
    def describe(self, columns: Mapping[str, Row]) -> None:
        """Log what becomes of the input's columns, each given with the first row that has it."""

    @abstractmethod
    def request(self, row: Row, job_seed: int | None) -> RowRequest: ...

    @abstractmethod
    async def answer(self, llm: LLM, request: RowRequest) -> Answer: ...

    @abstractmethod
    def failure(self, row: Row, error: Object) -> Outcome: ...

    def is_jobs_fault(self, row: Row, error: CogLLMError) -> bool:
        """Whether every other row would fail in the same way."""
        return False

    def rows(self, source: RowSource) -> Iterator[Row]:
        first = first_cells(source)
        has_ids = self.id_column(first) is not None
        for index, record in enumerate(source.records()):
            # Among rows with ids, a bare number could be another row's.
            yield self._row(record, index, f"row-{index}" if has_ids else index)

    def _row(self, record: Record, index: int, fallback: str | int) -> Row:
        column = self.id_column(record.cells)
        problem = record.problem
        given = None if column is None else record.cells[column]
        if isinstance(given, bool | list | dict):
            given, problem = None, f"An id is text or a number, not {brief(given)}."
        row_id = fallback if given is None or is_blank(given) else given
        row_id = row_id.strip() if isinstance(row_id, str) else row_id
        return Row(index, row_id, record.place, record.cells, problem)


def first_cells(source: RowSource) -> Object:
    return next((record.cells for record in source.records() if record.cells), {})
