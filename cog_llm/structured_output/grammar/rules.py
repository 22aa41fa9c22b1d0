"""EBNF rules, with the automaton of a term as one rule for each state, within a budget."""

import contextlib
import itertools
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from ...errors import InvalidSchema
from ..patterns import SURROGATES, UNQUOTABLE, Ranges, complement, regex_choices, without
from .regexes import RegexReader
from .terms import ANYTHING, UNBOUNDED, Term, Terms, TooCostly

# Compiling a state tries the tokens that it may begin. These are its costs, by whether it takes
# words with their spaces, only their letters, or neither.
_WORDS = 100
_LETTERS = 30
_FEW = 1
_EACH_COST = 330 * _WORDS
_ALL_COST = 700 * _WORDS
# The same for finding the states, in steps of `Terms`.
_EACH_WORK = 400_000
_ALL_WORK = 1_500_000
_ESCAPES = {'"': '"', "\\": "\\", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_FREE_STRING = r"""
rest ::= [^"\\\u0000-\u001f]* ending
ending ::= "\"" | "\\" escape rest
escape ::= ["\\/bfnrt] | "u" [0-9a-cA-Ce-fE-F] hex hex hex | "u" [dD] surrogate
surrogate ::= [0-7] hex hex | [89abAB] hex hex "\\u" [dD] [c-fC-F] hex hex
hex ::= [0-9a-fA-F]
""".strip()
# Ever looser ways to read a pattern's counts.
COUNTS = (UNBOUNDED, 128, 1)

Moves = dict[Term, Ranges]


class Ebnf:
    def __init__(self) -> None:
        self.terms = Terms()
        self._lines = [_FREE_STRING]
        self._count = 0
        self._cost = 0
        self._work = 0
        # The rule of each state, or None where no text can end. `rest` is that of any string.
        self._states: dict[tuple[Term, bool], str | None] = {(ANYTHING, True): "rest"}

    def name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, ways: Iterable[str]) -> str:
        self._lines.append(f"{name} ::= {' | '.join(ways)}")
        return name

    def add(self, *ways: str) -> str:
        return self.define(self.name(), ways)

    def text(self, root: str) -> str:
        return "\n".join([f"root ::= {root}", *self._lines, ""])

    def one_of(self, texts: Iterable[str]) -> str:
        """A tree of their common starts, so that a step follows only one way."""
        pending = [(root := self.name(), sorted(set(texts)))]
        while pending:
            (name, rests) = pending.pop()
            ways = []
            for _, group in itertools.groupby(rests, key=lambda text: text[:1]):
                start = os.path.commonprefix(alike := list(group))  # noqa: RUF071 - not paths
                ways.append(literal(start))
                if alike[1:]:
                    pending.append((self.name(), [text[len(start) :] for text in alike]))
                    ways[-1] += f" {pending[-1][0]}"
            self.define(name, ways)
        return root

    def afford(self, cost: int) -> bool:
        fits = cost <= min(_EACH_COST, _ALL_COST - self._cost)
        if fits:
            self._cost += cost
        return fits

    def first_of(self, ways: Iterable[Callable[[], Term]], *, quoted: bool = False) -> str | None:
        """The rule for the first term that has a text and is within the budget.

        If `quoted`, it is for the inside of a JSON string, with its closing quote.
        """
        for make in ways:
            self.terms.work_left = allowed = min(_EACH_WORK, _ALL_WORK - self._work)
            try:
                with contextlib.suppress(
                    TooCostly, RecursionError, re.error, OverflowError, ValueError
                ):
                    name = self._automaton(make(), quoted)
                    if name:
                        return name
            finally:
                self._work += allowed - self.terms.work_left
        return None

    def _automaton(self, start: Term, quoted: bool) -> str | None:
        found: dict[Term, Moves] = {}
        pending = [start]
        cost = 0
        while pending:
            state = pending.pop()
            if state not in found and (state, quoted) not in self._states:
                found[state] = moves = self._moves(state, quoted)
                pending += moves
                cost = cost + _cost(moves)
                if cost > _EACH_COST:
                    raise TooCostly
        if not self.afford(cost):
            raise TooCostly
        live = self._live(found, quoted)
        self._states |= {(s, quoted): self.name() if s in live else None for s in found}
        for state, moves in found.items():
            name = self._states[state, quoted]
            if name:
                ways = [r'"\""' if quoted else '""'] * self.terms.may_end[state]
                for target, ranges in moves.items():
                    rule = self._states[target, quoted]
                    if rule:
                        ways += [f"{form} {rule}" for form in _spellings(ranges, quoted)]
                self.define(name, ways)
        return self._states[start, quoted]

    def _moves(self, state: Term, quoted: bool) -> Moves:
        moves: defaultdict[Term, Ranges] = defaultdict(list)
        for low, high, target in self.terms.edges(state):
            moves[target].append((low, high))
        return {target: r for target, r in moves.items() if _spellings(r, quoted)}

    def _live(self, found: dict[Term, Moves], quoted: bool) -> set[Term]:
        """A state from which no text ends would leave the model no token to choose."""
        sources: defaultdict[Term, list[Term]] = defaultdict(list)
        for state, moves in found.items():
            for target in moves:
                sources[target].append(state)
        pending = [state for state in found if self.terms.may_end[state]]
        pending += [state for state in sources if self._states.get((state, quoted))]
        live: set[Term] = set()
        while pending:
            state = pending.pop()
            if state not in live:
                live.add(state)
                pending += sources[state]
        return live


