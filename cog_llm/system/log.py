"""The package's logger, and how the command line and Cog show it."""

import logging
import sys
from contextvars import ContextVar
from functools import cache

from .net import redact

logger = logging.getLogger("cog_llm")
# Whether the request has a log of its own, as a prediction has under Cog.
has_own_log = ContextVar("has_own_log", default=False)


def _redact_urls(record: logging.LogRecord) -> bool:
    record.msg = redact(record.getMessage())
    record.args = ()
    return True


# It logs each request's whole URL, which a program that shows INFO lines would print.
logging.getLogger("httpx").addFilter(_redact_urls)


class _CurrentStderr(logging.Handler):
    # Cog replaces sys.stderr to route each line to its prediction, so look it up every time.
    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except (OSError, ValueError):
            self.handleError(record)


def show_logs(level: str = "info") -> None:
    """Write the package's log to stderr, from this level up."""
    if not any(isinstance(handler, _CurrentStderr) for handler in logger.handlers):
        logger.addHandler(_CurrentStderr())
    logger.setLevel(level.upper())
    logger.propagate = False


@cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)


def size_text(size: float) -> str:
    """Return a number of bytes in GB, MB or kB."""
    for unit, name in ((1e9, "GB"), (1e6, "MB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size / 1e3:.1f} kB"
