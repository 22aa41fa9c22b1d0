"""A regular expression as a term. What a term cannot say, such as `\\b`, is left out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..patterns import MAXREPEAT, Ranges, characters, open_ends, parse
from .terms import ANYTHING, EMPTY, NOTHING, UNBOUNDED, Term, Terms


@dataclass(frozen=True, slots=True)
class RegexReader:
    """Turns regular expressions into terms."""

    terms: Terms
    max_count: int = UNBOUNDED  # a count above this has no end

    def whole(self, pattern: str) -> Term:
        """Read a pattern that must match the whole text."""
        tree = parse(pattern)
        return self._sequence(tree, tree.state.flags, EMPTY, True)

    def within(self, pattern: str, *, anywhere: bool) -> Term:
        """Read a schema's pattern, with any text before and after it where it has no anchor."""
        tree = parse(pattern)
        before, after = open_ends(tree, anywhere=anywhere)
        term = self._sequence(tree, tree.state.flags, ANYTHING if after else EMPTY, True)
        return self.terms.chain(ANYTHING if before else EMPTY, term)

    def _sequence(self, nodes: Sequence[Any], flags: int, rest: Term, sees_end: bool) -> Term:
        """Read nodes that are followed by `rest`, which runs to the text's end if `sees_end`."""
        for kind, value in reversed(nodes):
            rest = self._node(kind.name, value, flags, rest, sees_end)
        return rest

    def _node(self, kind: str, value: Any, flags: int, rest: Term, sees_end: bool) -> Term:
        terms = self.terms
        ranges = characters(kind, value, flags)
        if ranges is not None:
            if flags & re.IGNORECASE:
                ranges = _in_any_case(ranges)
            return terms.chain(terms.one_of(ranges), rest)
        match kind:
            case "SUBPATTERN":
                _, added, removed, inner = value
                return self._sequence(inner, (flags | added) & ~removed, rest, sees_end)
            case "ATOMIC_GROUP":
                return self._sequence(value, flags, rest, sees_end)
            case "BRANCH":
                branches = (self._sequence(branch, flags, rest, sees_end) for branch in value[1])
                return terms.either(*branches)
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                low, high, inner = value
                if high > self.max_count or high == MAXREPEAT:
                    high = UNBOUNDED
                part = self._sequence(inner, flags, EMPTY, False)
                return terms.chain(terms.repeat(part, min(low, self.max_count), high), rest)
            case "AT" if sees_end and "END" in value.name:
                return EMPTY if terms.may_end[rest] else NOTHING
            case "ASSERT" | "ASSERT_NOT" if sees_end and value[0] > 0:
                ahead = self._sequence(value[1], flags, ANYTHING, True)
                return terms.both(ahead if kind == "ASSERT" else terms.all_but(ahead), rest)
            case "GROUPREF" | "GROUPREF_EXISTS":
                return terms.chain(ANYTHING, rest)
        return rest


def _in_any_case(ranges: Ranges) -> Ranges:
    """Add the other case of each ASCII letter."""
    codes = [code for low, high in ranges for code in range(low, min(high + 1, 128))]
    swapped = [ord(chr(code).swapcase()) for code in codes]
    return ranges + [(code, code) for code in swapped]
