"""Reads a request's JSON within the limits, and without holding up the event loop.

A body is refused before it is parsed if it would take far more memory than its bytes.
"""

import asyncio
import codecs
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from starlette.requests import Request

from ..errors import InvalidArgument, LimitExceeded
from ..limits import MAX_BODY_BYTES, MAX_BODY_VALUES, MAX_VALUES, check_limit
from ..system.tasks import in_turn
from .bodies import Body

# Any web page may send other types here without its browser asking us first.
_JSON_TYPE = re.compile(r"application/([\w.+-]*\+)?json\s*(;|$)", re.I)
_INLINE_BYTES = 1 << 16
_PIECE = 1 << 18
# The parser lets other threads run only when it calls a function of ours.
_YIELDING = json.JSONDecoder(
    parse_int=lambda digits: int(digits),
    parse_float=lambda digits: float(digits),
    object_hook=lambda found: found,
)


async def read_body(request: Request, body_class: type[Body], one_at_a_time: asyncio.Lock) -> Body:
    """Receive, parse and validate a request's body. A large one is parsed in a thread."""
    _check_size(int(request.headers.get("content-length", 0)))
    if not _JSON_TYPE.match(request.headers.get("content-type", "")):
        raise _not_an_object()
    data = bytearray()
    async for part in request.stream():
        data += part
        _check_size(len(data))
    if len(data) <= _INLINE_BYTES:
        return body_class.read(parse_object(data))
    # Parsed, a body takes ten times its bytes, so each goes on before the next is parsed.
    async with one_at_a_time:
        return await in_turn(lambda: body_class.read(parse_object(data)))


def parse_object(data: bytearray) -> dict[str, Any]:
    try:
        if len(data) <= _PIECE:
            found = json.loads(data)
        else:
            _check_counts(_decode(data))
            found = _YIELDING.decode("".join(_decode(data)))
    except json.JSONDecodeError:
        raise _not_an_object() from None
    except (ValueError, RecursionError):
        raise InvalidArgument(
            "The body cannot be read. Send JSON in UTF-8, without deep nesting or huge numbers."
        ) from None
    if not isinstance(found, dict):
        raise _not_an_object()
    return found


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise _too_large()


def _too_large() -> LimitExceeded:
    error = LimitExceeded(f"The body is over {MAX_BODY_BYTES:,} bytes. Send less at once.")
    error.status = 413
    return error


def _not_an_object() -> InvalidArgument:
    return InvalidArgument(
        "The body must be a JSON object, sent with `Content-Type: application/json`."
    )


def _decode(data: bytearray) -> Iterator[str]:
    """Yield the text in pieces, between which other threads can run."""
    pieces = (bytes(data[start : start + _PIECE]) for start in range(0, len(data), _PIECE))
    return codecs.iterdecode(pieces, json.detect_encoding(data), "surrogatepass")


def _check_counts(pieces: Iterable[str]) -> None:
    values = 0
    containers = 0
    for strings, rest in _outside_strings(pieces):
        values += rest.count(",")
        containers += rest.count("[") + rest.count("{") + strings // 2  # most strings are keys
        check_limit("body", values, MAX_BODY_VALUES, "values or more")
        check_limit("body", containers, MAX_VALUES, "lists, objects and pairs of texts")


def _outside_strings(pieces: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yield, for each piece of JSON, how many strings begin in it, and all that is not in them."""
    is_inside = False
    backslash = ""  # that ended the piece before
    for text in pieces:
        piece = (backslash + text).replace("\\\\", "")
        backslash = "\\" if piece.endswith("\\") else ""
        parts = piece.replace('\\"', "").split('"')
        # The parts between quotes are outside and inside strings by turns.
        outside = parts[1::2] if is_inside else parts[::2]
        strings = parts[2::2] if is_inside else parts[1::2]
        yield len(strings), "".join(outside)
        if len(parts) % 2 == 0:
            is_inside = not is_inside
