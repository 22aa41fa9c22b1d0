"""The labelled lines in which `doctor` and `init` report."""

import contextlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..config import Settings
from ..system.log import logger

if TYPE_CHECKING:
    from ..sizing.survey import Survey


def line(label: str, text: object) -> None:
    print(f"  {label:<14}{text}", flush=True)


def report_survey(survey: "Survey", settings: Settings) -> None:
    from ..sizing.estimate import describe

    if survey.estimate:
        for label, text in describe(survey.estimate, settings):
            line(label, text)
    for sentence in survey.unchecked:
        line("not checked", sentence)


@contextlib.contextmanager
def only_warnings() -> Iterator[None]:
    """Keep a start's own lines out of a report, unless the log is for debugging."""
    level = logger.level
    if level == logging.INFO:
        logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
