"""Finding stop sequences in text that arrives in pieces.

The stop that is complete first wins, and of several that end there, the longest. So the result
depends neither on where the pieces fall nor on the order of the stops. An Aho-Corasick automaton
gives that in constant time per character, and its state is exactly the text to hold back: the
longest tail that could begin a stop.
"""

import re
from collections import deque
from collections.abc import Iterable
from functools import lru_cache


class _Automaton:
    def __init__(self, stops: frozenset[str]) -> None:
        self.edges: list[dict[str, int]] = [{}]
        self.depth = [0]
        self.match = [0]  # the length of the longest stop that ends in this state
        for stop in stops:
            self._insert(stop)
        self.fallback = [0] * len(self.edges)
        queue = deque(self.edges[0].values())
        while queue:
            state = queue.popleft()
            self.match[state] = self.match[state] or self.match[self.fallback[state]]
            for char, child in self.edges[state].items():
                self.fallback[child] = self.advance(self.fallback[state], char)
                queue.append(child)
        self.find_start = re.compile("|".join(map(re.escape, self.edges[0])) or "(?!)").search

    def _insert(self, stop: str) -> None:
        state = 0
        for char in stop:
            if char not in self.edges[state]:
                self.edges[state][char] = len(self.edges)
                self.edges.append({})
                self.depth.append(self.depth[state] + 1)
                self.match.append(0)
            state = self.edges[state][char]
        self.match[state] = len(stop)

    def advance(self, state: int, char: str) -> int:
        while state and char not in self.edges[state]:
            state = self.fallback[state]
        return self.edges[state].get(char, 0)


_automaton = lru_cache(maxsize=4)(_Automaton)


class StopMatcher:
    __slots__ = ("_automaton", "_held", "_state", "matched")

    def __init__(self, stops: Iterable[str]) -> None:
        self.matched: str | None = None
        self._automaton = _automaton(frozenset(filter(None, stops)))
        self._state = 0
        self._held = ""

    def fresh(self) -> "StopMatcher":
        """Another at its start, without the cost of preparing the stops again."""
        other = object.__new__(StopMatcher)
        other.matched, other._automaton, other._state, other._held = None, self._automaton, 0, ""
        return other

    def is_clear_of(self, text: str) -> bool:
        """Whether no stop is under way, and none could begin in this text."""
        return not (self._state or self._automaton.find_start(text))

    def feed(self, text: str) -> str:
        """Return the text that is now known to come before any stop."""
        if self.matched is not None:
            return ""
        automaton, state = self._automaton, self._state
        if not state and not automaton.find_start(text):
            return text
        seen = self._held + text
        for end, char in enumerate(text, len(self._held) + 1):
            state = automaton.advance(state, char)
            if length := automaton.match[state]:
                self.matched, self._held = seen[end - length : end], ""
                return seen[: end - length]
        safe = len(seen) - automaton.depth[state]
        self._state, self._held = state, seen[safe:]
        return seen[:safe]

    def flush(self) -> str:
        """Return what was held back, once no more text will come."""
        held, self._held, self._state = self._held, "", 0
        return held
