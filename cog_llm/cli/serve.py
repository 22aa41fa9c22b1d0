"""Serve the model over HTTP."""

import argparse
import asyncio

from ..config import Settings
from ..net import LOOPBACK


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--api", choices=["cog"], required=True, help="the protocol to speak")
    parser.add_argument("--host", default=LOOPBACK, help=f"default: {LOOPBACK}")
    parser.add_argument("--port", type=int, default=5000, help="default: 5000")


async def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from ..api.cog_server import serve_cog

    try:
        await serve_cog(settings, arguments.host, arguments.port)
    except asyncio.CancelledError:
        return 0  # a signal is how a server is meant to end
    return 0
