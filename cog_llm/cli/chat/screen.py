"""Writing to a terminal: answers to stdout and all else to stderr, with controls escaped."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from ...system.log import logger

DIM = "2"
RED = "31"

# C0 and C1 but for the tab and the line feed, and the overrides that reverse a line.
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e]")


def printable(text: str) -> str:
    """Escape each control character, so that a sequence split over chunks is harmless too."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def _write(stream: TextIO, text: str, style: str = "") -> None:
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    if style and stream.isatty() and not is_plain:
        stream.write(f"\x1b[{style}m{printable(text)}\x1b[0m")
    else:
        stream.write(printable(text))
    stream.flush()


def note(text: str, style: str = DIM) -> None:
    """Print a line that is no part of an answer."""
    _write(sys.stderr, text, style)
    _write(sys.stderr, "\n")


class TextPrinter:
    """Prints a text that comes in pieces."""

    def __init__(self, stream: TextIO, style: str = "") -> None:
        self._stream = stream
        self._style = style
        self._held = ""  # a carriage return, until we know whether a line feed follows
        self._is_in_line = False

    def add(self, piece: str) -> None:
        text = self._held + piece
        self._held = "\r" if text.endswith("\r") else ""
        shown = text.removesuffix("\r")
        if shown:
            _write(self._stream, shown, self._style)
            self._is_in_line = not shown.endswith("\n")

    def end_line(self) -> None:
        if self._is_in_line or self._held:
            self.add("\n")


@contextmanager
def escape_logs() -> Iterator[None]:
    """Escape control characters in the log, which may quote the model."""

    def escape(record: logging.LogRecord) -> bool:
        record.msg = printable(record.getMessage())
        record.args = None
        return True

    logger.addFilter(escape)
    try:
        yield
    finally:
        logger.removeFilter(escape)
