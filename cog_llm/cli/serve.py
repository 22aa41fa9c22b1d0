"""Serve the model over HTTP."""

import argparse
import asyncio
import contextlib
from functools import partial

from ..config import Settings
from ..errors import InvalidConfig
from ..system.log import logger
from ..system.net import LOOPBACK, is_loopback
from .projects import open_project

_PORTS = {"openai": 8000, "cog": 5000}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--api",
        choices=_PORTS,
        default="openai",
        help="openai, which includes Anthropic's API and the chat page (default), or cog",
    )
    parser.add_argument(
        "--host", default=LOOPBACK, help=f"the address to listen on (default: {LOOPBACK})"
    )
    parser.add_argument(
        "--port", type=int, help="the port; 0 picks one (default: 8000, or 5000 for cog)"
    )


def new_event_loop() -> asyncio.AbstractEventLoop:
    """Return the loop on which the command line runs this command."""
    import uvloop

    return uvloop.new_event_loop()


async def run(arguments: argparse.Namespace, settings: Settings) -> int:
    if arguments.api == "cog":
        from ..cog.server import serve_cog

        for name in ("api_key", "cors_origins"):
            if getattr(settings, name):
                raise InvalidConfig(
                    f"Cog's server cannot check {name}. Remove it, or use --api openai."
                )
        serve = partial(serve_cog, project=open_project(arguments))
    else:
        from ..server.running import serve_http

        serve = partial(serve_http)
    if not (settings.api_key or is_loopback(arguments.host)):
        logger.warning(
            "Listening on %r without an API key: anyone who can reach it can use the model.",
            arguments.host,
        )
    if "*" in settings.cors_origins and not settings.api_key:
        logger.warning("cors_origins has * and there is no API key: any site can use the model.")
    port = _PORTS[arguments.api] if arguments.port is None else arguments.port
    with contextlib.suppress(asyncio.CancelledError):  # a signal is how a server is meant to end
        await serve(settings, arguments.host, port)
    return 0
