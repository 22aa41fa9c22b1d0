"""Finding out which protocol the server at a URL speaks."""

import contextlib
import re
from collections.abc import AsyncIterator

import httpx

from ..engines.keys import KEY_VARIABLE, read_key
from ..errors import NothingToLoad
from ..system.net import public_url
from ..system.transport import StreamingClient
from .targets import CogTarget, OpenAITarget, Target, TargetOptions, TritonTarget

_TARGETS: list[type[Target]] = [TritonTarget, CogTarget, OpenAITarget]
_ROUTE = re.compile(r"(/predictions|(/chat)?/completions|/v2(/models/.*)?)?/*$")


@contextlib.asynccontextmanager
async def connect(url: str, api: str, options: TargetOptions) -> AsyncIterator[Target]:
    """Give the target for a URL, which may end in a route. `api` is a target's name, or auto."""
    given = httpx.URL(url)
    root = _ROUTE.sub("", given.path, count=1)
    for kind in _TARGETS:
        if api not in ("auto", kind.name):
            continue
        path = root or ("/v1" if kind is OpenAITarget else "/")
        async with StreamingClient(given.copy_with(path=path), read_key(KEY_VARIABLE)) as client:
            target = kind(client, options)
            try:
                is_found = await target.discover()
            except httpx.HTTPError as error:
                raise NothingToLoad(
                    f"Nothing answers at {public_url(url)} ({type(error).__name__}). Start the "
                    "server, or correct the URL."
                ) from None
            # Some OpenAI-style servers list no models.
            if is_found or (api == kind.name and kind is not TritonTarget):
                yield target
                return
    wanted = "Cog, OpenAI or Triton" if api == "auto" else api
    raise NothingToLoad(
        f"The server at {public_url(url)} does not answer as {wanted} would. Correct the URL, or "
        "give --api."
    )
