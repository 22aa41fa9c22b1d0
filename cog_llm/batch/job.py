"""One run of a job, from checking its files to its summary.

Nothing on disk changes, and no engine starts, until the input and the earlier results have passed
every check.
"""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import replace

from ..config import Settings
from ..errors import CannotResume, InvalidArgument, JobChanged
from ..llm import LLM
from ..request.options import SEED_BITS
from ..system.log import logger
from ..system.tasks import in_background
from .export import Export, taken
from .identity import describe, differences, weights_fingerprint
from .index import Index
from .options import JobOptions
from .output import Output
from .overrides import NAMES
from .progress import Progress
from .reading.source import RowSource
from .resume import RULES, START_OVER, ResumeFile, Saved
from .rows import Row
from .runner import Runner

_ROWS_PER_TURN = 100


async def run_job(options: JobOptions, llm: LLM) -> Progress:
    """Starts `llm` only if a row has to run. The caller closes it."""
    _check_paths(options)
    with ExitStack() as cleanup:
        output = cleanup.enter_context(Output(options.output))
        job = await in_background(lambda: _Job(options, llm.settings, output, cleanup))
        if not job.is_joined:
            await job.run(llm)
        return job.progress


def _check_paths(options: JobOptions) -> None:
    paths = [options.location.address, options.output, f"{options.output}.resume", options.export]
    real = [os.path.realpath(str(path)) for path in paths if path]
    if len(set(real)) < len(real):
        raise InvalidArgument("The input, the output and the export must be different files.")


def _has_results(output: Output) -> bool:
    try:
        return output.has_results
    except CannotResume:
        return False  # another program's file


class _Job:
    def __init__(
        self, options: JobOptions, settings: Settings, output: Output, cleanup: ExitStack
    ) -> None:
        self._settings = settings
        self._output = output
        self._resume = ResumeFile(output)
        self.is_joined = bool(options.export) and self._resume.is_missing and _has_results(output)
        saved = None if self.is_joined else self._resume.read()
        begun = saved if saved and output.has_results else None
        self._options = options = replace(options, first_rules=bool(begun and begun.rules == 1))
        exports = [] if self.is_joined else self._claim_export(saved.exports if saved else [])
        names = begun.inputs if begun else sorted(NAMES)
        self._read_input(names, cleanup)
        if self._export and self.is_joined:
            self.progress = self._export.write_joined()
            return
        self.progress = self._resume.adopt_results(self._index, self._rows)
        seed = options.inputs.get("seed", settings.defaults.get("seed"))
        job = describe(settings, options.shared_inputs(settings), options.layout(self._form))
        if begun:
            asked = begun.seed if seed is None else seed
            self._refuse(differences(begun.job | {"seed": begun.seed}, job | {"seed": asked}))
            self._saved = replace(begun, exports=exports)
            return
        if seed is None and settings.engine != "remote":  # a hosted API may refuse a seed
            seed = secrets.randbits(SEED_BITS)
        self._saved = Saved(None if seed is None else int(seed), job, None, exports, names, RULES)

    def _read_input(self, input_names: list[str], cleanup: ExitStack) -> None:
        options = self._options
        wanted = options.columns.for_prompt
        first_rules = options.first_rules
        source = RowSource(options.location, wanted, cleanup, first_rules=first_rules)
        self._form = form = options.form(source, self._settings, input_names)
        form.check_columns(source)
        self._index = Index(source.name, lambda: form.rows(source))
        form.describe(self._index.columns)
        self._rows = options.selection.of(total := len(self._index.fingerprints))
        if not self._rows:
            logger.warning("--start, --end and --shard choose none of the %d rows.", total)

    @property
    def _export(self) -> Export | None:
        path = self._options.export
        preset = self._options.preset
        if not (path and preset):
            return None
        return Export(path, preset, self._settings, self._output, self._index, self._rows)

    def _claim_export(self, ours: list[str]) -> list[str]:
        export = self._options.export
        if not export:
            return ours
        name = os.path.relpath(os.path.realpath(export), self._output.path.parent)
        if export.exists() and not (name in ours and export.is_file()):
            raise taken(export)
        return sorted({*ours, name})

    def _refuse(self, changes: list[str]) -> None:
        if changes:
            raise JobChanged(
                f"Since the results in {self._output.name} were made, {'; '.join(changes)}. "
                f"Change that back, {START_OVER}"
            )

    async def run(self, llm: LLM) -> None:
        progress = self.progress
        output = self._output
        has_work = progress.earlier < progress.total
        if has_work:
            earlier = f", after {progress.earlier:,} done earlier" if progress.earlier else ""
            count = f"{progress.total - progress.earlier:,}"
            seed = "" if self._saved.seed is None else f" The job's seed is {self._saved.seed}."
            self._options.log_preset(self._settings)
            logger.info("Rows to run: %s%s.%s", count, earlier, seed)
            await llm.start()
        if progress.total and not self._settings.engine_url:  # a server's weights cannot be seen
            model = await llm.weights()
            weights = weights_fingerprint(model)
            if self._saved.weights not in (None, weights):
                self._refuse([f"the weights or the tokenizer of {model.name} have changed"])
            self._saved = replace(self._saved, weights=weights)
        self._resume.write(self._saved, self._index, self._rows)
        self._index.positions.clear()  # most of the memory
        output.keep_if_empty = True
        output.repair()
        try:
            if has_work:
                runner = Runner(llm, self._form, self._saved.seed, output, progress)
                await runner.run(self._due_rows())
            output.sort()
        except BaseException:
            logger.warning(
                "Stopped with %s The same command goes on from here.", progress.summary()
            )
            raise
        self._conclude()

    async def _due_rows(self) -> AsyncIterator[Row]:
        for row in self._index.reread(self._rows):
            if row.index % _ROWS_PER_TURN == 0:
                await asyncio.sleep(0)  # passing over rows never waits, and a signal may have come
            if row.index in self._rows and not self._output.has(row.index):
                yield row

    def _conclude(self) -> None:
        progress = self.progress
        export = self._export
        if progress.failed:
            logger.error(
                "%s The errors are in %s, and the same command retries those rows.%s",
                progress.summary(),
                self._output.name,
                " Nothing is exported until they succeed." if export else "",
            )
            return
        logger.info("%s The results are in %s.", progress.summary(), self._output.name)
        if export:
            export.write()
