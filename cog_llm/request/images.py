"""Reading and checking the images of a request.

An engine gets only data URLs that were checked here, so that a caller cannot make it open a file
or a connection.
"""

import asyncio
import base64
import fnmatch
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InvalidImage, LimitExceeded, brief
from ..limits import MAX_IMAGE_BYTES
from ..system.net import public_url

if TYPE_CHECKING:
    import httpx

Message = dict[str, Any]

_FORMATS = {
    "png": rb"\x89PNG\r\n\x1a\n",
    "jpeg": rb"\xff\xd8\xff",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF....WEBP",
}
_FETCH_SECONDS = 20


def image_part(image: object) -> dict[str, Any]:
    """Make a message's content part of the `image` input.

    Only a program can give bytes or a path. Text is a URL, and never a file's name.
    """
    path = image
    if isinstance(path, Path):
        try:
            with path.open("rb") as file:
                image = file.read(MAX_IMAGE_BYTES + 1)
        except OSError as error:
            raise InvalidImage(f"Cannot read {path}: {error.strerror}.", "image") from None
    if isinstance(image, bytes):
        image = _data_url(image)
    if not (isinstance(image, str) and re.match(r"data:|https?://", image, re.I)):
        raise InvalidImage(
            "An image must be an upload or a URL such as data:image/png;base64,..., and cannot "
            "name a file.",
            "image",
        )
    return {"type": "image_url", "image_url": {"url": image}}


def images_in(messages: Sequence[Message] | None) -> Iterator[dict[str, str]]:
    """Yield the `image_url` object of every image in the messages."""
    for message in messages or ():
        if not isinstance(message["content"], str):
            yield from (part["image_url"] for part in message["content"] if "image_url" in part)


async def load_images(messages: Sequence[Message], hosts: Sequence[str]) -> None:
    """Put a checked data URL in the place of each image's URL."""
    for image in images_in(messages):
        if image["url"][:5].lower() == "data:":
            image["url"] = await asyncio.to_thread(_checked_data_url, image["url"])
        else:
            data = await _fetch(image["url"], hosts)
            image["url"] = await asyncio.to_thread(_data_url, data)


def _checked_data_url(url: str) -> str:
    """Decode a data URL and write it again, with the media type that its bytes have."""
    head, _, encoded = url.partition(",")
    _check_size(len(encoded.rstrip("=")) * 3 // 4)
    try:
        if head.lower().endswith(";base64"):
            return _data_url(base64.b64decode("".join(encoded.split()), validate=True))
    except ValueError:
        pass
    raise InvalidImage("An image's data URL must be whole, and in base64.", "image")


def _data_url(data: bytes) -> str:
    _check_size(len(data))
    for name, start in _FORMATS.items():
        if re.match(start, data, re.DOTALL):
            return f"data:image/{name};base64,{base64.b64encode(data).decode()}"
    raise InvalidImage("The image is not PNG, JPEG, GIF or WebP. Convert it.", "image")


def _check_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise LimitExceeded(f"An image is over {MAX_IMAGE_BYTES >> 20} MiB. Shrink it.", "image")


async def _fetch(url: str, hosts: Sequence[str]) -> bytes:
    """Download an image from one of the allowed hosts."""
    import httpx

    async def check_host(request: "httpx.Request") -> None:  # of each redirect too
        if not any(fnmatch.fnmatchcase(request.url.host, host.lower()) for host in hosts):
            raise InvalidImage(
                f"This server does not fetch images from {brief(request.url.host)}. Send a data "
                "URL, or have the host added to image_hosts.",
                "image",
            )

    data = bytearray()
    try:
        client = await asyncio.to_thread(  # loading the certificates takes a while
            httpx.AsyncClient,
            follow_redirects=True,
            max_redirects=5,
            timeout=None,
            headers={"accept-encoding": "identity"},
            event_hooks={"request": [check_host]},
        )
        async with asyncio.timeout(_FETCH_SECONDS), client, client.stream("GET", url) as response:
            problem = f"HTTP {response.status_code}"
            if response.is_success:
                async for chunk in response.aiter_raw():
                    data += chunk
                    _check_size(len(data))
                return bytes(data)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, TimeoutError) as error:
        problem = type(error).__name__
    raise InvalidImage(f"Cannot fetch {brief(public_url(url), 200)} ({problem}).", "image")
