"""Serving every HTTP dialect under uvicorn, from loading the model to draining its streams."""

import asyncio
import contextlib
import gc
from collections.abc import Iterator

import uvicorn

from ..config import Settings
from ..llm import LLM
from ..system.log import logger
from ..system.net import listen, url_of
from .http.app import build_app
from .openai.routes import OpenAi
from .ruler import Ruler

DIALECTS = (OpenAi, Ruler)

# Streams that are cut off get this long to deliver their error.
_LAST_WORDS_SECONDS = 2


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command line has them, and cancels `serve_http`


async def serve_http(settings: Settings, host: str, port: int) -> None:
    """Serve until cancelled, and then let running requests finish for a while."""
    llm = LLM(settings)
    config = uvicorn.Config(
        build_app(llm, DIALECTS),
        lifespan="off",
        http="httptools",
        proxy_headers=False,
        ws="none",
        log_config=None,
        access_log=False,
        # Longer than clients keep a connection, so that none is closed as it is being reused.
        timeout_keep_alive=75,
    )
    server = _Server(config)
    with listen(host, port) as socket:
        url = url_of(socket)
        serving = asyncio.create_task(server.serve([socket]))
        try:
            await llm.start()
            gc.freeze()  # or each full collection walks all of transformers, while streams wait
            gc.set_threshold(20_000)  # a burst's objects are nearly all still in use
            logger.info("Serving the OpenAI API at %s/v1", url)
            await asyncio.shield(serving)
        finally:
            server.should_exit = True
            try:
                await asyncio.wait([serving], timeout=settings.drain_timeout)
            finally:
                await llm.close()
                await asyncio.wait([serving], timeout=_LAST_WORDS_SECONDS)
                serving.cancel()
