"""An httpx transport that sends through aiohttp.

httpx's own costs several times as much for each token as all else that we do.
"""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Mapping
from typing import Any

import aiohttp
import httpx
import yarl

from .resource_errors import Shortage

_CONNECT_SECONDS = 10
# A firewall may forget a connection that has been quiet for long, and tell neither end.
_MAX_IDLE_SECONDS = 30.0
_LINGER_SECONDS = 1.0
_WATCH_SECONDS = 1.0
_DESCRIPTOR_PAUSES = (0.05, 0.2, 0.75, 2.0)  # for another connection to end and free one


class Incoming(httpx.AsyncByteStream):
    """A reply whose body is still coming. Closing it before its end cancels the request."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status_code = response.status
        self.headers: Mapping[str, str] = response.headers
        self._response = response
        self._is_ending = False
        self._timer: asyncio.TimerHandle | None = None
        if "transfer-encoding" in response.headers:
            self._watch_later()

    def _watch_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._watch_connection)

    def _watch_connection(self) -> None:
        # After a malformed chunk, aiohttp drops the connection and leaves the reader waiting.
        connection = self._response.connection
        if connection and connection.closed:
            self._response.close()
        elif connection:
            self._watch_later()

    async def read(self) -> bytes:
        """Return all of the body that has come, or nothing at its end."""
        try:
            return await self._response.content.readany()
        except Exception as error:
            raise _as_httpx_error(error) from error

    async def read_all(self, limit: int = 1 << 16) -> bytes:
        """Return the rest of the body, and stop early once that is over `limit` bytes."""
        data = b""
        while len(data) <= limit and (part := await self.read()):
            data += part
        return data

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while data := await self.read():
            yield data

    def expect_end(self) -> None:
        """Note that the body has said it is over, so that its connection can be used again."""
        self._is_ending = True

    async def aclose(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._is_ending and not self._response.closed:  # its last bytes are on their way
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._response.close)
        else:
            self._response.close()


class _Unanswered(httpx.ReadError):
    """The connection ended before the head of a reply."""


class AiohttpTransport(httpx.AsyncBaseTransport):
    """Sends httpx's requests through aiohttp, and follows no redirect."""

    def __init__(self, proxy: str | None) -> None:
        self._proxy = proxy
        self._sessions: dict[bool, aiohttp.ClientSession] = {}  # by whether they pool
        # aiohttp does not wake those who wait on a session that closes.
        self._head_timeouts: set[asyncio.Timeout] = set()
        self._responses: weakref.WeakSet[aiohttp.ClientResponse] = weakref.WeakSet()
        self._is_closed = False

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        seconds = request.extensions["timeout"]["read"]
        reply = await self.send(request, await request.aread(), seconds)
        # aiohttp has undone any compression.
        headers = [
            (name.encode(), value.encode(errors="surrogateescape"))
            for name, value in reply.headers.items()
            if name.lower() != "content-encoding"
        ]
        return httpx.Response(reply.status_code, headers=headers, stream=reply)

    async def send_pooled(
        self, request: httpx.Request, content: bytes, seconds: float | None
    ) -> Incoming:
        """Send over a kept connection, and once more over a new one if that gets no answer."""
        # A server may close an idle connection just as a request is on its way.
        with contextlib.suppress(_Unanswered):
            return await self.send(request, content, seconds, pooled=True)
        return await self.send(request, content, seconds)

    async def send(
        self, request: httpx.Request, content: bytes, seconds: float | None, *, pooled: bool = False
    ) -> Incoming:
        """Send `content` with the request's method, URL and headers, and await the reply's head."""
        pauses = list(_DESCRIPTOR_PAUSES)
        while not self._is_closed:
            try:
                return Incoming(await self._send_once(request, content, seconds, pooled))
            except Exception as error:
                if self._is_closed:
                    break
                if not pauses or getattr(error, "errno", None) not in Shortage.DESCRIPTORS.numbers:
                    raise _as_httpx_error(error) from error
            await asyncio.sleep(pauses.pop(0))
        raise httpx.ConnectError("the client was closed")

    async def _send_once(
        self, request: httpx.Request, content: bytes, seconds: float | None, pooled: bool
    ) -> aiohttp.ClientResponse:
        if pooled not in self._sessions:
            self._sessions[pooled] = _new_session(request.url, pooled)
        headers = dict(request.headers.items())
        for name in ("connection", "content-length"):  # aiohttp's to set
            headers.pop(name, None)
        async with asyncio.timeout(seconds) as head_timeout:
            self._head_timeouts.add(head_timeout)
            try:
                response = await self._sessions[pooled].request(
                    request.method,
                    yarl.URL(str(request.url), encoded=True),
                    data=content or None,
                    headers=headers,
                    proxy=self._proxy,
                    allow_redirects=False,
                    timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS, sock_read=seconds),
                )
            finally:
                self._head_timeouts.remove(head_timeout)
        self._responses.add(response)
        if self._is_closed:
            response.close()
        return response

    async def aclose(self) -> None:
        self._is_closed = True
        for head_timeout in self._head_timeouts:
            if not head_timeout.expired():
                head_timeout.reschedule(0)
        for response in list(self._responses):
            response.close()
        for session in self._sessions.values():
            # It would wait for a frozen server to read the rest of a large request.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    await session.close()


class _Connector(aiohttp.TCPConnector):
    """Drops a kept connection that got a reply while idle, which the next request would read."""

    async def connect(self, *args: Any, **kwargs: Any) -> aiohttp.connector.Connection:
        while True:
            connection = await super().connect(*args, **kwargs)
            if connection.protocol is None or len(connection.protocol) == 0:  # its unread replies
                return connection
            connection.close()


def _new_session(url: httpx.URL, pooled: bool) -> aiohttp.ClientSession:
    connector = _Connector(
        limit=0,
        force_close=not pooled,
        keepalive_timeout=_MAX_IDLE_SECONDS if pooled else None,
        # The certificates that downloads trust: certifi's, or those of SSL_CERT_FILE.
        ssl=httpx.create_ssl_context() if url.scheme == "https" else True,
    )
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())


def _as_httpx_error(error: Exception) -> httpx.HTTPError:
    """Translate an error of aiohttp's, without the URL or the headers that it may quote."""
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return httpx.ConnectTimeout(f"no connection within {_CONNECT_SECONDS} s")
    if isinstance(error, TimeoutError) and error.errno is None:
        return httpx.ReadTimeout("no data")
    if isinstance(error, aiohttp.ClientConnectorError):
        return httpx.ConnectError(error.os_error.strerror or str(error.os_error))
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return httpx.ProxyError(f"the proxy answered with HTTP {error.status}")
    if isinstance(error, aiohttp.ClientResponseError | aiohttp.http.HttpProcessingError):
        return httpx.ReadError("the reply is not HTTP")
    if isinstance(error, aiohttp.ServerDisconnectedError | OSError):
        return _Unanswered("the server closed the connection too early")
    if isinstance(error, aiohttp.ClientPayloadError | aiohttp.ClientConnectionError):
        return httpx.ReadError("the connection was closed before the reply's end")
    if isinstance(error, ValueError):
        return httpx.LocalProtocolError("a header or the proxy's URL cannot be sent")
    raise error
