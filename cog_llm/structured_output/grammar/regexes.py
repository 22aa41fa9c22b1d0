"""A regular expression as a term. What a term cannot say, such as `\\b`, is left out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..patterns import MAXREPEAT, Ranges, characters, open_ends, parse
from .terms import ANYTHING, EMPTY, NOTHING, UNBOUNDED, Term, Terms


@dataclass(frozen=True, slots=True)
class RegexReader:
    terms: Terms
    longest: int = UNBOUNDED  # a count above this has no end

    def whole(self, pattern: str) -> Term:
        tree = parse(pattern)
        return self._sequence(tree, tree.state.flags, EMPTY, True)

    def within(self, pattern: str, *, anywhere: bool) -> Term:
        """A schema's pattern, with any text before and after it where it has no anchor."""
        tree = parse(pattern)
        before, after = open_ends(tree, anywhere=anywhere)
        term = self._sequence(tree, tree.state.flags, ANYTHING if after else EMPTY, True)
        return self.terms.chain(ANYTHING if before else EMPTY, term)

    def _sequence(self, nodes: Sequence[Any], flags: int, rest: Term, sees_end: bool) -> Term:
        """`rest` follows the nodes, to the very end of the text if `sees_end`."""
        for kind, value in reversed(nodes):
            rest = self._node(kind.name, value, flags, rest, sees_end)
        return rest

    def _node(self, kind: str, value: Any, flags: int, rest: Term, sees_end: bool) -> Term:
        terms = self.terms
        ranges = characters(kind, value, flags)
        if ranges is not None:
            return terms.chain(terms.one_of(_in_any_case(ranges) if flags & re.I else ranges), rest)
        match kind:
            case "SUBPATTERN":
                _, added, removed, inner = value
                return self._sequence(inner, (flags | added) & ~removed, rest, sees_end)
            case "ATOMIC_GROUP":
                return self._sequence(value, flags, rest, sees_end)
            case "BRANCH":
                return terms.either(*(self._sequence(w, flags, rest, sees_end) for w in value[1]))
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                low, high, inner = value
                high = UNBOUNDED if high > self.longest or high == MAXREPEAT else high
                part = self._sequence(inner, flags, EMPTY, False)
                return terms.chain(terms.repeat(part, min(low, self.longest), high), rest)
            case "AT" if sees_end and "END" in value.name:
                return EMPTY if terms.may_end[rest] else NOTHING
            case "ASSERT" | "ASSERT_NOT" if sees_end and value[0] > 0:
                ahead = self._sequence(value[1], flags, ANYTHING, True)
                return terms.both(ahead if kind == "ASSERT" else terms.all_but(ahead), rest)
            case "GROUPREF" | "GROUPREF_EXISTS":
                return terms.chain(ANYTHING, rest)
        return rest


def _in_any_case(ranges: Ranges) -> Ranges:
    letters = [c for low, high in ranges for c in map(chr, range(low, min(high + 1, 128)))]
    return [*ranges, *((ord(c.swapcase()),) * 2 for c in letters)]
