"""Finding markers, such as `<think>`, in text that is still arriving."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from .special_tokens import SpecialTokens, is_placeholder

_PLACEHOLDER = re.compile("[\ud800-\udfff]")
_CHOICE_OF_TOKENS = re.compile(r"<\\\|\((?:\?:)?([\w|]+)\)\\\|>")  # as in <\|(?:end|call)\|>

# A marker's start and end. It has no end while more text is needed to tell.
Span = tuple[int, int | None]


@dataclass(frozen=True, slots=True)
class Pattern:
    """A marker that is given as a regular expression."""

    source: str

    @property
    def text(self) -> str:
        """The source with its escapes undone, which shows the special tokens in it."""
        return re.sub(r"\\(\W)", r"\1", self._expanded())

    def compiled(self, special_tokens: SpecialTokens) -> Any:
        """Compile it for text that has placeholders in the place of special tokens."""
        import regex

        source = self._expanded()
        for token in sorted(special_tokens.placeholders, key=len, reverse=True):
            # The source may or may not escape each sign of the token.
            spelling = "".join(c if c.isalnum() else r"\\?" + re.escape(c) for c in token)
            source = re.sub(spelling, special_tokens.placeholders[token], source)
        return regex.compile(source, regex.DOTALL)

    def _expanded(self) -> str:
        """Return the source with each token of a choice written whole."""

        def expand(match: re.Match[str]) -> str:
            return "(?:" + "|".join(rf"<\|{name}\|>" for name in match[1].split("|")) + ")"

        return _CHOICE_OF_TOKENS.sub(expand, self.source)


Spelling = str | Pattern  # a marker as a format gives it


def text_of(spelling: Spelling) -> str:
    return spelling if isinstance(spelling, str) else spelling.text


class Marker(Protocol):
    """A marker that is compiled for one tokenizer."""

    is_token: bool  # it starts with a special token

    def search(self, text: str, ended: bool) -> Span | None:
        """Find it in the text. Unless the text has `ended`, a start at its very end counts."""


class _LiteralMarker:
    def __init__(self, text: str) -> None:
        self._text = text
        self.is_token = is_placeholder(text[0])

    def search(self, text: str, ended: bool) -> Span | None:
        literal = self._text
        start = text.find(literal)
        if start >= 0:
            return start, start + len(literal)
        start = max(len(text) - len(literal), -1)
        while not ended and (start := text.find(literal[0], start + 1)) >= 0:
            if literal.startswith(text[start:]):
                return start, None
        return None


class _RegexMarker:
    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled
        self.is_token = bool(_PLACEHOLDER.match(compiled.pattern.removeprefix("(?:")))

    def search(self, text: str, ended: bool) -> Span | None:
        match = self._compiled.search(text, partial=not ended)
        if match is None or match.start() == match.end():
            return None
        may_grow = not ended and match.end() == len(text)
        return match.start(), None if may_grow else match.end()


def compile_markers(spellings: Sequence[Spelling], special_tokens: SpecialTokens) -> list[Marker]:
    markers: list[Marker] = []
    for spelling in spellings:
        if isinstance(spelling, Pattern):
            markers.append(_RegexMarker(spelling.compiled(special_tokens)))
        else:
            markers.append(_LiteralMarker(special_tokens.to_placeholders(spelling)))
    return markers


class MarkerMatch(NamedTuple):
    """Where a marker was found."""

    start: int
    end: int | None  # None while more text is needed to tell
    marker: Marker


def find_first(markers: Sequence[Marker], text: str, ended: bool) -> MarkerMatch | None:
    """Find the marker that starts first. In a tie, an unfinished one wins, and then the longest."""
    matches = []
    for marker in markers:
        span = marker.search(text, ended)
        if span:
            matches.append(MarkerMatch(*span, marker))
    if not matches:
        return None
    return min(matches, key=lambda match: (match.start, -(match.end or len(text) + 1)))
