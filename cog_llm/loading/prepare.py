"""Getting the model ready without blocking the caller.

What is not yet cached is done in a child process. That can be cancelled at once, gives its memory
back, and keeps OpenVINO and the Hub client out of the serving process.
"""

import asyncio
import logging
import signal
import sys
from collections.abc import Callable
from dataclasses import replace

from ..config import Settings
from ..errors import CogLLMError, CorruptWeights, EngineStartFailed, find_error
from ..system.log import logger
from ..system.process import Child, RunFolder
from ..system.process.child import python_command
from ..system.resource_errors import naming_shortages
from ..system.tasks import in_background
from ..weights.cache import Cache, NotCached, storage_errors
from ..weights.model import Model
from .resolve import resolve_model

_LOG = "cog-llm log: "
_ERROR = "cog-llm error: "
_FILLED = "cog-llm filled the cache"


async def cached_model(settings: Settings) -> Model | None:
    """Return the model if the cache has it, without asking any source. See its `checks`."""
    cache = Cache(settings.cache_root, may_build=False)
    try:
        with storage_errors(cache.root):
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


async def fetch_model(settings: Settings) -> Model:
    """Have a child fill the cache. It holds the entries until we do, so that none is removed."""
    is_filled = asyncio.Event()

    def on_line(line: str) -> None:
        if line == _FILLED:
            is_filled.set()
        else:
            _relay(line)

    with naming_shortages(settings.cache_root):
        child = _start_child(settings, on_line)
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
    reported = [find_error(line) for line in child.lines if line.startswith(_ERROR)]
    raise next(filter(None, reported), None) or EngineStartFailed(
        f"The process preparing the weights {child.ending()}. It said:{child.cause()}"
    )


def _start_child(settings: Settings, on_line: Callable[[str], None]) -> Child:
    folder = RunFolder()
    try:
        with storage_errors(folder.path):
            command = python_command(__name__, str(settings.save_for_child(folder.path)))
            return Child(command, folder, on_line=on_line)
    except BaseException:
        folder.remove()
        raise


def _relay(line: str) -> None:
    """Pass a line of the child's output on to our log."""
    if line.startswith(_LOG):
        level, _, message = line.removeprefix(_LOG).partition(" ")
        logger.log(int(level), "%s", message)
    elif not line.startswith(_ERROR):
        logger.debug("weights: %s", line)


def _main(settings: Settings) -> int:
    """Fill the cache as the child, and then hold its entries until the parent ends us."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"\n{_LOG}%(levelno)d %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    cache = Cache(settings.cache_root)
    try:
        with storage_errors(cache.root):
            resolve_model(settings, cache)
    except CogLLMError as error:
        print(f"\n{_ERROR}{' '.join(str(error).splitlines())}")
        return 1
    print(f"\n{_FILLED}")
    signal.pause()
    return 0


if __name__ == "__main__":
    sys.exit(_main(Settings.load_from_parent(sys.argv[1])))
