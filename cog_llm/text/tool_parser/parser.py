"""Picking tool calls out of an answer as it streams. What is no call comes back as text."""

import re
from collections.abc import Callable, Sequence

from ..special_tokens import SpecialTokens
from .cursor import ParseError, Reading
from .reader import CallReader
from .state import Output, ParserState, ToolSet

_BETWEEN_CALLS = re.compile(r"[\s;,]*")


class ToolCallParser:
    """Parses one answer, and passes its text, deltas and calls to `send`."""

    def __init__(
        self,
        readers: Sequence[CallReader],
        tools: ToolSet,
        special_tokens: SpecialTokens,
        send: Callable[[Output], None],
    ) -> None:
        self._state = ParserState(tools, special_tokens, send)
        self._prose = _prose_pattern(readers)
        self._reading = _parse(self._state, readers, self._prose)

    @property
    def is_in_arguments(self) -> bool:
        return self._state.is_in_arguments

    def feed(self, text: str) -> None:
        state = self._state
        if state.has_text and state.cursor.is_empty and self._prose.fullmatch(text):
            state.send_text(text)
        else:
            state.cursor.add(text)
            next(self._reading, None)

    def finish(self) -> None:
        self._state.cursor.ended = True
        next(self._reading, None)


def _prose_pattern(readers: Sequence[CallReader]) -> re.Pattern[str]:
    """Compile a pattern for text in which no call can begin, less its trailing space."""
    first_characters = [reader.first for reader in readers if reader.anywhere]
    if None in first_characters:
        return re.compile("")
    triggers = re.escape("".join(filter(None, first_characters)))
    return re.compile(rf"(?:\s*+[^\s{triggers}]++)*+")


def _parse(
    state: ParserState, readers: Sequence[CallReader], prose: re.Pattern[str]
) -> Reading[None]:
    """Read calls wherever a reader finds them, and send the rest as text."""
    cursor = state.cursor
    follows_call = False
    while True:
        # The space around calls belongs to their markup.
        yield from cursor.read(_BETWEEN_CALLS) if follows_call else cursor.skip_space()
        char = yield from cursor.peek()
        if not char:
            state.send_text("" if follows_call else cursor.cut())
            return
        start = cursor.offset
        furthest = start + 1
        for reader in readers:
            if reader.first in (char, None) and (reader.anywhere or not state.has_text):
                try:
                    yield from reader.read(state)
                    follows_call = not state.has_text
                    break
                except ParseError:
                    furthest = max(furthest, cursor.offset)
                    cursor.seek(start)
        else:  # no reader found a call, so all that any of them read is text
            cursor.seek(furthest)
            cursor.skip(prose)
            state.send_text(cursor.cut())
            follows_call = False
