"""Connections that wait for the next request to their server.

A new one costs a tenth of a request here, and a busy server takes a turn of its loop to accept it.
"""

import asyncio
import time

# A firewall may forget a connection that has been quiet for long, and tell neither end.
_MAX_IDLE_SECONDS = 30.0


class IdleConnections:
    def __init__(self) -> None:
        self._since: dict[asyncio.Transport, float] = {}

    def keep(self, transport: asyncio.Transport) -> None:
        transport.set_protocol(_Idle(transport, self._since))
        self._since[transport] = time.monotonic()

    def take(self) -> asyncio.Transport | None:
        """The one that was used last, which its server is the least likely to be closing."""
        while self._since:
            transport, since = self._since.popitem()
            if time.monotonic() - since < _MAX_IDLE_SECONDS and not transport.is_closing():
                return transport
            transport.abort()
        return None

    def close(self) -> None:
        while self._since:
            self._since.popitem()[0].abort()


class _Idle(asyncio.Protocol):
    def __init__(self, transport: asyncio.Transport, idle: dict[asyncio.Transport, float]) -> None:
        self._transport = transport
        self._idle = idle

    def data_received(self, data: bytes) -> None:
        self._transport.abort()  # or it would be read as the next request's reply

    def connection_lost(self, error: Exception | None) -> None:
        self._idle.pop(self._transport, None)
