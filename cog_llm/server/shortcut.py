"""The way of every request with a body, past FastAPI.

Its layers cost as much as planning the request, and it would parse any body on the event loop.
"""

import asyncio
import inspect
import re
from collections.abc import Callable

from fastapi import FastAPI
from fastapi.routing import APIRoute
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..system.tasks import in_turn
from .bodies import Body
from .parsing import not_an_object, read_object

# Any web page may send other types here without its browser asking us first.
_JSON = re.compile(rb"application/([^;]*\+)?json\s*(;|$)", re.I)
_INLINE_BYTES = 1 << 16
_SMALL_PART = 1 << 10


class Shortcut:
    def __init__(self, app: FastAPI, refuse: Callable[[Exception, str], Response]) -> None:
        self._app = app
        self._refuse = refuse
        # Parsed, a body takes ten times its bytes, so each goes on before the next is parsed.
        self._parsing = asyncio.Lock()
        self._routes: dict[tuple[str, str], tuple[APIRoute, type[Body]]] = {}
        for route in [route for route in app.routes if isinstance(route, APIRoute)]:
            kinds = [p.annotation for p in inspect.signature(route.endpoint).parameters.values()]
            if len(kinds) == 1 and isinstance(kinds[0], type) and issubclass(kinds[0], Body):
                self._routes |= {(m, route.path): (route, kinds[0]) for m in route.methods or ()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, kind = self._routes.get((scope["method"], scope["path"]), (None, Body))
        if route is None:
            await self._app(scope, receive, send)
            return
        scope["route"] = route
        try:
            body = await self._read_body(kind, scope, receive)
            response = await route.endpoint(body) if body else Response(status_code=499)
            await response(scope, receive, send)
        except Exception as cause:  # noqa: BLE001 - a stream says its own failures in an event
            await self._refuse(cause, scope["path"])(scope, receive, send)

    async def _read_body(self, kind: type[Body], scope: Scope, receive: Receive) -> Body | None:
        """None if the client leaves first."""
        if not _JSON.match(dict(scope["headers"]).get(b"content-type", b"")):
            raise not_an_object()
        data = await _read(receive)
        if data is None:
            return None
        if sum(map(len, data)) <= _INLINE_BYTES:
            return kind.read(read_object(data))
        async with self._parsing:
            return await in_turn(lambda: kind.read(read_object(data)))


async def _read(receive: Receive) -> list[bytes] | None:
    parts = [b""]
    while (message := await receive())["type"] == "http.request":
        # A list of tiny parts would take many times their bytes.
        start = parts.pop() if len(parts[-1]) < _SMALL_PART else b""
        parts.append(start + message.get("body", b""))
        if not message.get("more_body"):
            return parts
    return None
