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
from .output import Output
from .presets import PROMPT_COLUMN, Preset
from .progress import Progress
from .reading.records import Object, as_text, by_key
from .rows import Index, Row, id_key


@dataclass(frozen=True, slots=True)
class Export:
    """The export of the chosen rows' results."""

    path: Path
    preset: Preset
    settings: Settings
    output: Output
    index: Index
    chosen: range

    def write(self) -> None:
        path = Path(os.path.realpath(self.path))
        with disk_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, self._content())
        logger.info("Exported %s, with the generator %r.", self.path, self._generator)

    def write_joined(self) -> Progress:
        """Export joined shards. Nothing says how they were made, so no row is run."""
        output = self.output
        progress = Progress(len(self.chosen))
        for result in output.read(len(self.index)):
            position = self.index.positions.get(id_key(result.id))
            if position is None or position not in self.chosen:
                raise self._mismatch(f"a result for the id {brief(result.id)}, which is no row's")
            output.keep(position, result)
            progress.add_earlier(result.truncated)
        missing = next((row for row in self._rows() if not output.has(row.position)), None)
        if missing:
            raise ForeignOutput(
                f"{output.name} has no .resume file, so it is taken as joined shards, but it lacks "
                f"results for {progress.total - progress.earlier:,} of {progress.total:,} rows, "
                f"starting with the id {brief(missing.id)}. Finish each shard, and join them "
                "again."
            )
        for pair in self._pairs():
            self._check(*pair)
        if self.path.exists() and not self._is_written():
            raise foreign_export(self.path)
        logger.info("%s %s is taken as joined shards.", progress.summary(), output.name)
        self.write()
        return progress

    def _check(self, row: Row, result: Object) -> None:
        cells = by_key(row.cells)
        copies = by_key(result)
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
        """Whether the file already holds exactly this export."""
        if not self.path.is_file():
            return False
        with disk_errors(self.path), self.path.open("rb") as file:
            return all(file.read(len(p)) == p for p in self._content()) and not file.read(1)

    @property
    def _generator(self) -> str:
        return self.settings.served_model_name or Path(public_url(self.settings.model or "")).name

    def _rows(self) -> Iterator[Row]:
        return (row for row in self.index.reread(self.chosen) if row.position in self.chosen)

    def _pairs(self) -> Iterator[tuple[Row, Object]]:
        return zip(self._rows(), self.output.results(), strict=True)

    def _content(self) -> Iterator[bytes]:
        # The cells come from the input, since a CSV output has lost their types.
        items = (
            by_key(row.cells)
            | {"id": row.id, "output": result["output"], "model_input": result.get("model_input")}
            for row, result in self._pairs()
        )
        return self.preset.export(items, self._generator)


def foreign_export(export: Path) -> ForeignOutput:
    return ForeignOutput(f"{export} exists, and is not this job's. Choose another --export.")
