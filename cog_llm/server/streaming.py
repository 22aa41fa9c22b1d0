"""Sends JSON and server-sent events, and stops the work as soon as the client has left."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from ..system.fast_json import ascii_dumps, dumps
from .bodies import Object
from .error_responses import coded, error_body

KEEP_ALIVE_SECONDS = 15.0
_SEND_BYTES = 1 << 16
_SLICES = 1024  # of a list, so that each of a request's choices has its own


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return dumps(content)


class LargeJson(StreamingResponse):
    """A JSON object that may be hundreds of MiB, and is therefore written and sent in pieces.

    One call to orjson would hold the event loop, and reserve many times the output in memory.
    """

    media_type = "application/json"

    def __init__(self, content: Object) -> None:
        super().__init__(self._gathered(content))

    @staticmethod
    async def _gathered(content: Object) -> AsyncIterator[bytes]:
        data = b""
        for piece in _json_pieces(content):
            data += piece
            if len(data) > _SEND_BYTES:
                yield data
                data = b""
                await asyncio.sleep(0)
        yield data


def _json_pieces(content: Object) -> Iterator[bytes]:
    """Yield an object's JSON, with each of its lists in slices."""
    yield b"{"
    for place, (key, value) in enumerate(content.items()):
        yield b"%s%s:" % (b"," if place else b"", dumps(key))
        if not isinstance(value, list):
            yield dumps(value)
            continue
        step = len(value) // _SLICES or 1
        yield b"["
        for start in range(0, len(value), step):
            yield (b"," if start else b"") + dumps(value[start : start + step])[1:-1]
        yield b"]"
    yield b"}"


class EventStream(StreamingResponse):
    """Server-sent events in the form of OpenAI's chats: only data, and `[DONE]` at the end.

    The headers wait for the first event, so a failure up to then still gets its own status. A later
    one is sent as the last event.
    """

    media_type = "text/event-stream"
    last_frame = b"data: [DONE]\n\n"

    def __init__(self, events: AsyncGenerator[Object, None]) -> None:
        super().__init__([], headers={"cache-control": "no-cache", "x-accel-buffering": "no"})
        self._events = events

    def frame(self, event: Object) -> bytes:
        return b"data: %s\n\n" % ascii_dumps(event)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Starlette itself closes no generator, and under ASGI 2.4 sees a client leave only when it
        # next sends.
        async with cancel_on_disconnect(receive), aclosing(self._events):
            first = await anext(self._events)
            async with aclosing(self._frames(first, scope, send)) as self.body_iterator:
                await self.stream_response(send)

    async def _frames(self, first: Object, scope: Scope, send: Send) -> AsyncGenerator[bytes, None]:
        comments = asyncio.create_task(_keep_alive(send))
        try:
            yield self.frame(first)
            async for event in self._events:
                yield self.frame(event)
            last = self.last_frame
        except Exception as cause:  # noqa: BLE001 - the status has gone, so say it in an event
            last = self.frame(error_body(coded(cause), scope))
        finally:
            comments.cancel()
        yield last


class NamedEventStream(EventStream):
    """Server-sent events that are named by their `type`, and whose last says so itself."""

    last_frame = b""

    def frame(self, event: Object) -> bytes:
        name = event.get("type", "error").encode()
        return b"event: %s\ndata: %s\n\n" % (name, ascii_dumps(event))


async def _keep_alive(send: Send) -> None:
    """Send a comment now and then, or a proxy could take an engine's restart for a dead stream."""
    comment = {"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True}
    with suppress(OSError):  # the client has left
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            await send(comment)


@asynccontextmanager
async def cancel_on_disconnect(receive: Receive) -> AsyncIterator[None]:
    """Cancel the block and raise ClientDisconnect if the client leaves. Read the body first."""
    deadline = asyncio.timeout(None)

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with deadline:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if deadline.expired():
            raise ClientDisconnect from None
        raise
