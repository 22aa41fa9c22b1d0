"""OUTPUT.resume: what the results in the output were made from.

Format 1 is a line of JSON, then a line for each row: its id's key and its cells' fingerprint, in
hex. The file is replaced whole before a run writes any result, so it always covers the output.
A later format must go on reading this one: tests/batch/format_1 holds an interrupted job.
"""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import CannotResume, ForeignOutput, JobChanged, brief
from .atomic_write import disk_errors, replace_file
from .identity import differences
from .index import Index
from .output import Output
from .progress import Progress
from .reading.records import Object
from .rows import id_key

FORMAT = 1
# How tables and templates are read, and what presets set. A header without `rules` has the first.
RULES = 2
_MARK = "cog-llm batch"
_START = f'{{"{_MARK}":'.encode()
_NAMED = 5
# For a header without `inputs`. To such a job, a column named after a newer input is only data.
_FIRST_INPUTS = """
    prompt messages image system_prompt prompt_template chat_template_kwargs max_tokens min_tokens
    max_new_tokens min_new_tokens temperature top_p top_k length_penalty presence_penalty
    frequency_penalty repetition_penalty seed stop stop_sequences stop_token_ids ignore_eos n
    include_stop_str_in_output json_schema tools tool_choice log_performance_metrics
""".split()  # noqa: SIM905
START_OVER = "or choose another -o, or delete the output to start over."


@dataclass(frozen=True, slots=True)
class Saved:
    seed: int | None  # none for a hosted API, unless it was given
    job: Object  # everything that decides a reply, besides the row and the weights
    weights: str | None
    exports: list[str]  # the files that are ours to replace, relative to the output's folder
    inputs: list[str]  # the columns that could set inputs when the job began
    rules: int


class ResumeFile:
    def __init__(self, output: Output) -> None:
        self.path = Path(f"{output.path}.resume")
        self._output = output

    @property
    def is_missing(self) -> bool:
        return not self.path.exists()

    def read(self) -> Saved | None:
        if self.is_missing:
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
            rules = header.get("rules", 1)
            if rules > RULES:
                raise CannotResume(f"{self.path} was begun by a newer cog-llm. Upgrade this one.")
            return Saved(
                None if header["seed"] is None else int(header["seed"]),
                dict(header["job"]),
                header["weights"],
                list(header["exports"]),
                list(header.get("inputs", _FIRST_INPUTS)),
                rules,
            )
        except (ValueError, KeyError, TypeError):
            if self._output.is_empty:
                return None
            raise self._damaged(1) from None

    def write(self, saved: Saved, index: Index, rows: range) -> None:
        header: Object = {_MARK: FORMAT, "seed": saved.seed, "job": saved.job}
        header |= {"weights": saved.weights, "exports": saved.exports}
        header |= {"inputs": saved.inputs, "rules": saved.rules}
        chosen = itertools.islice(index.positions.items(), rows.start, max(rows.stop, rows.start))
        lines = (b"%024x %016x\n" % (key, index.fingerprints[at]) for key, at in chosen)
        replace_file(self.path, itertools.chain([json.dumps(header).encode() + b"\n"], lines))

    def adopt_results(self, index: Index, rows: range) -> Progress:
        """Tell the output which rows it has, and count them. Only unfinished rows may change."""
        output = self._output
        total = len(index.fingerprints)
        known: list[bool | None] = [None] * total  # whether a row is as it was
        for key, fingerprint in () if output.is_empty else self._rows():
            position = index.positions.get(key)
            if position is not None:
                known[position] = index.fingerprints[position] == fingerprint
        faults: dict[str, list[Any]] = {}
        counts: dict[str, int] = {}
        finished = cut = 0
        for result in output.read(total):
            position = index.positions.get(id_key(result.id))
            if position is None:
                fault = "no longer in the input"
            elif position not in rows:
                fault = "outside --start, --end or --shard"
            elif not known[position]:
                fault = "changed" if known[position] is False else f"not in {self.path.name}"
            else:
                output.keep(position, result)
                finished = finished + 1
                cut = cut + result.cut
                continue
            counts[fault] = counts.get(fault, 0) + 1
            if counts[fault] <= _NAMED:
                faults.setdefault(fault, []).append(result.id)
        if faults:
            listed = "; ".join(_listed(fault, ids, counts[fault]) for fault, ids in faults.items())
            is_joined = f"not in {self.path.name}" in faults
            raise JobChanged(
                f"{output.name} has results for rows that are now {listed}. Restore those rows, or "
                f"remove their lines from the output, {START_OVER}"
                + f" To export joined shards, remove {self.path.name}."
                * is_joined
            )
        return Progress(len(rows), finished, cut)

    def _rows(self) -> Iterator[tuple[int, int]]:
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

    def _check_shard(self, first: bytes, other: bytes, line: int) -> None:
        try:
            before, now = (
                header["job"] | {name: header.get(name) for name in ("weights", "rules")}
                for header in map(json.loads, (first, other))
            )
        except (ValueError, KeyError, TypeError):
            raise self._damaged(line) from None
        changes = differences(before, now)
        if changes:
            raise JobChanged(
                f"{self.path}, line {line} begins a shard of another job: {'; '.join(changes)}."
            )

    def _damaged(self, line: int) -> CannotResume:
        return CannotResume(f"{self.path}, line {line} is damaged. Restore it, {START_OVER}")


def _listed(fault: str, ids: list[Any], count: int) -> str:
    more = f" and {count - len(ids):,} more" if count > len(ids) else ""
    return f"{fault} (id {', '.join(map(brief, ids))}{more})"
