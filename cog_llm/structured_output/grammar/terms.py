"""Regular languages with `and` and `not`, whose automata come from Brzozowski's derivatives.

A term is a number, and equal terms have the same one, so a term is also a state.
"""

import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..patterns import Ranges, complement

Term = int
Edges = list[tuple[int, int, Term]]  # ranges of code points in order, and what may follow each

NOTHING, EMPTY, CHARACTER, ANYTHING = range(4)
UNBOUNDED = sys.maxsize
_END = sys.maxunicode + 1


class TooCostly(Exception):
    """A term takes more work than its budget allows."""


class Terms:
    """Builds terms, and finds the edges that leave each. All its work counts against a budget."""

    def __init__(self) -> None:
        self.work_left = UNBOUNDED
        self.may_end: list[bool] = []  # by term: whether it matches the empty text
        self._nodes: list[tuple[Any, ...]] = []
        self._numbers: dict[tuple[Any, ...], Term] = {}
        self._edges: dict[Term, Edges] = {NOTHING: [], EMPTY: []}
        # NOTHING, EMPTY, CHARACTER and ANYTHING, in that order.
        self._make(False, "nothing")
        self._make(True, "empty")
        self._make(False, "set", ((0, sys.maxunicode),))
        self._make(True, "repeat", CHARACTER, 0, UNBOUNDED)

    def _make(self, may_end: bool, *node: Any) -> Term:
        self._spend(1)
        term = self._numbers.setdefault(node, len(self._nodes))
        if term == len(self._nodes):
            self._nodes.append(node)
            self.may_end.append(may_end)
        return term

    def _spend(self, work: int) -> None:
        self.work_left -= work
        if self.work_left < 0:
            raise TooCostly

    def one_of(self, ranges: Ranges) -> Term:
        """Match one character. Complementing the ranges twice sorts and merges them."""
        return self._make(False, "set", tuple(complement(complement(ranges))))

    def text(self, text: str) -> Term:
        return self.chain(*(self._make(False, "set", ((ord(c), ord(c)),)) for c in text))

    def chain(self, *terms: Term) -> Term:
        """Match the terms one after another. Chains nest to the right, so equal ones are one."""
        if NOTHING in terms:
            return NOTHING
        rest = EMPTY
        for term in reversed(terms):
            firsts = []
            while rest != EMPTY and self._nodes[term][0] == "chain":
                _, first, term = self._nodes[term]
                firsts.append(first)
            for first in (term, *reversed(firsts)):
                if rest == EMPTY:
                    rest = first
                elif first != EMPTY:
                    may_end = self.may_end[first] and self.may_end[rest]
                    rest = self._make(may_end, "chain", first, rest)
        return rest

    def either(self, *terms: Term) -> Term:
        return self._join("either", terms, any, neutral=NOTHING, decisive=ANYTHING)

    def both(self, *terms: Term) -> Term:
        return self._join("both", terms, all, neutral=ANYTHING, decisive=NOTHING)

    def _join(
        self,
        kind: str,
        terms: Iterable[Term],
        verdict: Callable[[Iterable[bool]], bool],
        *,
        neutral: Term,
        decisive: Term,
    ) -> Term:
        """Make a flat union or intersection. `decisive` is the term that settles it alone."""
        parts: set[Term] = set()
        for term in terms:
            parts.update(self._nodes[term][1] if self._nodes[term][0] == kind else [term])
        self._spend(len(parts))
        parts.discard(neutral)
        if decisive in parts:
            return decisive
        if len(parts) < 2:
            return next(iter(parts), neutral)
        return self._make(verdict(self.may_end[part] for part in parts), kind, frozenset(parts))

    def all_but(self, term: Term) -> Term:
        if term in (NOTHING, ANYTHING):
            return ANYTHING if term == NOTHING else NOTHING
        return self._make(not self.may_end[term], "not", term)

    def repeat(self, term: Term, low: int = 0, high: int = UNBOUNDED) -> Term:
        if low > high:
            return NOTHING
        if not high or term in (EMPTY, NOTHING):
            return NOTHING if term == NOTHING and low else EMPTY
        low = 0 if self.may_end[term] else low
        return self._make(not low, "repeat", term, low, high)

    def multiple_of(self, divisor: int, remainder: int = 0) -> Term:
        """Match the digits that make a multiple, after earlier ones have left this remainder."""
        return self._make(not remainder, "multiple", divisor, remainder)

    def edges(self, term: Term) -> Edges:
        """Return the characters that a term may begin with, and the term for what follows each."""
        if term not in self._edges:
            self._edges[term] = [edge for edge in self._derive(term) if edge[2] != NOTHING]
        return self._edges[term]

    def _derive(self, term: Term) -> Edges:
        match self._nodes[term]:
            case ("set", ranges):
                return [(low, high, EMPTY) for low, high in ranges]
            case ("chain", first, rest):
                onward = self._followed(first, rest)
                if not self.may_end[first]:
                    return onward
                return self._overlay([onward, self.edges(rest)], self.either)
            case ("repeat", inner, low, high):
                fewer = high if high == UNBOUNDED else high - 1
                return self._followed(inner, self.repeat(inner, max(low - 1, 0), fewer))
            case ("either", parts):
                return self._overlay([*map(self.edges, parts)], self.either)
            case ("both", parts):
                return self._overlay(
                    [*map(self.edges, parts)],
                    lambda *found: self.both(*found) if len(found) == len(parts) else NOTHING,
                )
            case ("not", inner):
                return self._overlay([self.edges(inner)], lambda found=NOTHING: self.all_but(found))
            case node:
                _, divisor, remainder = node
                edges = []
                for digit in range(10):
                    code = ord(str(digit))
                    rest = self.multiple_of(divisor, (remainder * 10 + digit) % divisor)
                    edges.append((code, code, rest))
                return edges

    def _followed(self, first: Term, rest: Term) -> Edges:
        return [(low, high, self.chain(term, rest)) for low, high, term in self.edges(first)]

    def _overlay(self, layers: Sequence[Edges], combine: Callable[..., Term]) -> Edges:
        """Split the characters wherever a layer changes, and combine the terms of each range."""
        edges = [edge for layer in layers for edge in layer]
        cuts = sorted({0, _END}.union(*((low, high + 1) for low, high, _ in edges)))
        indexes = {cut: index for index, cut in enumerate(cuts)}
        found: defaultdict[int, list[Term]] = defaultdict(list)
        for low, high, term in edges:
            self._spend(indexes[high + 1] - indexes[low])
            for index in range(indexes[low], indexes[high + 1]):
                found[index].append(term)
        spans = enumerate(itertools.pairwise(cuts))
        return [(low, end - 1, combine(*found[index])) for index, (low, end) in spans]
