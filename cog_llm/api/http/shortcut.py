"""A way past FastAPI for a valid POST, since its layers cost as much as planning the request.

Any other request, and any whose body is not right, goes to FastAPI, which finds the words for it.
"""

import inspect
import json
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI
from fastapi.routing import APIRoute
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ...errors import CogLLMError
from .bodies import Body

_JSON = (b"content-type", b"application/json")


class Shortcut:
    def __init__(self, app: FastAPI, refuse: Callable[[Exception, str], Response]) -> None:
        self._app, self._refuse = app, refuse
        self._routes: dict[tuple[str, str], tuple[APIRoute, type[Body]]] = {}
        for route in [route for route in app.routes if isinstance(route, APIRoute)]:
            kinds = [p.annotation for p in inspect.signature(route.endpoint).parameters.values()]
            if len(kinds) == 1 and isinstance(kinds[0], type) and issubclass(kinds[0], Body):
                self._routes |= {(m, route.path): (route, kinds[0]) for m in route.methods or ()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, kind = self._routes.get((scope["method"], scope["path"]), (None, Body))
        if route is None or _JSON not in scope["headers"]:
            return await self._app(scope, receive, send)
        scope["route"] = route
        try:
            if (data := await _read(receive)) is None:
                return await Response(status_code=499)(scope, receive, send)
            if (body := _parse(kind, data)) is not None:
                return await (await route.endpoint(body))(scope, receive, send)  # type: ignore[no-any-return]
        except Exception as cause:  # noqa: BLE001 - a stream says its own failures in an event
            return await self._refuse(cause, scope["path"])(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": data}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)


async def _read(receive: Receive) -> bytes | None:
    """None if the client leaves first."""
    parts = []
    while (message := await receive())["type"] == "http.request":
        parts.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(parts)
    return None


def _parse(kind: type[Body], data: bytes) -> Any:
    try:
        return kind.model_validate(json.loads(data))
    except (ValueError, RecursionError, CogLLMError):
        return None
