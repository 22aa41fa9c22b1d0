"""Serving every HTTP dialect under uvicorn, from loading the model to draining its streams."""

import asyncio
import contextlib
import gc
import sys
from collections.abc import Iterator
from functools import partial
from socket import socket
from typing import Any, cast

import uvicorn

from ..config import Settings
from ..llm import LLM
from ..system.log import logger
from ..system.net import listen, url_of
from .anthropic.routes import Anthropic
from .app import build_app
from .connections import IDLE_SECONDS, BoundedConnection, connection_limit, sweep
from .lines import Outbox
from .openai.routes import OpenAi
from .page.routes import ChatPage
from .responses.routes import Responses
from .ruler import Ruler
from .tokens import Tokens

DIALECTS = (OpenAi, Responses, Anthropic, Tokens, Ruler, ChatPage)

# Streams that are cut off get this long to deliver their error.
_LAST_WORDS_SECONDS = 2
_OBJECTS_A_REQUEST = 150


class HttpServer(uvicorn.Server):
    def __init__(self, llm: LLM) -> None:
        connection = partial(BoundedConnection, connection_limit(llm.settings), Outbox())
        config = uvicorn.Config(
            build_app(llm, DIALECTS),
            lifespan="off",
            http=cast("Any", connection),
            proxy_headers=False,
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=IDLE_SECONDS,
        )
        super().__init__(config)

    async def serve(self, sockets: list[socket] | None = None) -> None:
        sweeping = asyncio.create_task(sweep(self.server_state.connections))
        try:
            await super().serve(sockets)
        finally:
            sweeping.cancel()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command line has them, and cancels `serve_http`


async def serve_http(settings: Settings, host: str, port: int) -> None:
    """Serve until cancelled, and then let running requests finish for a while."""
    llm = LLM(settings)
    server = HttpServer(llm)
    with listen(host, port) as listener:
        url = url_of(listener)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            await llm.start()
            gc.freeze()  # or each full collection walks all of transformers, while streams wait
            # A burst's objects are all still in use, so they alone must not start a collection.
            gc.set_threshold(20_000 + _OBJECTS_A_REQUEST * settings.max_concurrency)
            sys.setswitchinterval(0.0005)  # beside a busy thread, each send waits this long
            logger.info("Serving the OpenAI API at %s/v1", url)
            logger.info("Chat in a browser at %s/", url)
            await asyncio.shield(serving)
        finally:
            server.should_exit = True
            try:
                await asyncio.wait([serving], timeout=settings.drain_timeout)
            finally:
                await llm.close()
                await asyncio.wait([serving], timeout=_LAST_WORDS_SECONDS)
                serving.cancel()
