"""Server-sent events.

Libraries drop an unfinished event at the end of a stream without a word. Here it is the only sign
that a reply was cut short, since Triton marks no end.
"""

import codecs
import json
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

import httpx


class SSEError(httpx.TransportError):
    """The stream ended inside an event, or held something else."""


@dataclass(slots=True)
class ServerSentEvent:
    """One event, with cog-triton's names for its fields."""

    event: str = "message"
    data: str = ""
    id: str = ""
    retry: int | None = None

    def json(self) -> Any:
        return json.loads(self.data)


class EventDecoder:
    """Turns a stream's bytes into events, wherever the reads fall."""

    def __init__(self) -> None:
        self._line: list[bytes] = []
        self._after_cr = False
        self._has_begun = False
        self._data: list[bytes] = []
        self._name = ""
        self._id = ""
        self._retry: int | None = None

    def feed_data(self, chunk: bytes) -> list[str]:
        """Take the next bytes, and return only the data of the events that they complete."""
        # An engine's reads are nearly all whole events of one line, which need only a split.
        is_between = not (self._line or self._data or self._name or self._retry is not None)
        if is_between and chunk[:6] == b"data: " and chunk[-2:] == b"\n\n":
            texts = chunk[6:-2].decode("utf-8", "replace").split("\n\ndata: ")
            joined = "".join(texts)
            if "\n" not in joined and "\r" not in joined:
                self._after_cr = False
                self._has_begun = True
                return texts
        return [event.data for event in self.feed(chunk)]

    def feed(self, chunk: bytes) -> list[ServerSentEvent]:
        """Take the next bytes, and return the events that they complete."""
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = chunk.split(b"\n")
        if lines and self._line:
            lines[0] = b"".join([*self._line, lines[0]])
            self._line = []
        if lines and not self._has_begun:
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
            self._has_begun = True
        if rest:
            self._line.append(rest)
        events = []
        for line in lines:
            if line:
                self._take_field(line)
            elif self._data:
                data = b"\n".join(self._data).decode(errors="replace")
                events.append(ServerSentEvent(self._name or "message", data, self._id, self._retry))
                self._data = []
                self._name = ""
                self._retry = None
            else:
                self._name = ""
        return events

    def finish(self) -> None:
        """Raise SSEError if the stream has ended inside an event."""
        if self._line or self._data:
            raise SSEError("the stream ended inside an event")

    def _take_field(self, line: bytes) -> None:
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            self._data.append(value)
        elif name == b"event":
            self._name = value.decode(errors="replace")
        elif name == b"id":
            self._id = value.decode(errors="replace")
        elif name == b"retry" and value.isdigit():
            self._retry = int(value[:18])


async def receive_sse(response: httpx.Response) -> AsyncGenerator[ServerSentEvent, None]:
    """Yield the events of a streamed response."""
    decoder = EventDecoder()
    async for chunk in response.aiter_bytes():
        for event in decoder.feed(chunk):
            yield event
    decoder.finish()
