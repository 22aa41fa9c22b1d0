"""The HTTP client for streams of tokens.

A direct, plain connection is an `Exchange`. TLS and proxies stay with httpx's own transport.
"""

import base64
import urllib.request
import weakref
from collections.abc import AsyncIterator
from typing import Any

import httpx

from .exchange import Exchange
from .fast_json import dumps
from .keep_alive import IdleConnections
from .net import is_loopback

_CONNECT_SECONDS = 10
_STREAM_HEADERS = {"content-type": "application/json", "accept-encoding": "identity"}


class StreamingClient(httpx.AsyncClient):
    """Closing it ends its streams, with an error for whoever reads them."""

    def __init__(
        self, address: httpx.URL, key: str | None = None, *, keeps_alive: bool = False
    ) -> None:
        """With `keeps_alive`, a request is sent again if an old connection drops it unanswered."""
        self._keeps_alive = keeps_alive
        is_local = is_loopback(address.host)
        is_direct = address.scheme == "http" and (is_local or not urllib.request.getproxies())
        self._direct = _Transport() if is_direct else None
        self._heads: dict[str, bytes] = {}
        self._peer = _peer(address)
        headers = {"authorization": f"Bearer {key}"} if key else {}
        if address.userinfo:
            secret = base64.b64encode(f"{address.username}:{address.password}".encode())
            headers["authorization"] = f"Basic {secret.decode()}"
        super().__init__(
            base_url=address.copy_with(query=None),
            params=address.params,
            headers=headers,
            # The caller judges silence, since a long queue is no fault.
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            # Cancelling a stream closes its connection anyway, and none can go stale.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=not is_local,
            transport=self._direct,
        )

    async def post_stream(self, path: str, body: Any, seconds: float | None = None) -> "Incoming":
        """Send JSON, and return once the reply's head has come. The caller closes it."""
        content = dumps(body)
        if self._direct is None:
            timeout = httpx.Timeout(seconds, connect=_CONNECT_SECONDS)
            request = self.build_request(
                "POST", path, content=content, headers=_STREAM_HEADERS, timeout=timeout
            )
            return _Relayed(await self.send(request, stream=True))
        head = self._heads.get(path)
        if head is None:
            request = self.build_request("POST", path, headers=_STREAM_HEADERS)
            head = self._heads[path] = _head(request, keeps_alive=self._keeps_alive)
        return await self._direct.open(
            self._peer, head, content, _CONNECT_SECONDS, seconds, keeps_alive=self._keeps_alive
        )


class _Relayed:
    """httpx's reply, with the methods of an `Exchange`."""

    def __init__(self, response: httpx.Response) -> None:
        self.status_code = response.status_code
        self.headers = response.headers
        self.aclose = response.aclose
        self._parts = response.aiter_bytes()

    def header(self, name: bytes) -> bytes:
        return str(self.headers.get(name.decode(), "")).encode()

    async def read(self, not_before: float = 0) -> bytes:
        return await anext(self._parts, b"")

    def expect_end(self) -> None:
        pass


Incoming = Exchange | _Relayed


async def read_start(reply: Incoming, limit: int = 1 << 16) -> bytes:
    """Enough of a body for an error's message."""
    data = b""
    while len(data) <= limit and (part := await reply.read()):
        data += part
    return data


def _peer(url: httpx.URL) -> tuple[str, int]:
    return url.raw_host.decode(), url.port or 80


def _head(request: httpx.Request, *, keeps_alive: bool = False) -> bytes:
    """Up to the value of its last header, which is the length."""
    lines = [b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path)]
    for name, value in request.headers.raw:
        if b"\r" in value or b"\n" in value:
            raise httpx.LocalProtocolError(f"The header {name.decode()} has a line break.")
        if name.lower() not in (b"connection", b"content-length"):
            lines.append(b"%s: %s" % (name, value))
    return b"\r\n".join([*lines, *[b"connection: close"] * (not keeps_alive), b"content-length: "])


class _ResponseBody(httpx.AsyncByteStream):
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while data := await self._exchange.read():
            yield data

    async def aclose(self) -> None:
        await self._exchange.aclose()


class _Transport(httpx.AsyncBaseTransport):
    def __init__(self) -> None:
        self._exchanges: weakref.WeakSet[Exchange] = weakref.WeakSet()
        self._idle = IdleConnections()
        self._is_closed = False

    async def open(
        self,
        peer: tuple[str, int],
        head: bytes,
        content: bytes,
        connect_seconds: float | None,
        read_seconds: float | None,
        *,
        keeps_alive: bool = False,
    ) -> Exchange:
        request = b"%s%d\r\n\r\n%s" % (head, len(content), content)
        idle = self._idle if keeps_alive else None
        kept = idle.take() if idle else None
        while not self._is_closed:
            self._exchanges.add(exchange := Exchange(request, read_seconds, idle))
            try:
                await (exchange.start_on(kept) if kept else exchange.start(*peer, connect_seconds))
                return exchange
            except BaseException as error:
                exchange.abort()
                # A server may close an idle connection just as a request is on its way.
                if not kept or exchange.has_heard or not isinstance(error, httpx.ReadError):
                    raise
                kept = None
        raise httpx.ConnectError("the client was closed")

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        seconds = request.extensions["timeout"]
        content = await request.aread()
        exchange = await self.open(
            _peer(request.url), _head(request), content, seconds["connect"], seconds["read"]
        )
        body = _ResponseBody(exchange)
        return httpx.Response(exchange.status_code, headers=exchange.raw_headers, stream=body)

    async def aclose(self) -> None:
        self._is_closed = True
        for exchange in list(self._exchanges):
            exchange.abort()
        self._idle.close()
