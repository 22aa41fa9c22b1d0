"""What answers in a chat: a model that this process starts, or a running server."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace

import httpx

from ...config import Settings
from ...errors import (
    EngineStopped,
    ModelNotFound,
    NoChatServer,
    RequestRefused,
    Unauthorized,
    brief,
    find_error,
    suggest,
)
from ...system.log import logger, warn_once
from ...system.net import is_loopback, public_url
from ...system.openai_client import Delta, Object, OpenAIClient, ServerError
from ...system.transport import StreamingClient
from .keyboard import Keyboard
from .screen import printable

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class ChatBackend:
    """A model's name, and the function that streams its reply to a chat completion's body."""

    name: str
    stream: Callable[[Object], AsyncGenerator[Delta, None]]


@asynccontextmanager
async def start(settings: Settings) -> AsyncIterator[ChatBackend]:
    """Start the model, and answer as its server would, without HTTP."""
    from ...llm import LLM
    from ...server.openai.bodies import ChatBody
    from ...server.openai.service import model_name, prepare

    async def stream(request: Object) -> AsyncGenerator[Delta, None]:
        body = ChatBody.read(request)
        reply = await prepare(llm, body)
        async with aclosing(reply.stream(body.stream_options)) as chunks:
            async for chunk in chunks:
                yield Delta.from_chunk(chunk)

    async with LLM(replace(settings, reasoning_format="separate")) as llm:
        yield ChatBackend(model_name(llm), stream)


@asynccontextmanager
async def connect(
    url: str, model: str | None, key: str | None, keyboard: Keyboard
) -> AsyncIterator[ChatBackend]:
    """Connect to a server, and choose `model` or else the first that it lists."""
    given = httpx.URL(url)
    path = given.path.rstrip("/").removesuffix("/chat/completions")
    address = given.copy_with(path=path if re.search(r"/v\d", path) else f"{path}/v1")

    async def stream(request: Object) -> AsyncGenerator[Delta, None]:
        deltas = client.stream("chat/completions", request | {"model": name})
        with _coded_errors(address):
            async with aclosing(deltas):
                async for delta in deltas:
                    yield delta

    async with StreamingClient(address) as http:
        client = OpenAIClient(http, key)
        names = await _wait_for_models(client, address, keyboard)
        if model is not None and model not in names:
            hint = printable(suggest(model, names))
            raise ModelNotFound(f"The server has no model {brief(model)}. {hint}")
        name = model or names[0]
        yield ChatBackend(name, stream)


async def _wait_for_models(
    client: OpenAIClient, address: httpx.URL, keyboard: Keyboard
) -> list[str]:
    """Return the models' names, after waiting for the server to load and asking for its key."""
    while True:
        if client.key and address.scheme == "http" and not is_loopback(address.host):
            warn_once("The URL is not https, so the key travels unencrypted.")
        try:
            return await _model_names(client, address)
        except EngineStopped:
            warn_once("Waiting for the server to load its model.")
            await asyncio.sleep(_POLL_SECONDS)
        except Unauthorized:
            if client.key and keyboard.is_interactive:
                logger.warning("The server did not accept that key.")
            client.key = await keyboard.secret("API key: ")
            if not client.key:
                raise


async def _model_names(client: OpenAIClient, address: httpx.URL) -> list[str]:
    with _coded_errors(address):
        try:
            cards = await client.list_models()
        except ServerError as error:
            if error.status != 404:
                raise
            cards = None
    if not cards:
        raise NoChatServer(
            f"{public_url(str(address))} lists no models. Give the URL that `cog-llm serve` logs."
        )
    return [str(card["id"]) for card in cards]


@contextmanager
def _coded_errors(address: httpx.URL) -> Iterator[None]:
    """Turn the client's failures into ours. An error that has one of our codes keeps it."""
    try:
        yield
    except httpx.HTTPError as error:  # its message may quote the key
        raise NoChatServer(
            f"Nothing answers at {public_url(str(address))} ({type(error).__name__}). Start it "
            "with `cog-llm serve`, or correct the URL."
        ) from None
    except ServerError as error:
        if error.status == 401:
            raise Unauthorized("The server needs its API key. Set COG_LLM_API_KEY to it.") from None
        if error.message is None:
            raise NoChatServer(f"The server answered with HTTP {error.status}.") from None
        message = printable(error.message)
        raise find_error(message) or RequestRefused(f"The server says: {message}") from None
