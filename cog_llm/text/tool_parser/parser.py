"""Picking tool calls out of an answer as it streams. What is no call comes back as text."""

import re
from collections.abc import Callable, Sequence

from ..special_tokens import Marks
from .cursor import SPACE, Broken, Reading
from .reader import CallReader
from .state import Output, ParserState, ToolSet

_BETWEEN_CALLS = re.compile(r"[\s;,]*")


class ToolCallParser:
    def __init__(
        self,
        readers: Sequence[CallReader],
        offer: ToolSet,
        marks: Marks,
        send: Callable[[Output], None],
    ) -> None:
        self._scene = scene = ParserState(offer, marks, send)
        firsts = [reader.first for reader in readers if reader.anywhere]
        triggers = re.escape("".join(filter(None, firsts)))
        self._prose = re.compile("" if None in firsts else rf"(?:\s*+[^\s{triggers}]++)*+")
        self._reading = _read(scene, readers, self._prose)

    @property
    def is_in_arguments(self) -> bool:
        return self._scene.is_in_arguments

    def feed(self, text: str) -> None:
        scene = self._scene
        if scene.has_text and scene.cursor.is_empty and self._prose.fullmatch(text):
            scene.send_text(text)
        else:
            scene.cursor.add(text)
            next(self._reading, None)

    def finish(self) -> None:
        self._scene.cursor.ended = True
        next(self._reading, None)


def _read(
    scene: ParserState, readers: Sequence[CallReader], prose: re.Pattern[str]
) -> Reading[None]:
    cursor = scene.cursor
    follows_call = False
    while True:
        # The space around calls belongs to their markup.
        yield from cursor.run(_BETWEEN_CALLS if follows_call else SPACE)
        char = yield from cursor.peek()
        if not char:
            scene.send_text("" if follows_call else cursor.cut())
            return
        start = furthest = cursor.offset
        for reader in readers:
            if reader.first in (char, None) and (reader.anywhere or not scene.has_text):
                try:
                    yield from reader.read(scene)
                    follows_call = not scene.has_text
                    break
                except Broken:
                    furthest = max(furthest, cursor.offset)
                    cursor.seek(start)
        else:
            cursor.seek(max(furthest, start + 1))
            cursor.skip(prose)
            scene.send_text(cursor.cut())
            follows_call = False
