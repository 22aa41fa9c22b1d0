"""What the readers of one answer share: the text, the tools on offer, and where results go."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from ..special_tokens import Marks
from ..tool_calls import PartialToolCall, ToolCall, ToolCallDelta
from .cursor import Broken, Cursor

Output = str | ToolCallDelta | ToolCall


class ToolSet(Protocol):
    """The tools of a request."""

    @property
    def allowed(self) -> Sequence[str]: ...

    def parameters(self, name: str) -> Mapping[str, Any]: ...

    def is_checked(self, name: str) -> bool:
        """Whether `accepts` looks at the arguments."""

    def accepts(self, name: str, arguments: dict[str, Any]) -> bool: ...


class ParserState:
    def __init__(self, offer: ToolSet, marks: Marks, send: Callable[[Output], None]) -> None:
        self.cursor = Cursor()
        self.offer = offer
        self.marks = marks
        self.has_text = False  # since the start, or since the last call
        self.has_broken = False  # from then on, special tokens of the format are spelt out
        self.is_in_arguments = False  # where any special token is a part of a value
        self._send = send
        self._streaming = ""  # the id of a call that has been given in part

    def new_draft(self) -> PartialToolCall:
        return PartialToolCall(self._send_piece)

    def deliver(self, drafts: Sequence[PartialToolCall]) -> None:
        """Raises `Broken` unless every call is accepted."""
        calls = [draft.finished() for draft in drafts]
        if not all(self.offer.accepts(call.name, json.loads(call.arguments)) for call in calls):
            raise Broken
        self.has_text = False
        self._streaming = ""
        self.is_in_arguments = False
        for call in calls:
            self._send(call)

    def send_text(self, text: str) -> None:
        self.has_text = True
        self._streaming = ""
        self.is_in_arguments = False
        text = self.marks.spell(text) if self.has_broken else self.marks.hide(text)
        if text:
            self._send(text)

    def _send_piece(self, piece: ToolCallDelta) -> None:
        """A call that breaks may be tried in another format, and must not stream twice."""
        if self._streaming in ("", piece.id):
            self._streaming = piece.id
            self._send(piece)
