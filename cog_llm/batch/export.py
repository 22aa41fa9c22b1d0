"""Writing the file that a preset's evaluator reads, from a job's output or from joined shards."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..config import Settings
from ..errors import ForeignOutput, JobChanged, brief
from ..system.log import logger
from ..system.net import public_url
from .atomic_write import disk_errors, replace_file
from .index import Index
from .output import Output
from .presets import PROMPT_COLUMN, Preset
from .progress import Progress
from .reading.records import Object, as_text, loose
from .rows import Row, id_key


@dataclass(frozen=True, slots=True)
class Export:
    path: Path
    preset: Preset
    settings: Settings
    output: Output
    index: Index
    rows: range

    def write(self) -> None:
        path = Path(os.path.realpath(self.path))
        with disk_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, self._content())
        logger.info("Exported %s, with the generator %r.", self.path, self._generator)

    def write_joined(self) -> Progress:
        """Nothing says how joined shards were made, so no row is run and the output stays as is."""
        output = self.output
        found = 0
        cut = 0
        for result in output.read(len(self.index.fingerprints)):
            position = self.index.positions.get(id_key(result.id))
            if position is None or position not in self.rows:
                raise self._mismatch(f"a result for the id {brief(result.id)}, which is no row's")
            output.keep(position, result)
            found = found + 1
            cut = cut + result.cut
        missing = next((row for row in self._chosen() if not output.has(row.index)), None)
        if missing:
            raise ForeignOutput(
                f"{output.name} has no .resume file, so it is taken as joined shards, but it lacks "
                f"results for {len(self.rows) - found:,} of {len(self.rows):,} rows, starting with "
                f"the id {brief(missing.id)}. Finish each shard, and join them again."
            )
        for pair in self._pairs():
            self._check(*pair)
        if self.path.exists() and not self._is_written():
            raise taken(self.path)
        progress = Progress(found, found, cut)
        logger.info("%s %s is taken as joined shards.", progress.summary(), output.name)
        self.write()
        return progress

    def _check(self, row: Row, result: Object) -> None:
        cells = _by_loose_name(row.cells)
        copies = _by_loose_name(result)
        for name in (PROMPT_COLUMN, *self.preset.columns):
            if as_text(cells.get(name)) != as_text(copies.get(name)):
                raise self._mismatch(f"another {name} than {row.place} of the input")
        if self.preset.needs_model_input and "model_input" not in result:
            raise self._mismatch("results that were made without this --preset")

    def _mismatch(self, what: str) -> JobChanged:
        return JobChanged(
            f"{self.output.name} has {what}. Give the input and the flags that its shards had, "
            "without --shard."
        )

    def _is_written(self) -> bool:
        if not self.path.is_file():
            return False
        with disk_errors(self.path), self.path.open("rb") as file:
            return all(file.read(len(p)) == p for p in self._content()) and not file.read(1)

    @property
    def _generator(self) -> str:
        return self.settings.served_model_name or Path(public_url(self.settings.model or "")).name

    def _chosen(self) -> Iterator[Row]:
        return (row for row in self.index.reread(self.rows) if row.index in self.rows)

    def _pairs(self) -> Iterator[tuple[Row, Object]]:
        return zip(self._chosen(), self.output.results(), strict=True)

    def _content(self) -> Iterator[bytes]:
        # The cells come from the input, since a CSV output has lost their types.
        items = (
            _by_loose_name(row.cells)
            | {"id": row.id, "output": result["output"], "model_input": result.get("model_input")}
            for row, result in self._pairs()
        )
        return self.preset.export(items, self._generator)


def taken(export: Path) -> ForeignOutput:
    return ForeignOutput(f"{export} exists, and is not this job's. Choose another --export.")


def _by_loose_name(cells: Object) -> Object:
    return {loose(name): value for name, value in cells.items()}
