"""The HTTP client for streams of tokens.

httpx's own transport parses in Python, and costs several times as much for each token as all else
that we do. So a direct, plain connection goes through aiohttp. TLS and proxies stay with httpx.

httpx-aiohttp 0.3 is as fast, but closing its client leaves the readers of open streams waiting for
ever, and that is how we end the streams of a stalled server.
https://github.com/karpetrosyan/httpx-aiohttp
"""

import contextlib
import urllib.request
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

import httpx

from .net import is_loopback

if TYPE_CHECKING:
    import aiohttp


def streaming_client(address: httpx.URL, key: str | None = None) -> httpx.AsyncClient:
    is_local = is_loopback(address.host)
    is_direct = address.scheme == "http" and (is_local or not urllib.request.getproxies())
    return httpx.AsyncClient(
        base_url=address.copy_with(query=None),
        params=address.params,
        headers={"authorization": f"Bearer {key}"} if key else None,
        # The caller judges silence, since a long queue is no fault.
        timeout=httpx.Timeout(None, connect=10),
        # Cancelling a stream closes its connection anyway, and none can go stale.
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        trust_env=not is_local,
        transport=_Transport() if is_direct else None,
    )


@contextlib.contextmanager
def _as_httpx_errors() -> Iterator[None]:
    import aiohttp

    try:
        yield
    except aiohttp.ConnectionTimeoutError as error:
        raise httpx.ConnectTimeout(str(error)) from error
    except TimeoutError as error:
        raise httpx.ReadTimeout(str(error)) from error
    except aiohttp.ClientConnectorError as error:
        raise httpx.ConnectError(error.strerror or "") from error
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
        raise httpx.ReadError(getattr(error, "message", None) or str(error)) from error


class _ResponseBody(httpx.AsyncByteStream):
    def __init__(
        self, response: "aiohttp.ClientResponse", unfinished: set["_ResponseBody"]
    ) -> None:
        self._response, self._unfinished = response, unfinished
        unfinished.add(self)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        content = self._response.content
        with _as_httpx_errors():
            while chunk := await content.readany():
                yield chunk

    async def aclose(self) -> None:
        self._unfinished.discard(self)
        self._response.close()


class _Transport(httpx.AsyncBaseTransport):
    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None
        self._unfinished: set[_ResponseBody] = set()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        import aiohttp  # only now, when the engine is already starting
        import yarl

        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )
        seconds = request.extensions["timeout"]
        with _as_httpx_errors():
            response = await self._session.request(
                request.method,
                yarl.URL(str(request.url.copy_with(userinfo=b"")), encoded=True),
                headers=[(k, v) for k, v in request.headers.multi_items() if k != "connection"],
                data=request.content or None,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(
                    sock_connect=seconds["connect"], sock_read=seconds["read"]
                ),
            )
        body = _ResponseBody(response, self._unfinished)
        return httpx.Response(response.status, headers=response.raw_headers, stream=body)

    async def aclose(self) -> None:
        # Closing only the session would leave their readers waiting for ever.
        for body in list(self._unfinished):
            await body.aclose()
        if self._session:
            await self._session.close()
