"""Getting the model ready without blocking the caller.

What is not yet cached is done in a child process. That can be cancelled at once, gives its memory
back, and keeps OpenVINO and the Hub client out of the serving process.
"""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..config import Settings
from ..errors import CorruptWeights, EngineStartFailed, find_error
from ..system.log import logger
from ..system.process import Child, RunFolder
from ..system.process.child import python_command
from ..system.resource_errors import naming_shortages
from ..system.tasks import in_background
from ..system.timeline import current_timeline, phase
from ..weights.cache import Cache, NotCached, storage_errors
from ..weights.model import Model
from . import fetching
from .resolve import resolve_model


async def cached_model(settings: Settings) -> Model | None:
    """Return the model if the cache has it, without asking any source. See its `checks`."""
    cache = Cache(settings.cache_root, may_build=False)
    try:
        with storage_errors(cache.root), phase(doing="checking the cache"):
            return await asyncio.to_thread(resolve_model, settings, cache)
    except BaseException as error:
        cache.holds.clear()  # which the traceback would keep
        if isinstance(error, NotCached):
            return None
        raise


async def is_outdated(model: Model) -> bool:
    """Ask each unpinned source whether it still has the copy that came from the cache."""
    return any(await asyncio.gather(*map(in_background, model.checks)))


async def current_cached_model(settings: Settings) -> Model | None:
    """Return the model if the cache has it and its sources have nothing newer."""
    model = await cached_model(settings)
    if model and await is_outdated(model):
        model.release()
        return None
    return model and replace(model, checks=())


async def prepare_model(settings: Settings) -> Model:
    """Return the model as its sources have it now, or as the cache does if they do not say."""
    return await current_cached_model(settings) or await fetch_model(settings)


async def fetch_model(
    settings: Settings, preview: Path | None = None, on_preview: Callable[[], None] = lambda: None
) -> Model:
    """Have a child fill the cache. It holds the entries until we do, so that none is removed.

    If the small files come before the weights, it copies them to the new folder `preview`.
    """
    is_filled = asyncio.Event()

    def on_line(line: str) -> None:
        if line == fetching.FILLED:
            is_filled.set()
        elif line == fetching.PREVIEWED:
            on_preview()
        else:
            _relay(line)

    with naming_shortages(settings.cache_root):
        child = _start_child(settings, preview, on_line)
    waits = [asyncio.create_task(is_filled.wait()), asyncio.create_task(child.wait())]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        model = await cached_model(settings) if is_filled.is_set() else None
    finally:
        for wait in waits:
            wait.cancel()
        await child.stop()
    if model:
        return replace(model, checks=())  # the child has just asked
    if is_filled.is_set():
        raise CorruptWeights(
            "The model's files changed while they were being read. Start again once they are whole."
        )
    reported = [find_error(line) for line in child.lines if line.startswith(fetching.ERROR)]
    raise next(filter(None, reported), None) or EngineStartFailed(
        f"The process preparing the weights {child.ending()}. It said:{child.cause()}"
    )


def _start_child(settings: Settings, preview: Path | None, on_line: Callable[[str], None]) -> Child:
    folder = RunFolder()
    try:
        with storage_errors(folder.path):
            saved = settings.save_for_child(folder.path)
            command = python_command(fetching.__name__, str(saved), str(preview or ""))
            return Child(command, folder, on_line=on_line)
    except BaseException:
        folder.remove()
        raise


def _relay(line: str) -> None:
    """Pass a line of the child's output on to our log or our timeline."""
    if line.startswith(fetching.LOG):
        level, _, message = line.removeprefix(fetching.LOG).partition(" ")
        logger.log(int(level), "%s", message)
    elif line.startswith(fetching.BEGIN):
        current_timeline().begin(line.removeprefix(fetching.BEGIN))
    elif line.startswith(fetching.END):
        current_timeline().end(line.removeprefix(fetching.END))
    elif not line.startswith(fetching.ERROR):
        logger.debug("weights: %s", line)