def regex_ebnf(pattern: str) -> str:
    rules = Ebnf()
    choices = regex_choices(pattern)
    if choices:
        return rules.text(rules.one_of(choices))
    ways = (partial(RegexReader(rules.terms, longest).whole, pattern) for longest in COUNTS)
    root = rules.first_of(ways)
    if root is None:
        raise InvalidSchema(
            "The engine cannot enforce this regex: its grammar would be too large, or no text "
            "matches it. Simplify it.",
            "regex",
        )
    return rules.text(root)


def literal(text: str) -> str:
    return f'"{"".join(map(_escaped, map(ord, text)))}"'


def _cost(moves: Moves) -> int:
    ranges = [span for spans in moves.values() for span in spans]
    letters = sum(max(min(high, 122) - max(low, 97) + 1, 0) for low, high in ranges)
    has_space = any(low <= 32 <= high for low, high in ranges)
    others = _FEW * (1 + len(ranges) // 8)
    if any(high - low > 64 and high > 127 for low, high in ranges):  # the letters of other scripts
        letters = 26
    return others + (0 if letters < 10 else _WORDS if has_space else _LETTERS)


def _spellings(ranges: Ranges, quoted: bool) -> list[str]:
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1] and chr(ranges[0][0]).isalnum():
        return [f'"{_escaped(ranges[0][0])}"']
    banned = UNQUOTABLE if quoted else []
    forms = [_class(plain)] if (plain := without(ranges, [*banned, SURROGATES])) else []
    marks = [m for c, m in _ESCAPES.items() if any(a <= ord(c) <= b for a, b in ranges)]
    if quoted and marks:
        forms.append(rf'"\\" {_class([(ord(mark),) * 2 for mark in marks])}')
    return forms


def _class(ranges: Ranges) -> str:
    # A negated class is quicker to compile, and XGrammar can negate only ASCII.
    missing = complement([*ranges, SURROGATES])
    is_negated = bool(missing) and missing[-1][1] < 128
    spans = (missing if is_negated else ranges) or [(0, sys.maxunicode)]
    inside = "".join("-".join(map(_escaped, dict.fromkeys(span))) for span in spans)
    return f"[{'^' * is_negated}{inside}]"


def _escaped(code: int) -> str:
    if code < 128 and chr(code).isalnum():
        return chr(code)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
