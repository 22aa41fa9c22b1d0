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
from pathlib import Path

from ..config import Settings
from ..errors import ForeignOutput, InvalidArgument, JobChanged
from ..llm import LLM
from ..request.options import SEED_BITS
from ..system.log import logger
from ..system.net import public_url
from ..system.tasks import in_background
from .durable import disk_errors, replace_file
from .identity import describe, differences, weights_fingerprint
from .index import Index
from .options import JobOptions
from .output import Output
from .overrides import NAMES
from .progress import Progress
from .reading.source import RowSource
from .resume import START_OVER, ResumeFile, Saved
from .rows import Row
from .runner import Runner

_ROWS_PER_TURN = 100


async def run_job(options: JobOptions, llm: LLM) -> Progress:
    """Starts `llm` only if a row has to run. The caller closes it."""
    _check_paths(options)
    with ExitStack() as cleanup:
        output = cleanup.enter_context(Output(options.output))
        job = await in_background(lambda: _Job(options, llm.settings, output, cleanup))
        await job.run(llm)
        return job.progress


def _check_paths(options: JobOptions) -> None:
    paths = [options.location.address, options.output, f"{options.output}.resume", options.export]
    real = [os.path.realpath(str(path)) for path in paths if path]
    if len(set(real)) < len(real):
        raise InvalidArgument("The input, the output and the export must be different files.")


class _Job:
    def __init__(
        self, options: JobOptions, settings: Settings, output: Output, cleanup: ExitStack
    ) -> None:
        self._options, self._settings, self._output = options, settings, output
        self._resume = ResumeFile(output)
        saved = self._resume.read()
        exports = self._claim_export(saved.exports if saved else [])
        self._source = source = RowSource(options.location, options.columns.for_prompt, cleanup)
        names = saved.inputs if saved and not output.is_empty else sorted(NAMES)
        self._form = form = options.form(source, settings, names)
        form.check_columns(source)
        self._index = Index(source.name, lambda: form.rows(source))
        self._rows = options.selection.of(len(self._index.fingerprints))
        if not self._rows:
            total = len(self._index.fingerprints)
            logger.warning("--start, --end and --shard choose none of the %d rows.", total)
        finished = self._resume.adopt_results(self._index, self._rows)
        self.progress = Progress(len(self._rows), finished)
        seed = options.inputs.get("seed", settings.defaults.get("seed"))
        job = describe(settings, options.inputs, options.layout(form))
        if saved and finished:
            asked = saved.seed if seed is None else seed
            self._refuse(differences(saved.job | {"seed": saved.seed}, job | {"seed": asked}))
            self._saved = replace(saved, exports=exports)
        else:
            self._saved = Saved(
                secrets.randbits(SEED_BITS) if seed is None else int(seed),
                job,
                None,
                exports,
                names,
            )

    def _claim_export(self, ours: list[str]) -> list[str]:
        if not (export := self._options.export):
            return ours
        name = os.path.relpath(os.path.realpath(export), self._output.path.parent)
        if export.exists() and not (name in ours and export.is_file()):
            raise ForeignOutput(f"{export} exists, and is not this job's. Choose another --export.")
        return sorted({*ours, name})

    def _refuse(self, changes: list[str]) -> None:
        if changes:
            raise JobChanged(
                f"Since the results in {self._output.name} were made, {'; '.join(changes)}. "
                f"Change that back, {START_OVER}"
            )

    async def run(self, llm: LLM) -> None:
        progress, output = self.progress, self._output
        has_work = progress.earlier < progress.total
        if has_work:
            earlier = f", after {progress.earlier:,} done earlier" if progress.earlier else ""
            count = f"{progress.total - progress.earlier:,}"
            logger.info(
                "Rows to run: %s%s. The job's seed is %d.", count, earlier, self._saved.seed
            )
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
        """The input is read again rather than held, so it could be edited under us."""
        for row in self._form.rows(self._source):
            if row.index % _ROWS_PER_TURN == 0:
                await asyncio.sleep(0)  # passing over rows never waits, and a signal may have come
            if row.index in self._rows and not self._output.has(row.index):
                if row.fingerprint != self._index.fingerprints[row.index]:
                    break
                yield row
            if row.index == self._rows[-1]:
                return
        raise JobChanged(f"{self._source.name} changed while the job ran. Run it again.")

    def _conclude(self) -> None:
        progress, export, preset = self.progress, self._options.export, self._options.preset
        if progress.failed:
            logger.error(
                "%s Their lines in %s have the errors, and the same command retries them.%s",
                progress.summary(),
                self._output.name,
                " Nothing is exported until they succeed." if export else "",
            )
            return
        logger.info("%s The results are in %s.", progress.summary(), self._output.name)
        if export and preset:
            settings, path = self._settings, Path(os.path.realpath(export))
            generator = settings.served_model_name or Path(public_url(settings.model or "")).name
            with disk_errors(path):
                path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, preset.export(self._output.results(), generator))
            logger.info("Exported %s.", export)
