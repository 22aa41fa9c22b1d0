"""Getting the model ready without blocking the caller.

What is not yet cached is done in a child process. That can be cancelled at once, gives its memory
back, and keeps OpenVINO and the Hub client out of the serving process.
"""

import asyncio
import logging
import sys

from ..config import Settings
from ..errors import CogLLMError, CorruptWeights, EngineStartFailed, find_error
from ..system.log import logger
from ..system.net import redact
from ..system.process import Child, RunFolder
from ..system.process.child import python_command
from ..system.shortages import naming_shortages
from ..weights.cache import Cache, NotCached, storage_errors
from ..weights.model import Model
from .resolve import resolve_model

_LOG, _ERROR = "cog-llm log: ", "cog-llm error: "


async def cached_model(settings: Settings) -> Model | None:
    cache = Cache(settings.cache_root, may_build=False)
    try:
        with storage_errors(cache.root):
            return await asyncio.to_thread(resolve_model, settings, cache)
    except BaseException as error:
        cache.holds.clear()  # which the traceback would keep
        if isinstance(error, NotCached):
            return None
        raise


async def prepare_model(settings: Settings) -> Model:
    if (model := await cached_model(settings)) is None:
        await _fill_cache(settings)
        model = await cached_model(settings)
    if model is None:
        raise CorruptWeights(
            "The model's files changed while they were being read. Start again once they are whole."
        )
    return model


async def _fill_cache(settings: Settings) -> None:
    with naming_shortages(settings.cache_root):
        child = _start_child(settings)
    try:
        await child.wait()
    finally:
        await child.stop()
    if child.exit_code != 0:
        reported = [find_error(line) for line in child.lines if line.startswith(_ERROR)]
        raise next(filter(None, reported), None) or EngineStartFailed(
            f"The process preparing the weights {child.ending()}. It said:{redact(child.cause())}"
        )


def _start_child(settings: Settings) -> Child:
    folder = RunFolder()
    try:
        with storage_errors(folder.path):
            command = python_command(__name__, str(settings.hand_over(folder.path)))
            return Child(command, folder, on_line=_relay)
    except BaseException:
        folder.remove()
        raise


def _relay(line: str) -> None:
    if line.startswith(_LOG):
        level, _, message = line.removeprefix(_LOG).partition(" ")
        logger.log(int(level), "%s", message)
    elif not line.startswith(_ERROR):
        logger.debug("weights: %s", redact(line))


def _main(settings: Settings) -> int:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"\n{_LOG}%(levelno)d %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with storage_errors(settings.cache_root):
            resolve_model(settings, Cache(settings.cache_root))
    except CogLLMError as error:
        print(f"\n{_ERROR}{' '.join(str(error).splitlines())}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main(Settings.take_over(sys.argv[1])))
