"""Sending JSON and events, and stopping the work as soon as the client has left."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ..system.fast_json import Bulky, ascii_dumps
from .dialect import Dialect
from .failures import coded
from .lines import LINE, ClientLine

_HOLE = secrets.token_hex()  # which no caller can put in a model's name
_SEND_BYTES = 1 << 16
_JSON_HEADERS = [(b"content-type", b"application/json")]
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

Stencil = Callable[[Callable[[str], list[Any]]], Callable[[str], bool]]  # as `Deferred` has


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return ascii_dumps(content)


class Deferred(Response):
    """A response whose content is made while the connection is watched.

    `make` returns JSON content, or a generator of lists of events. Nothing is sent before the
    first, so a failure up to then still gets its own status.
    """

    _line: ClientLine

    def __init__(self, make: Callable[[], Awaitable[Any]], dialect: Dialect) -> None:
        self._make = make
        self._dialect = dialect
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._line = line = scope[LINE]
        try:
            async with asyncio.timeout(None) as patience:
                line.watch(lambda: patience.reschedule(0))
                try:
                    await self._respond(scope, receive, send)
                finally:
                    line.watch(None)
        except TimeoutError:
            if not patience.expired():
                raise
            if not self._has_begun:
                await Response(status_code=499)(scope, receive, send)  # only the metrics see it

    def stencil(self, events_with: Callable[[str], list[Any]]) -> Callable[[str], bool]:
        """Frames them once. The result sends them with any text, after all that were yielded.

        It returns False if it cannot do so now, and they must then be yielded too.
        """
        frames = b"".join(map(self._dialect.frame, events_with(_HOLE)))
        parts = frames.split(ascii_dumps(_HOLE))
        insert = self._line.insert
        return lambda text: len(parts) > 1 and insert(ascii_dumps(text).join(parts))

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        making = self._make()
        del self._make  # it may refer to this response, and the cycle would keep the body alive
        content = await making
        if isinstance(content, Bulky):
            await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
            self._has_begun = True
            await _send_pieces(send, content.pieces())
            await _send_body(send, b"", more=False)
            return
        if not isinstance(content, AsyncGenerator):
            await Json(content)(scope, receive, send)
            return
        async with aclosing(content):
            first = await anext(content)
            await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
            self._has_begun = self._line.is_between_events = True
            try:
                await self._send_events(send, first)
                self._line.flush()
                async for events in content:
                    await self._send_events(send, events)
                error = None
            except Exception as cause:  # noqa: BLE001 - the status has gone, so say it in an event
                error = coded(cause)
            finally:
                self._line.is_between_events = False
        await _send_body(send, self._dialect.last_frame(error), more=False)

    def _send_events(self, send: Send, events: list[Any]) -> Awaitable[None]:
        if type(events[0]) is Bulky:
            return self._send_bulky_events(send, events)
        return _send_body(send, b"".join(map(self._dialect.frame, events)))

    async def _send_bulky_events(self, send: Send, events: list[Bulky]) -> None:
        self._line.is_between_events = False  # a comment must not fall inside an event
        for event in events:
            head = self._dialect.frame_head(event)
            await _send_pieces(send, itertools.chain([head], event.pieces(), [b"\n\n"]))
        self._line.is_between_events = True


async def _send_pieces(send: Send, pieces: Iterable[bytes]) -> None:
    gathered = bytearray()
    for piece in pieces:
        gathered += piece
        if len(gathered) > _SEND_BYTES:
            await _send_body(send, bytes(gathered))
            gathered.clear()
            await asyncio.sleep(0)
    await _send_body(send, bytes(gathered))


def _send_body(send: Send, body: bytes, *, more: bool = True) -> Awaitable[None]:
    return send({"type": "http.response.body", "body": body, "more_body": more})
