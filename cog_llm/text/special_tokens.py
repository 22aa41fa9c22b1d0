"""Special tokens inside decoded text, and finding markers in text that arrives in pieces.

A special token has no text in a reply, yet a stop or a format may name it. Each such token then
stands as one surrogate, its mark, which decoded text cannot contain. So a marker that the model
only spells out stays text.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from .tokenizer import any_of

_SURROGATES = range(0xD800, 0xE000)
_SURROGATE = re.compile("[\ud800-\udfff]")
_CHOICE_OF_TOKENS = re.compile(r"<\\\|\((?:\?:)?([\w|]+)\)\\\|>")  # as in <\|(?:end|call)\|>


def is_mark(char: str) -> bool:
    return ord(char) in _SURROGATES


class Marks:
    def __init__(self, specials: Iterable[str] = (), *, are_shown: bool = False) -> None:
        """If they `are_shown`, those that turn out to be no markup are spelt out."""
        self.are_shown = are_shown
        self.of = dict(zip(dict.fromkeys(specials), map(chr, _SURROGATES), strict=False))
        self._special = any_of(self.of)
        self._spellings = {ord(mark): text for text, mark in self.of.items()}
        self._shown = self._spellings if are_shown else dict.fromkeys(self._spellings)

    def plus(self, specials: Iterable[str]) -> "Marks":
        more = sorted(set(specials) - self.of.keys())
        return Marks([*self.of, *more], are_shown=self.are_shown) if more else self

    def mark(self, text: str) -> str:
        return self._special.sub(lambda match: self.of[match[0]], text)

    def spell(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._spellings)

    def hide(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._shown)


@dataclass(frozen=True, slots=True)
class Pattern:
    """A marker that is given as a regular expression."""

    source: str

    @property
    def text(self) -> str:
        """With the escapes undone, which shows the special tokens in it."""
        return re.sub(r"\\(\W)", r"\1", self._expanded)

    @property
    def _expanded(self) -> str:
        def expand(match: re.Match[str]) -> str:
            return "(?:" + "|".join(rf"<\|{name}\|>" for name in match[1].split("|")) + ")"

        return _CHOICE_OF_TOKENS.sub(expand, self.source)

    def compiled(self, marks: Marks) -> Any:
        import regex

        source = self._expanded
        for text in sorted(marks.of, key=len, reverse=True):
            escaped = "".join(r"\\?" * (not char.isalnum()) + re.escape(char) for char in text)
            source = re.sub(escaped, marks.of[text], source)
        return regex.compile(source, regex.DOTALL)


class Marker(Protocol):
    is_token: bool  # it starts with a special token

    def search(self, text: str, ended: bool) -> tuple[int, int | None] | None:
        """Where it starts and ends. It has no end while more text is needed to tell."""


class _Literal:
    def __init__(self, text: str) -> None:
        self._text = text
        self.is_token = is_mark(text[0])

    def search(self, text: str, ended: bool) -> tuple[int, int | None] | None:
        literal = self._text
        start = text.find(literal)
        if start >= 0:
            return start, start + len(literal)
        start = max(len(text) - len(literal), -1)
        while not ended and (start := text.find(literal[0], start + 1)) >= 0:
            if literal.startswith(text[start:]):
                return start, None
        return None


class _Expression:
    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled
        self.is_token = bool(_SURROGATE.match(compiled.pattern.removeprefix("(?:")))

    def search(self, text: str, ended: bool) -> tuple[int, int | None] | None:
        match = self._compiled.search(text, partial=not ended)
        if match is None or match.start() == match.end():
            return None
        may_grow = not ended and match.end() == len(text)
        return match.start(), None if may_grow else match.end()


def marker(given: str | Pattern, marks: Marks) -> Marker:
    if isinstance(given, Pattern):
        return _Expression(given.compiled(marks))
    return _Literal(marks.mark(given))


class Hit(NamedTuple):
    start: int
    end: int | None
    marker: Marker


def earliest(markers: Sequence[Marker], text: str, ended: bool) -> Hit | None:
    """Of those that start first, one that may still match, or else the longest."""
    hits = [Hit(*span, m) for m in markers if (span := m.search(text, ended))]
    if len(hits) < 2:
        return hits[0] if hits else None
    return min(hits, key=lambda hit: (hit.start, -(hit.end or len(text) + 1)))
