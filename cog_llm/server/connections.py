"""Bounds on what uvicorn leaves open: the number of connections, and their time to send a request.

A connection that is being served is never closed for another. Those that wait for their client are.
"""

import asyncio
import heapq
import time
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from ..config import Settings
from ..errors import CogLLMError, LimitExceeded, QueueFull, RequestTimeout
from ..limits import MAX_BODY_BYTES
from ..system.fast_json import ascii_dumps
from ..system.log import logger
from ..system.resource_errors import raise_descriptor_limit
from .dialect import openai_error
from .lines import LINE, ClientLine, Outbox

ARRIVAL_SECONDS = 30.0
# Longer than clients keep a connection, so that none is closed as it is being reused.
IDLE_SECONDS = 75
_BYTES_A_SECOND = 16 << 10  # that earn a request one more
_MAX_HEAD_BYTES = 64 << 10
_SPARE_CONNECTIONS = 4096
_SPARE_DESCRIPTORS = 128
_SWEEP_SECONDS = 1.0
_FILL_SECONDS = 15.0
_CLOSED_AT_ONCE = 32


def connection_limit(settings: Settings) -> int:
    """Each running request also takes a descriptor for its engine."""
    requests = settings.max_concurrency + settings.max_queue
    descriptors = raise_descriptor_limit()
    room = max(descriptors - settings.max_concurrency - _SPARE_DESCRIPTORS, descriptors // 3)
    if room < requests:
        logger.warning("The server takes only %d connections. Raise `ulimit -Hn`.", room)
    return min(room, requests + _SPARE_CONNECTIONS)


class BoundedConnection(HttpToolsProtocol):
    def __init__(self, limit: int, outbox: Outbox, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limit = limit
        self._outbox = outbox
        self._filled = time.monotonic()
        # of the request that we wait for
        self._since = time.monotonic()
        self._received = 0
        self._head_bytes: int | None = None  # while one is arriving
        self._unanswered = 0  # a client may send several requests without waiting

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = self._line = ClientLine(transport, self.flow, self._outbox)
        if len(self.connections) > self._limit:
            idle = [c for c in self.connections if isinstance(c, BoundedConnection) and c._is_idle]
            count = min(_CLOSED_AT_ONCE, len(idle) // 2 or 1)
            for other in heapq.nsmallest(count, idle, key=lambda other: other._last_due):
                other._refuse(QueueFull("The server has too many connections. Try again shortly."))

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._line.note_loss()

    def data_received(self, data: bytes) -> None:
        if not self._received and self.cycle:
            self._since = time.monotonic()
        self._received += len(data)
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                error = LimitExceeded(f"The URL and headers are over {_MAX_HEAD_BYTES:,} bytes.")
                error.status = 431
                self._refuse(error)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._unanswered += 1
        cast("dict[str, Any]", self.scope)[LINE] = self._line
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self._unanswered == 1:
            self.flow.resume_reading()  # which a large body pauses, and which shows a client leave

    def on_response_complete(self) -> None:
        self._since = time.monotonic()
        self._received = 0
        self._unanswered -= 1
        super().on_response_complete()

    @property
    def _awaits_request(self) -> bool:
        if self._unanswered != 1:
            return not self._unanswered
        return self.cycle.more_body and not self.flow.read_paused

    @property
    def _is_idle(self) -> bool:
        return self._awaits_request or self.flow.write_paused

    @property
    def _last_due(self) -> float:
        """When its client last kept up."""
        return self._since + min(self._received, MAX_BODY_BYTES) / _BYTES_A_SECOND

    def check(self, now: float) -> None:
        self._fill(now)
        if not self._is_idle:
            self._since = now
        elif self._awaits_request and not self.flow.write_paused:
            is_between = self.cycle is not None and not self._received
            if now > self._last_due + (IDLE_SECONDS if is_between else ARRIVAL_SECONDS):
                self._refuse(
                    RequestTimeout(
                        f"A request must arrive within {ARRIVAL_SECONDS:g} s, and one more for "
                        f"each {_BYTES_A_SECOND >> 10} KiB. Send it again."
                    )
                )

    def _fill(self, now: float) -> None:
        """A proxy could otherwise take an engine's restart for a dead line."""
        if not self._line.is_between_events:
            self._filled = now
        elif now - self._filled >= _FILL_SECONDS:
            self._filled = now
            self._line.insert(b": keep-alive\n\n")

    def _refuse(self, error: CogLLMError) -> None:
        """A client that has asked nothing gets no answer, which it could take for its next."""
        cycle = self.cycle
        is_unanswered = cycle is not None and not cycle.response_started
        if is_unanswered or (self._head_bytes is not None and self._awaits_request):
            body = ascii_dumps(openai_error(error))
            head = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d"
            self.transport.write(STATUS_LINE[error.status] + head % len(body) + b"\r\n\r\n" + body)
        self.connections.discard(self)
        if cycle:
            cycle.disconnected = True
        # Closing waits for what is unsent, and a client that does not read would hold it open.
        (self.transport.abort if self.flow.write_paused else self.transport.close)()


async def sweep(connections: set[Any]) -> None:
    """Closes the late ones, and keeps the streams alive."""
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        now = time.monotonic()
        for connection in list(connections):
            connection.check(now)
