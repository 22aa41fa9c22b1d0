"""EBNF rules, with the automaton of a term as one rule for each state, within a budget."""

import contextlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from ...errors import InvalidSchema
from ..patterns import (
    SURROGATES,
    UNQUOTABLE,
    Ranges,
    complement,
    regex_choices,
    spell_ranges,
    without,
)
from .regexes import RegexReader
from .terms import ANYTHING, UNBOUNDED, Term, Terms, TooCostly

# The engine compiles a state by trying the tokens that it may begin. These are the costs of a state
# that takes words with their spaces, and of one that takes only their letters. Others cost about 1.
_WORDS_COST = 100
_LETTERS_COST = 30
_MAX_TERM_COST = 330 * _WORDS_COST
_MAX_TOTAL_COST = 700 * _WORDS_COST
# Our own work of finding the states, in steps of `Terms`.
_MAX_TERM_WORK = 400_000
_MAX_TOTAL_WORK = 1_500_000
_ESCAPES = {'"': '"', "\\": "\\", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
# The rule `rest` is any JSON string, after its opening quote.
_ANY_STRING = r"""
rest ::= [^"\\\u0000-\u001f]* ending
ending ::= "\"" | "\\" escape rest
escape ::= ["\\/bfnrt] | "u" [0-9a-cA-Ce-fE-F] hex hex hex | "u" [dD] surrogate
surrogate ::= [0-7] hex hex | [89abAB] hex hex "\\u" [dD] [c-fC-F] hex hex
hex ::= [0-9a-fA-F]
""".strip()
# Ever looser ways to read a pattern: a count above the limit has no end.
COUNT_LIMITS = (UNBOUNDED, 128, 1)

Transitions = dict[Term, Ranges]  # the characters that lead to each next state


class RuleSet:
    """The rules of one grammar, and the budget that they share."""

    def __init__(self) -> None:
        self.terms = Terms()
        self._lines = [_ANY_STRING]
        self._numbers = itertools.count(1)
        self._cost = 0
        self._work = 0
        # The rule of each state, or None where no text can end. The flag says if it is quoted.
        self._state_rules: dict[tuple[Term, bool], str | None] = {(ANYTHING, True): "rest"}

    def new_name(self) -> str:
        return f"r{next(self._numbers)}"

    def define(self, name: str, alternatives: Iterable[str]) -> None:
        self._lines.append(f"{name} ::= {' | '.join(alternatives)}")

    def add(self, *alternatives: str) -> str:
        """Define a rule under a new name, and return that name."""
        name = self.new_name()
        self.define(name, alternatives)
        return name

    def text(self, root: str) -> str:
        """Return the whole grammar, which starts at the rule `root`."""
        return "\n".join([f"root ::= {root}", *self._lines, ""])

    def one_of(self, texts: Iterable[str]) -> str:
        """Write a rule for these exact texts, as a trie, so that a step follows only one branch."""
        root = self.new_name()
        pending = [(root, sorted(set(texts)))]
        while pending:
            name, suffixes = pending.pop()
            alternatives = []
            for _, grouped in itertools.groupby(suffixes, key=lambda text: text[:1]):
                group = list(grouped)
                prefix = os.path.commonprefix(group)  # noqa: RUF071 - not paths
                if len(group) == 1:
                    alternatives.append(literal(prefix))
                else:
                    branch = self.new_name()
                    pending.append((branch, [text.removeprefix(prefix) for text in group]))
                    alternatives.append(f"{literal(prefix)} {branch}")
            self.define(name, alternatives)
        return root

    def afford(self, cost: int) -> bool:
        """Take a cost from the budget if it fits, and say whether it did."""
        fits = cost <= min(_MAX_TERM_COST, _MAX_TOTAL_COST - self._cost)
        if fits:
            self._cost += cost
        return fits

    def first_of(self, makers: Iterable[Callable[[], Term]], *, quoted: bool = False) -> str | None:
        """Write the rule for the first term that matches some text and is within the budget.

        If `quoted`, it is for the inside of a JSON string, with its closing quote.
        """
        for make_term in makers:
            allowed = min(_MAX_TERM_WORK, _MAX_TOTAL_WORK - self._work)
            self.terms.work_left = allowed
            name = None
            with contextlib.suppress(
                TooCostly, RecursionError, re.error, OverflowError, ValueError
            ):
                name = self._write_automaton(make_term(), quoted)
            self._work += allowed - self.terms.work_left
            if name:
                return name
        return None

    def _write_automaton(self, start: Term, quoted: bool) -> str | None:
        states = self._new_states(start, quoted)
        live = self._live_states(states, quoted)
        for state in states:
            self._state_rules[state, quoted] = self.new_name() if state in live else None
        for state, transitions in states.items():
            name = self._state_rules[state, quoted]
            if name is None:
                continue
            alternatives = []
            if self.terms.may_end[state]:
                alternatives.append(r'"\""' if quoted else '""')
            for target, ranges in transitions.items():
                rule = self._state_rules[target, quoted]
                if rule:
                    alternatives += [f"{text} {rule}" for text in _spellings(ranges, quoted)]
            self.define(name, alternatives)
        return self._state_rules[start, quoted]

    def _new_states(self, start: Term, quoted: bool) -> dict[Term, Transitions]:
        """Find the new states that a term leads to, and pay for them or raise `TooCostly`."""
        states: dict[Term, Transitions] = {}
        pending = [start]
        cost = 0
        while pending:
            state = pending.pop()
            if state not in states and (state, quoted) not in self._state_rules:
                states[state] = self._transitions(state, quoted)
                pending += states[state]
                cost += _cost(states[state])
                if cost > _MAX_TERM_COST:
                    raise TooCostly
        if not self.afford(cost):
            raise TooCostly
        return states

    def _transitions(self, state: Term, quoted: bool) -> Transitions:
        by_target: defaultdict[Term, Ranges] = defaultdict(list)
        for low, high, target in self.terms.edges(state):
            by_target[target].append((low, high))
        return {
            target: ranges for target, ranges in by_target.items() if _spellings(ranges, quoted)
        }

    def _live_states(self, states: dict[Term, Transitions], quoted: bool) -> set[Term]:
        """Return those from which a text can end. Any other would leave the model no token."""
        sources: defaultdict[Term, list[Term]] = defaultdict(list)
        for state, transitions in states.items():
            for target in transitions:
                sources[target].append(state)
        pending = [state for state in states if self.terms.may_end[state]]
        pending += [state for state in sources if self._state_rules.get((state, quoted))]
        live: set[Term] = set()
        while pending:
            state = pending.pop()
            if state not in live:
                live.add(state)
                pending += sources[state]
        return live


def regex_ebnf(pattern: str) -> str:
    """Write the grammar of a regex that must match the whole reply."""
    rules = RuleSet()
    choices = regex_choices(pattern)
    if choices:
        return rules.text(rules.one_of(choices))
    readers = (RegexReader(rules.terms, max_count) for max_count in COUNT_LIMITS)
    root = rules.first_of(partial(reader.whole, pattern) for reader in readers)
    if root is None:
        raise InvalidSchema(
            "The engine cannot enforce this regex: its grammar would be too large, or no text "
            "matches it. Simplify it.",
            "regex",
        )
    return rules.text(root)


def literal(text: str) -> str:
    """Quote a text for EBNF."""
    return '"' + "".join(_escape(ord(char)) for char in text) + '"'


def _cost(transitions: Transitions) -> int:
    """Estimate what a state costs the engine to compile."""
    ranges = list(itertools.chain(*transitions.values()))
    cost = 1 + len(ranges) // 8
    letters = sum(max(min(high, ord("z")) - max(low, ord("a")) + 1, 0) for low, high in ranges)
    has_other_scripts = any(high - low > 64 and high > 127 for low, high in ranges)
    if letters >= 10 or has_other_scripts:
        cost += _WORDS_COST if _contains(ranges, " ") else _LETTERS_COST
    return cost


def _contains(ranges: Ranges, char: str) -> bool:
    return any(low <= ord(char) <= high for low, high in ranges)


def _spellings(ranges: Ranges, quoted: bool) -> list[str]:
    """Write the ways to spell one of these characters: as it is and, if `quoted`, as an escape."""
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1] and chr(ranges[0][0]).isalnum():
        return [literal(chr(ranges[0][0]))]
    spellings = []
    plain = without(ranges, [SURROGATES, *UNQUOTABLE] if quoted else [SURROGATES])
    if plain:
        spellings.append(_character_class(plain))
    escapes = [ord(letter) for char, letter in _ESCAPES.items() if _contains(ranges, char)]
    if quoted and escapes:
        spellings.append(r'"\\" ' + _character_class([(code, code) for code in escapes]))
    return spellings


def _character_class(ranges: Ranges) -> str:
    # A negated class is quicker to compile, and XGrammar can negate only ASCII.
    missing = complement([*ranges, SURROGATES])
    opening = "["
    if missing and missing[-1][1] < 128:
        opening = "[^"
        ranges = missing
    return opening + spell_ranges(ranges, _escape) + "]"


def _escape(code: int) -> str:
    if code < 128 and chr(code).isalnum():
        return chr(code)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
