"""What a reader skipped or had to decide, so that no line goes without a word."""

import logging
from collections import Counter
from dataclasses import dataclass

from ...system.log import logger

_RUNS_NAMED = 10


@dataclass(frozen=True, slots=True)
class Remark:
    first: int  # line
    last: int
    text: str  # the same for every line that it is made of
    level: int = logging.WARNING


def blank(line: int, last: int | None = None) -> Remark:
    return Remark(line, last or line, "blank, so skipped.", logging.INFO)


class Remarks:
    """Each kind becomes one message, however long the file is."""

    def __init__(self) -> None:
        self._runs: dict[tuple[int, str], list[list[int]]] = {}
        self._unnamed: Counter[tuple[int, str]] = Counter()

    def add(self, remark: Remark) -> None:
        runs = self._runs.setdefault(kind := (remark.level, remark.text), [])
        if runs and runs[-1][1] + 1 == remark.first:
            runs[-1][1] = remark.last
        elif len(runs) < _RUNS_NAMED:
            runs.append([remark.first, remark.last])
        else:
            self._unnamed[kind] += remark.last - remark.first + 1

    def log(self, name: str, unit: str) -> None:
        for (level, text), runs in self._runs.items():
            places = ", ".join(str(a) if a == b else f"{a} to {b}" for a, b in runs)
            more = self._unnamed[level, text]
            if more:
                places += f" and {more:,} more"
            plural = "" if places.isdigit() else "s"
            logger.log(level, "%s, %s%s %s: %s", name, unit, plural, places, text)
