"""Picking tool calls out of a reply as it streams.

Two formats are understood. Hermes and Qwen put `{"name": ..., "arguments": ...}` between tags,
anywhere. Llama 3 makes `{"name": ..., "parameters": ...}` the whole reply, as does a forced call.
A call is given out when its JSON is complete, never before, so that whatever fails to parse can
still come out as content.
"""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

OPEN, CLOSE = "<tool_call>", "</tool_call>"


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)

    def as_text(self) -> str:
        return f'{OPEN}{{"name": {json.dumps(self.name)}, "arguments": {self.arguments}}}{CLOSE}'

    def as_openai(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


class ToolCallParser:
    def __init__(self, accepts: Callable[[str, dict[str, Any]], bool]) -> None:
        self._accepts = accepts
        self._out: list[str | ToolCall] = []
        self._held: list[str] = []  # content, unless a call follows
        self._tag = OPEN  # the one expected next
        self._tag_chars = 0
        self._opened = False
        self._no_content = True  # since the start, or since the last call
        self._after_call = False
        self._object_start = 0
        self._depth = 0
        self._in_string = self._escaped = False

    def feed(self, text: str) -> list[str | ToolCall]:
        for char in text:
            (self._in_object if self._depth else self._in_text)(char)
        out, self._out = self._out, []
        return out

    def flush(self) -> list[str]:
        held = "".join(self._held)
        only_closing = self._after_call and CLOSE.startswith(held.strip())
        return [held] if held and not only_closing else []

    def _in_text(self, char: str) -> None:
        if char == self._tag[self._tag_chars] and not self._opened:
            self._held.append(char)
            self._tag_chars += 1
            if self._tag_chars == len(self._tag):
                self._opened = self._tag == OPEN
                self._held = self._held if self._opened else []
                self._tag, self._tag_chars = OPEN, 0
        elif self._tag_chars or (self._opened and char != "{" and not char.isspace()):
            self._release()
            self._in_text(char)
        elif char == "{" and (self._opened or self._no_content):
            self._object_start, self._depth = len(self._held), 1
            self._held.append(char)
        else:
            self._held.append(char)
            if not (char.isspace() or (self._after_call and char in ";,")):
                self._release()

    def _in_object(self, char: str) -> None:
        self._held.append(char)
        if self._escaped:
            self._escaped = False
        elif char == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = char == "\\"
        else:
            self._depth += (char == "{") - (char == "}")
        if self._depth:
            return
        if call := self._parse("".join(self._held[self._object_start :])):
            self._out.append(call)
            self._tag = CLOSE if self._opened else OPEN
            self._held, self._opened = [], False
            self._no_content = self._after_call = True
        else:
            self._release()

    def _parse(self, text: str) -> ToolCall | None:
        try:
            content = json.loads(text, strict=False)
            arguments = content.get("arguments", content.get("parameters"))
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            if arguments is None and self._opened:
                arguments = {}
            name = content.get("name")
            if (
                isinstance(name, str)
                and isinstance(arguments, dict)
                and self._accepts(name, arguments)
            ):
                spelt = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                return ToolCall(name, spelt.encode().decode())  # a lone surrogate fails here
        except (ValueError, RecursionError):
            pass
        return None

    def _release(self) -> None:
        self._out.append("".join(self._held))
        self._held, self._tag, self._tag_chars = [], OPEN, 0
        self._opened = self._no_content = self._after_call = False
