"""A warning about a request would otherwise be logged once for every row."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ..system.log import logger

# As a record's `extra`, for a warning that names its row.
NAMES_ITS_ROW = {"names_its_row": True}
_MAX_KINDS = 1000


@contextmanager
def warnings_once() -> Iterator[None]:
    """Warnings that differ only in their numbers count as one. Repeats are counted at the end."""
    first: dict[str, str] = {}
    repeats: Counter[str] = Counter()

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING or hasattr(record, *NAMES_ITS_ROW):
            return True
        message = record.getMessage()
        kind = re.sub(r"(?<!\w)[\d.,]+", "", message)
        if kind in first:
            repeats[kind] += 1
            return False
        if len(first) < _MAX_KINDS:
            first[kind] = message
        return True

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)
        for kind, count in repeats.items():
            start = first[kind] if len(first[kind]) <= 30 else f"{first[kind][:27]}..."
            logger.info("The warning %r came %s times.", start, f"{count + 1:,}")
