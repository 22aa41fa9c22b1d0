"""The phases of a start: which are running, and in the end how they overlapped."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from .log import logger

_BAR_WIDTH = 30


@dataclass(slots=True)
class _Phase:
    doing: str
    start: float  # in seconds from the timeline's
    end: float | None = None


class Timeline:
    """Records the phases of the code that runs under `recording`, with its tasks and threads."""

    def __init__(self) -> None:
        self._origin = time.monotonic()
        self._phases: list[_Phase] = []
        self._is_over = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            self._is_over = True  # tasks that outlive the start still have it

    def begin(self, doing: str) -> None:
        if not self._is_over:
            self._phases.append(_Phase(doing, self._now()))

    def end(self, doing: str) -> None:
        for item in self._phases:
            if item.doing == doing and item.end is None:
                item.end = self._now()
                return

    def running(self) -> str:
        """Say what is going on now."""
        doing = dict.fromkeys(item.doing for item in self._phases if item.end is None)
        return ", and ".join(doing) or "preparing the model"

    def chart(self) -> str:
        """Draw each phase as a bar, with its times."""
        total = self._now()
        lines = []
        for item in self._phases:
            end = total if item.end is None else item.end
            gap = math.floor(item.start / total * _BAR_WIDTH)
            length = math.ceil(end / total * _BAR_WIDTH) - gap
            bar = ("." * gap + "#" * length).ljust(_BAR_WIDTH, ".")
            lines.append(f"{item.start:6.1f} to {end:5.1f} s  {bar}  {item.doing}")
        return "\n".join(lines)

    def _now(self) -> float:
        return time.monotonic() - self._origin


_current: ContextVar[Timeline | None] = ContextVar("timeline", default=None)


def current_timeline() -> Timeline:
    """Return the timeline that is recording, or else one that nobody reads."""
    return _current.get() or Timeline()


@contextmanager
def phase(done: str = "", doing: str = "") -> Iterator[None]:
    """Show a step on the timeline as `doing`, and if it succeeds, log `done` with its time."""
    timeline = current_timeline() if doing else Timeline()
    started = time.monotonic()
    timeline.begin(doing)
    try:
        yield
    finally:
        timeline.end(doing)
    if done:
        logger.info("%s in %.1f s", done, time.monotonic() - started)
