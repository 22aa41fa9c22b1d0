"""What the readers of one answer share: the text, the request's tools, and where results go."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from ..special_tokens import SpecialTokens
from ..tool_calls import PartialToolCall, ToolCall, ToolCallDelta
from .cursor import Cursor, ParseError

Output = str | ToolCallDelta | ToolCall


class ToolSet(Protocol):
    """The tools of a request."""

    @property
    def allowed(self) -> Sequence[str]:
        """The names of those that the reply may call."""

    def parameters(self, name: str) -> Mapping[str, Any]:
        """Return the JSON schema of a tool's arguments."""

    def is_checked(self, name: str) -> bool:
        """Say whether `accepts` looks at the arguments."""

    def accepts(self, name: str, arguments: dict[str, Any]) -> bool:
        """Say whether the reply may make this call."""


class ParserState:
    """How far one answer has been parsed."""

    def __init__(
        self, tools: ToolSet, special_tokens: SpecialTokens, send: Callable[[Output], None]
    ) -> None:
        self.cursor = Cursor()
        self.tools = tools
        self.special_tokens = special_tokens
        self.has_text = False  # since the start, or since the last call
        self.has_broken_call = False  # from then on, special tokens of the format are spelt out
        self.is_in_arguments = False  # where any special token is a part of a value
        self._send = send
        self._streaming_id = ""  # of the call whose deltas are being sent

    def new_call(self) -> PartialToolCall:
        return PartialToolCall(self._send_delta)

    def send_calls(self, partial_calls: Sequence[PartialToolCall]) -> None:
        """Send finished calls, or raise `ParseError` unless the tools accept all of them."""
        calls = [call.finished() for call in partial_calls]
        if not all(self.tools.accepts(call.name, json.loads(call.arguments)) for call in calls):
            raise ParseError
        self.has_text = False
        self._streaming_id = ""
        self.is_in_arguments = False
        for call in calls:
            self._send(call)

    def send_text(self, text: str) -> None:
        self.has_text = True
        self._streaming_id = ""
        self.is_in_arguments = False
        if self.has_broken_call:
            text = self.special_tokens.spell(text)
        else:
            text = self.special_tokens.display(text)
        if text:
            self._send(text)

    def _send_delta(self, delta: ToolCallDelta) -> None:
        # A call that breaks may be tried in another format, and must not stream twice.
        if self._streaming_id in ("", delta.id):
            self._streaming_id = delta.id
            self._send(delta)
