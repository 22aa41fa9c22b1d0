"""One HTTP request and its reply, parsed by httptools.

httpx costs several times as much for each token as all else that we do, and aiohttp as much for
each request as rendering and tokenising its prompt. It raises httpx's errors, as other routes do.
"""

import asyncio
import time
from collections.abc import Awaitable
from typing import cast

import httptools
import httpx

from .keep_alive import IdleConnections
from .resource_errors import Shortage

_PAUSES = (0.05, 0.2, 0.75, 2.0)  # for another connection to end and free a descriptor
_MAX_HEAD = 1 << 16
_MAX_WAITING = 1 << 20
_LINGER_SECONDS = 1.0
_TIMER_SLACK = 0.001  # uvloop rounds its timers, and one that is early would need another


class Exchange(asyncio.Protocol):
    def __init__(
        self, request: bytes, patience: float | None, idle: IdleConnections | None = None
    ) -> None:
        """The server may be silent for `patience` seconds. `idle` then gets the connection."""
        self.status_code = 0
        self.has_heard = False
        self.raw_headers: list[tuple[bytes, bytes]] = []
        self._request = request
        self._patience = patience
        self._idle = idle
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._parts: list[bytes] = []
        self._waiting = 0  # bytes that have come since the last read
        self._not_before = 0.0
        self._reminder: asyncio.TimerHandle | None = None
        self._is_whole = self._is_ending = False
        self._error: httpx.HTTPError | None = None

    async def start(self, host: str, port: int, seconds: float | None) -> None:
        """Connect, send the request, and wait for the reply's head."""
        try:
            async with asyncio.timeout(seconds):
                await self._connect(host, port)
        except TimeoutError as error:
            raise httpx.ConnectTimeout(f"no connection within {seconds} s") from error
        except OSError as error:
            raise self._error or httpx.ConnectError(error.strerror or str(error)) from error
        await self._head()

    async def start_on(self, transport: asyncio.Transport) -> None:
        """The same on a connection that is open."""
        transport.set_protocol(self)
        self.connection_made(transport)
        await self._head()

    async def _head(self) -> None:
        while not self.status_code:
            await self._more()

    async def _connect(self, host: str, port: int) -> None:
        for pause in (*_PAUSES, None):
            try:
                await self._loop.create_connection(lambda: self, host, port)
                return
            except OSError as error:
                if pause is None or error.errno not in Shortage.DESCRIPTORS.numbers:
                    raise
            await asyncio.sleep(pause)

    @property
    def headers(self) -> httpx.Headers:
        return httpx.Headers(self.raw_headers)

    def header(self, name: bytes) -> bytes:
        return next((value for key, value in self.raw_headers if key == name), b"")

    async def read(self, not_before: float = 0) -> bytes:
        """All of the body that has come, or nothing at its end.

        Until the time `not_before`, only the end or a failure wakes a reader who has to wait.
        """
        self._not_before = not_before
        while not (self._parts or self._is_whole):
            await self._more()
        if self._waiting > _MAX_WAITING and self._transport:
            self._transport.resume_reading()
        data = b"".join(self._parts)
        self._parts = []
        self._waiting = 0
        return data

    def expect_end(self) -> None:
        """The body has said that it is over, so there is no work left for closing to cancel."""
        self._is_ending = True

    async def aclose(self) -> None:
        if self._is_ending and self._idle and self._transport:
            self._loop.call_later(_LINGER_SECONDS, self.abort)  # its last bytes are on their way
        else:
            self.abort()

    def abort(self) -> None:
        self._fail(httpx.ReadError("the connection was closed"))

    def _more(self) -> Awaitable[None]:
        if self._error:
            raise self._error
        self._waiter = waiter = self._loop.create_future()
        return waiter if self._patience is None else self._within(self._patience, waiter)

    async def _within(self, seconds: float, waiter: Awaitable[None]) -> None:
        timer = self._loop.call_later(seconds, self._fail, httpx.ReadTimeout("no data"))
        try:
            await waiter
        finally:
            timer.cancel()

    def _wake(self) -> None:
        if self._reminder:
            self._reminder.cancel()
            self._reminder = None
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail(self, error: httpx.HTTPError) -> None:
        self._error = self._error or error
        self._parser = None
        transport = self._transport
        if transport:
            self._transport = None
            transport.abort()
        self._wake()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        if self._error:
            self._fail(self._error)
        else:
            self._transport.write(self._request)
        self._request = b""

    def data_received(self, data: bytes) -> None:
        if not (self._parser and self._transport):
            return
        self._waiting += len(data)
        self.has_heard = True
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(httpx.ReadError(f"the reply is not HTTP: {error}"))
            return
        if self._waiting > _MAX_HEAD and not self.status_code:
            self._fail(httpx.ReadError("the reply's head is too long"))
        elif self._is_whole and self._idle and not self._transport.get_write_buffer_size():
            self._idle.keep(self._transport)
            self._transport = None
        elif self._waiting > _MAX_WAITING and self._parts:
            self._transport.pause_reading()
        if self._is_whole:
            self._wake()
        elif not self._reminder:
            wait = self._not_before - time.monotonic()
            if wait > 0:
                self._reminder = self._loop.call_later(wait + _TIMER_SLACK, self._wake)
            else:
                self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        is_framed = self.header(b"content-length") or self.header(b"transfer-encoding")
        self._is_whole |= bool(self.status_code) and not (is_framed or error or self._error)
        self._transport = None
        self._fail(httpx.ReadError(str(error or "the server closed the connection too early")))

    # What the parser calls.

    def on_message_begin(self) -> None:
        if self._is_whole:
            self._idle = None  # it answers what nobody asked

    def on_header(self, name: bytes, value: bytes) -> None:
        self.raw_headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        assert self._parser
        status = self._parser.get_status_code()
        if status >= 200:
            self.status_code = status
            if status != 200 or not self._parser.should_keep_alive():
                self._idle = None

    def on_body(self, body: bytes) -> None:
        self._parts.append(body)

    def on_message_complete(self) -> None:
        self._is_whole = bool(self.status_code)  # or it was an interim reply
