"""A client's connection, as a response uses it.

Under plain ASGI each piece of a response is a packet of its own, and only a second task can see
the client leave. Together they cost a tenth of a request.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.flow_control import FlowControl

LINE = "cog_llm.line"  # its key in a request's scope

_HELD_BYTES = 16 << 10  # more goes out at once, so that flow control sees it


class Outbox:
    """Sends what was written in one turn of the event loop early in the next."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._lines: list[ClientLine] = []

    def add(self, line: "ClientLine") -> None:
        if not self._lines:
            self._loop.call_soon(self._flush)
        self._lines.append(line)

    def _flush(self) -> None:
        lines = self._lines
        self._lines = []
        for line in lines:
            line.flush()


class ClientLine(asyncio.Transport):
    """uvicorn writes to it in place of the transport."""

    def __init__(self, transport: asyncio.Transport, flow: FlowControl, outbox: Outbox) -> None:
        self.is_between_events = False  # of a stream
        self._transport = transport
        self._flow = flow
        self._outbox = outbox
        self._held = b""
        self._on_loss: Callable[[], None] | None = None

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if not self._held:
            self._outbox.add(self)
        self._held += data
        if len(self._held) > _HELD_BYTES:
            self.flush()

    def insert(self, event: bytes) -> bool:
        """Add to a stream from outside its task, unless the client is behind with reading."""
        if not self.is_between_events or self._flow.write_paused:
            return False
        self.write(b"%x\r\n%s\r\n" % (len(event), event))
        return True

    def flush(self) -> None:
        data = self._held
        self._held = b""
        if data and not self._transport.is_closing():
            self._transport.write(data)

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._transport.get_extra_info(name, default)

    def watch(self, on_loss: Callable[[], None] | None) -> None:
        """It is called once, when the client has left."""
        self._on_loss = on_loss
        if on_loss and self.is_closing():
            self.note_loss()

    def note_loss(self) -> None:
        on_loss = self._on_loss
        self._on_loss = None
        if on_loss:
            on_loss()
