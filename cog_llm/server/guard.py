"""What every request passes first: its origin, the API key, the limit on its size, the counters."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable, Collection

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..config import Settings
from ..errors import LimitExceeded, Unauthorized
from ..limits import MAX_BODY_BYTES
from ..system.tasks import Turnstile
from .dialect import Dialect
from .metrics import Metrics
from .origins import Headers, Origins, is_preflight, preflight_grants

# A request takes about seven turns of the event loop to reach its first token. With as many between
# two groups, no group's first tokens wait for the next group's prompts.
_GROUP_SIZE = 32
_GROUP_TURNS = 7


def _digest(key: bytes) -> bytes:
    """Digests are compared, so that the time taken does not show the key's length either."""
    return hashlib.sha256(key).digest()


def _too_large() -> LimitExceeded:
    error = LimitExceeded(f"The body is over {MAX_BODY_BYTES:,} bytes. Send less at once.")
    error.status = 413
    return error


class Keyless(Dialect):
    """Its routes are no part of the API, and hold nothing that the key protects."""


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        keyless_paths: Collection[str],
        metrics: Metrics,
        refuse: Callable[[Exception, str], Response],
    ) -> None:
        self._app = app
        self._refuse = refuse
        self._key = _digest(settings.api_key.encode()) if settings.api_key else None
        self._keyless_paths = {"/health", *keyless_paths}
        self._origins = Origins(settings.cors_origins, has_key=bool(self._key))
        self._metrics = metrics
        self._turnstile = Turnstile(_GROUP_SIZE, _GROUP_TURNS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "GET":
            await self._turnstile.wait()
        received = 0
        headers = dict(scope["headers"])

        async def bounded_receive() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_BODY_BYTES:
                raise _too_large()
            return message

        def counting_send(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                # The route's pattern, so that strangers cannot invent labels.
                route = getattr(scope.get("route"), "path", "other")
                self._metrics.count_request(route, message["status"])
                added = self._origins.response_headers(headers)
                if added:
                    message = {**message, "headers": [*message.get("headers", ()), *added]}
            return send(message)

        refusal = self._refusal(scope, headers)
        if refusal:
            await self._refuse(refusal, scope["path"])(scope, receive, counting_send)
        elif is_preflight(scope["method"], headers):
            await Response(None, 204, preflight_grants(headers))(scope, receive, counting_send)
        else:
            await self._app(scope, bounded_receive, counting_send)

    def _refusal(self, scope: Scope, headers: Headers) -> Exception | None:
        refusal = self._origins.refusal(scope["method"], headers)
        if refusal or is_preflight(scope["method"], headers):  # a preflight never has the key
            return refusal
        if self._key and scope["path"] not in self._keyless_paths:
            scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
            keys = [headers.get(b"x-api-key", b""), *[bearer] * (scheme.lower() == b"bearer")]
            if not any(hmac.compare_digest(_digest(key.strip()), self._key) for key in keys):
                return Unauthorized("Send the server's API key as `Authorization: Bearer <key>`.")
        if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            return _too_large()
        return None
