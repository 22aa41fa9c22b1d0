"""Server-sent events from an httpx response."""

from collections.abc import AsyncGenerator

import httpx
from httpx_sse import EventSource, ServerSentEvent


class _AnyContentType(EventSource):
    def _check_content_type(self) -> None:
        """Accept any: proxies rewrite it, and a body that is not events yields none."""


def receive_sse(response: httpx.Response) -> AsyncGenerator[ServerSentEvent, None]:
    return _AnyContentType(response).aiter_sse()
