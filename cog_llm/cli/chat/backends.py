"""Who answers: a model in this process, or a server. Both stream a chat completion's chunks."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import httpx

from ...config import Settings
from ...errors import (
    CogLLMError,
    EngineStopped,
    ModelNotFound,
    NoChatServer,
    RemoteStreamBroken,
    RequestRefused,
    Unauthorized,
    brief,
    find_error,
    suggest,
)
from ...system.log import logger, warn_once
from ...system.net import is_loopback, public_url
from ...system.sse import receive_sse
from ...system.transport import StreamingClient
from .keyboard import Keyboard
from .screen import printable

Object = dict[str, Any]

_PATIENCE_SECONDS = 30
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class ChatBackend:
    name: str
    stream: Callable[[Object], AsyncGenerator[Object, None]]


@asynccontextmanager
async def start(settings: Settings) -> AsyncIterator[ChatBackend]:
    from ...llm import LLM
    from ...server.openai.bodies import ChatBody
    from ...server.openai.service import model_name, prepare

    async def stream(request: Object) -> AsyncGenerator[Object, None]:
        body = ChatBody.read(request)
        async with aclosing((await prepare(llm, body)).chunks(body.stream_options)) as batches:
            async for batch in batches:
                for chunk in batch:
                    yield chunk

    async with LLM(replace(settings, reasoning_format="separate")) as llm:
        yield ChatBackend(model_name(llm), stream)


@asynccontextmanager
async def connect(
    url: str, model: str | None, key: str | None, keyboard: Keyboard
) -> AsyncIterator[ChatBackend]:
    given = httpx.URL(url)
    path = given.path.rstrip("/").removesuffix("/chat/completions")
    address = given.copy_with(path=path if re.search(r"/v\d", path) else f"{path}/v1")
    async with StreamingClient(address) as client:
        server = _ChatServer(client, public_url(str(address)), key)
        names = await server.wait_for_models(keyboard)
        if model is not None and model not in names:
            hint = printable(suggest(model, names))
            raise ModelNotFound(f"The server has no model {brief(model)}. {hint}")
        name = model or names[0]
        yield ChatBackend(name, lambda request: server.stream(request | {"model": name}))


class _ChatServer:
    def __init__(self, client: httpx.AsyncClient, url: str, key: str | None) -> None:
        self._client = client
        self._url = url
        self._key = key

    async def wait_for_models(self, keyboard: Keyboard) -> list[str]:
        while True:
            try:
                return await self._models()
            except EngineStopped:
                warn_once("Waiting for the server to load its model.")
                await asyncio.sleep(_POLL_SECONDS)
            except Unauthorized:
                if self._key and keyboard.is_interactive:
                    logger.warning("The server did not accept that key.")
                self._key = await keyboard.secret("API key: ")
                if not self._key:
                    raise

    async def _models(self) -> list[str]:
        with self._reaching():
            response = await self._client.get(
                "models", headers=self._headers(), timeout=_PATIENCE_SECONDS
            )
        if not (response.is_success or response.status_code == 404):
            raise _refusal(response)
        try:
            first, *others = [str(card["id"]) for card in response.json()["data"]]
        except (ValueError, LookupError, TypeError):
            raise NoChatServer(
                f"{self._url} lists no models. Give the URL that `cog-llm serve` logs."
            ) from None
        return [first, *others]

    async def stream(self, request: Object) -> AsyncGenerator[Object, None]:
        headers = self._headers() | {b"content-type": b"application/json"}
        content = json.dumps(request)  # in ASCII, so that the server judges text that is not UTF-8
        with self._reaching():
            async with self._client.stream(
                "POST", "chat/completions", content=content, headers=headers
            ) as response:
                if not response.is_success:
                    await response.aread()
                    raise _refusal(response)
                try:
                    async for event in receive_sse(response):
                        if event.data == "[DONE]":
                            return
                        if "error" in (chunk := dict(event.json())):
                            raise _reported(chunk["error"])
                        yield chunk
                except (httpx.HTTPError, ValueError, TypeError) as error:
                    logger.debug("The stream failed: %r", error)
        raise RemoteStreamBroken("The server's stream broke before the reply ended.")

    def _headers(self) -> dict[bytes, bytes]:
        if not self._key:
            return {}
        if self._client.base_url.scheme == "http" and not is_loopback(self._client.base_url.host):
            warn_once("The URL is not https, so the key travels unencrypted.")
        return {b"authorization": b"Bearer " + self._key.encode(errors="surrogateescape")}

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:  # its message may quote the key
            raise NoChatServer(
                f"Nothing answers at {self._url} ({type(error).__name__}). Start it with "
                "`cog-llm serve`, or correct the URL."
            ) from None


def _refusal(response: httpx.Response) -> CogLLMError:
    if response.status_code == 401:
        return Unauthorized("The server needs its API key. Set COG_LLM_API_KEY to it.")
    try:
        return _reported(response.json()["error"])
    except (ValueError, LookupError, TypeError):
        return NoChatServer(f"The server answered with HTTP {response.status_code}.")


def _reported(error: object) -> CogLLMError:
    message = printable(str(error.get("message") if isinstance(error, dict) else error))
    return find_error(message) or RequestRefused(f"The server says: {message}")
