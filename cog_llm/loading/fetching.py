"""The child process that fills the cache, and the lines in which it reports to its parent."""

import contextlib
import logging
import os
import signal
import sys
from functools import partial
from pathlib import Path

from ..config import Settings
from ..errors import CogLLMError
from ..system.log import logger
from ..system.timeline import Timeline
from ..text.tokenizer import has_tokenizer
from ..weights.cache import Cache, storage_errors
from ..weights.model import copy_files, small_files
from .resolve import resolve_model

LOG = "cog-llm log: "
ERROR = "cog-llm error: "
BEGIN = "cog-llm begins: "
END = "cog-llm ends: "
PREVIEWED = "cog-llm wrote the preview"
FILLED = "cog-llm filled the cache"


def _report(line: str) -> None:
    sys.stdout.write(f"\n{line}\n")  # in one write, and clear of what libraries have printed


class _ParentsTimeline(Timeline):
    def begin(self, doing: str) -> None:
        _report(BEGIN + doing)

    def end(self, doing: str) -> None:
        _report(END + doing)


def _write_preview(preview: Path, folder: Path) -> None:
    """Copy the small files from the first folder that has enough of them to start on."""
    if preview.exists() or not ((folder / "config.json").is_file() and has_tokenizer(folder)):
        return
    with contextlib.suppress(OSError):  # the start does without
        preview.mkdir()
        copy_files(small_files(folder), folder, preview)
        _report(PREVIEWED)


def _main(settings: Settings, preview: str) -> None:
    """Fill the cache, and then hold its entries until the parent ends us."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"\n{LOG}%(levelno)d %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    cache = Cache(settings.cache_root)
    if preview:
        cache.on_small_files = partial(_write_preview, Path(preview))
    try:
        with storage_errors(cache.root), _ParentsTimeline().recording():
            resolve_model(settings, cache)
    except CogLLMError as error:
        _report(ERROR + " ".join(str(error).splitlines()))
        os._exit(1)  # an orderly exit would wait for the other shards' downloads
    _report(FILLED)
    signal.pause()


if __name__ == "__main__":
    _main(Settings.load_from_parent(sys.argv[1]), sys.argv[2])
