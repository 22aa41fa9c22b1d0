"""OUTPUT.resume: what the results in the output were made from.

It is a line of JSON, then a line for each row: its id's key and its cells' fingerprint, in hex. It
is replaced whole before a run writes any result, so it always covers the output. A change to it
needs a new FORMAT, an upgrade in `format_1.py`'s manner, and a fixture of the old one.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..errors import CannotResume, ForeignOutput, JobChanged, brief
from . import format_1
from .atomic_write import disk_errors, replace_file
from .identity import differences
from .output import Output
from .progress import Progress
from .reading.records import Object, by_key, listed
from .rows import Index, id_key

FORMAT = 2
START_OVER = "or choose another -o, or delete the output to start over."
_MARK = "cog-llm batch"
_START = f'{{"{_MARK}":'.encode()


@dataclass(frozen=True, slots=True)
class SavedJob:
    seed: int | None  # none for a hosted API, unless it was given
    job: Object  # everything else that decides a reply, besides the row and the weights
    weights: str | None
    defaults: Object  # the job's own inputs, below those of the deployment and of -i
    input_columns: Mapping[str, str]  # the columns that set inputs if a row has them


class ResumeFile:
    def __init__(self, output: Output) -> None:
        self.path = Path(f"{output.path}.resume")
        self.exports: list[str] = []  # files that are ours to replace, from the output's folder
        self.format = FORMAT
        self._output = output

    def read(self) -> SavedJob | None:
        """Return the job that made the output's results, if it has any."""
        if not self.path.exists():
            if self._output.is_empty:
                return None
            raise ForeignOutput(
                f"{self._output.name} exists, and has no {self.path.name} beside it to show that "
                "it is a batch's output. Choose another -o, or remove it. Joined shards can only "
                "be exported, with --export."
            )
        with disk_errors(self.path), self.path.open("rb") as file:
            line = file.readline()
        if not line.startswith(_START):
            raise ForeignOutput(f"{self.path} is not a batch's. Choose another -o, or remove it.")
        try:
            header = json.loads(line)
            if header[_MARK] > FORMAT:
                raise CannotResume(
                    f"{self.path} is in format {header[_MARK]}, and this cog-llm reads up to "
                    f"{FORMAT}. Upgrade it."
                )
            self.exports = list(header["exports"])
        except (ValueError, KeyError, TypeError):
            if self._output.is_empty:
                return None
            raise self._damaged(1) from None
        if not self._output.has_results:
            return None
        self.format = header[_MARK]
        return self._parse_header(line, 1)

    def write(self, saved: SavedJob, index: Index, chosen: range) -> None:
        header = {_MARK: FORMAT, **asdict(saved), "exports": self.exports}
        rows = itertools.islice(index.positions.items(), chosen.start, chosen.start + len(chosen))
        lines = (b"%024x %016x\n" % (key, index.fingerprints[position]) for key, position in rows)
        replace_file(self.path, itertools.chain([json.dumps(header).encode() + b"\n"], lines))

    def adopt_results(self, index: Index, chosen: range, changed_columns: set[str]) -> Progress:
        """Tell the output which rows it has, and count them. Only unfinished rows may change.

        `changed_columns` set other inputs than they did when the results were made.
        """
        output = self._output
        not_listed = f"not in {self.path.name}"
        faults: list[str | None] = [not_listed] * len(index)
        for key, fingerprint in () if output.is_empty else self._fingerprints():
            position = index.positions.get(key)
            if position is not None:
                is_same = index.fingerprints[position] == fingerprint
                faults[position] = None if is_same else "changed, or read differently"
        advice = ""
        for column in sorted(changed_columns & by_key(index.columns).keys()):
            advice = " --input-column and --data-column say whether a column sets an input."
            fault = f"read differently in the column {brief(column)}"
            for row in index.rows():
                if by_key(row.cells).get(column) not in (None, ""):
                    faults[row.position] = fault
        progress = Progress(len(chosen))
        ids_by_fault: dict[str, list[Any]] = defaultdict(list)
        for result in output.read(len(index)):
            position = index.positions.get(id_key(result.id))
            if position is None:
                ids_by_fault["no longer in the input"].append(result.id)
            elif position not in chosen:
                ids_by_fault["outside --start, --end or --shard"].append(result.id)
            elif faults[position]:
                ids_by_fault[str(faults[position])].append(result.id)
            else:
                output.keep(position, result)
                progress.add_earlier(result.truncated)
        if not_listed in ids_by_fault:
            advice += f" To export joined shards, remove {self.path.name}."
        if ids_by_fault:
            found = "; ".join(f"{fault} (id {listed(ids)})" for fault, ids in ids_by_fault.items())
            raise JobChanged(
                f"{output.journal_name} has results for rows that are now {found}. Restore those "
                f"rows, or remove their lines from it, {START_OVER}{advice}"
            )
        return progress

    def _parse_header(self, line: bytes, number: int) -> SavedJob:
        try:
            header = json.loads(line)
            if header[_MARK] == 1:
                header = format_1.upgrade(header, self._output.name)
            return SavedJob(
                None if header["seed"] is None else int(header["seed"]),
                dict(header["job"]),
                header["weights"],
                dict(header["defaults"]),
                dict(header["input_columns"]),
            )
        except (ValueError, KeyError, TypeError, AttributeError):
            raise self._damaged(number) from None

    def _fingerprints(self) -> Iterator[tuple[int, int]]:
        with disk_errors(self.path), self.path.open("rb") as file:
            first = file.readline()
            for number, line in enumerate(file, 2):
                if line.startswith(_START):  # the shards' files were joined, as their outputs were
                    self._check_shard(first, line, number)
                    continue
                try:
                    key, fingerprint = (int(word, 16) for word in line.split())
                except ValueError:
                    raise self._damaged(number) from None
                yield key, fingerprint

    def _check_shard(self, first_line: bytes, line: bytes, number: int) -> None:
        def described(saved: SavedJob) -> Object:
            columns = {f"the column {key}": name for key, name in saved.input_columns.items()}
            return saved.job | columns | {"weights": saved.weights}

        first = described(self._parse_header(first_line, 1))
        changes = differences(first, described(self._parse_header(line, number)))
        if changes:
            raise JobChanged(
                f"{self.path}, line {number} begins a shard of another job: {'; '.join(changes)}."
            )

    def _damaged(self, line: int) -> CannotResume:
        return CannotResume(f"{self.path}, line {line} is damaged. Restore it, {START_OVER}")
