"""Finding stop sequences in text that arrives in pieces.

The stop that is complete first wins, and of several that end there, the longest. So the result
depends neither on where the pieces fall nor on the order of the stops. The text held back is the
longest tail that could begin a stop. Its start only moves forward, so the work for a character is
bounded, and unlike an automaton's states the sorted stops take no more room than their text.
"""

from bisect import bisect_left
from collections.abc import Iterable
from functools import lru_cache

from .tokenizer import any_of


class _StopIndex:
    """A set of stops, indexed by their first and last characters."""

    def __init__(self, stops: frozenset[str]) -> None:
        self.longest = max(map(len, stops), default=0)
        self._sorted = sorted(stops)
        by_last: dict[str, list[str]] = {}
        for stop in sorted(stops, key=len, reverse=True):
            by_last.setdefault(stop[-1], []).append(stop)
        self._by_last = {char: tuple(group) for char, group in by_last.items()}
        self._last_characters = any_of(by_last)
        self.first_characters = any_of({stop[0] for stop in stops})

    def find(self, text: str, searched: int) -> tuple[str, int] | None:
        """Return the first stop and its end. None may end in the first `searched` characters."""
        for match in self._last_characters.finditer(text, searched):
            candidates = self._by_last[match[0]]
            end = match.end()
            if text.endswith(candidates, 0, end):
                return next(stop for stop in candidates if text.endswith(stop, 0, end)), end
        return None

    def tail_start(self, text: str) -> int:
        """Return where the longest tail begins that could still become a stop."""
        start = max(len(text) - self.longest, 0)
        while match := self.first_characters.search(text, start):
            tail = text[match.start() :]
            index = bisect_left(self._sorted, tail)
            if index < len(self._sorted) and self._sorted[index].startswith(tail):
                return match.start()
            start = match.end()
        return len(text)


_index_of = lru_cache(maxsize=4)(_StopIndex)  # the rows of a batch share their stops


class StopMatcher:
    """Cuts one text at its first stop."""

    def __init__(self, stops: Iterable[str]) -> None:
        self.matched: str | None = None
        self._index = _index_of(frozenset(filter(None, stops)))
        self._held = ""

    def feed(self, text: str) -> str:
        """Take more text, and return what is now known to come before any stop."""
        if self.matched is not None:
            return ""
        if not (self._held or self._index.first_characters.search(text)):
            return text
        text = self._held + text
        found = self._index.find(text, len(self._held))
        if found:
            self.matched, end = found
            self._held = ""
            return text[: end - len(self.matched)]
        safe = self._index.tail_start(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Return what was held back, once no more text will come."""
        held = self._held
        self._held = ""
        return held
