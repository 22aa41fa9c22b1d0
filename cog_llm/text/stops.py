"""Finding stop sequences in text that arrives in pieces.

The stop that is complete first wins, and of several that end there, the longest. So the result
depends neither on where the pieces fall nor on the order of the stops. The text held back is the
longest tail that could begin a stop. Its start only moves forward, so the work for a character is
bounded, and unlike an automaton's states the sorted stops take no more room than their text.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable
from functools import lru_cache


class _Stops:
    def __init__(self, stops: frozenset[str]) -> None:
        self._sorted = sorted(stops)
        self.longest = max(map(len, stops), default=0)
        by_end: dict[str, list[str]] = {}
        for stop in sorted(stops, key=len, reverse=True):
            by_end.setdefault(stop[-1], []).append(stop)
        self._by_end = {char: tuple(alike) for char, alike in by_end.items()}
        self._find_ends = _any_of(by_end).finditer
        self.find_start = _any_of({stop[0] for stop in stops}).search

    def first(self, text: str, known: int) -> tuple[str, int] | None:
        """A stop and its end, given that none ends within the first `known` characters."""
        for char in self._find_ends(text, known):
            if text.endswith(alike := self._by_end[char[0]], 0, end := char.end()):
                return next(stop for stop in alike if text.endswith(stop, 0, end)), end
        return None

    def tail(self, text: str) -> int:
        """Where the longest tail begins that could still become a stop."""
        start = max(len(text) - self.longest, 0)
        while char := self.find_start(text, start):
            place = bisect_left(self._sorted, tail := text[char.start() :])
            if place < len(self._sorted) and self._sorted[place].startswith(tail):
                return char.start()
            start = char.end()
        return len(text)


def _any_of(chars: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, chars)) or "(?!)")


_prepared = lru_cache(maxsize=4)(_Stops)


class StopMatcher:
    __slots__ = ("_held", "_stops", "matched")

    def __init__(self, stops: Iterable[str]) -> None:
        self.matched: str | None = None
        self._stops = _prepared(frozenset(filter(None, stops)))
        self._held = ""

    def fresh(self) -> "StopMatcher":
        """Another at its start, without the cost of preparing the stops again."""
        other = object.__new__(StopMatcher)
        other.matched = None
        other._stops = self._stops
        other._held = ""
        return other

    def is_clear_of(self, text: str) -> bool:
        """Whether no stop is under way, and none could begin in this text."""
        return not (self._stops.longest and (self._held or self._stops.find_start(text)))

    def feed(self, text: str) -> str:
        """Return the text that is now known to come before any stop."""
        if self.matched is not None:
            return ""
        if self.is_clear_of(text):
            return text
        seen = self._held + text
        found = self._stops.first(seen, len(self._held))
        if found:
            (self.matched, end) = found
            self._held = ""
            return seen[: end - len(self.matched)]
        safe = self._stops.tail(seen)
        self._held = seen[safe:]
        return seen[:safe]

    def flush(self) -> str:
        """Return what was held back, once no more text will come."""
        held = self._held
        self._held = ""
        return held
