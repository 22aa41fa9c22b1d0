"""JSON through orjson, and through the standard library for what orjson does not take."""

import json
import re
from collections.abc import Iterator
from typing import Any

import orjson

_ITEMS = 128  # of a list, in one piece
_SHORT_BYTES = 1024  # as a chunk is, whose few words are escaped sooner than all is written again
_NOT_ASCII = re.compile(r"[^\0-\x7f]+")
_encode = json.JSONEncoder(separators=(",", ":")).encode


def loads(text: str | bytes) -> Any:
    """For an engine's chunks, where a huge integer may become a float. NaN and Infinity pass."""
    try:
        return orjson.loads(text)
    except ValueError:
        return json.loads(text)


def dumps(content: Any) -> bytes:
    try:
        return orjson.dumps(content, option=orjson.OPT_NON_STR_KEYS)
    except TypeError:  # a huge integer, or half of a surrogate pair
        return _encode(content).encode()


def ascii_dumps(content: Any) -> bytes:
    """So that no client can mistake a character of the text for the end of a line."""
    try:
        data = orjson.dumps(content)  # sooner than with an option
    except TypeError:
        data = dumps(content)
    if data.isascii():
        return data
    if len(data) > _SHORT_BYTES:
        return _encode(content).encode()
    return _NOT_ASCII.sub(lambda run: _encode(run[0])[1:-1], data.decode()).encode()


class Bulky(dict[str, Any]):
    """Content that may be too much to write in one call, during which no other thread runs."""

    def pieces(self) -> Iterator[bytes]:
        return _pieces(self)


def _pieces(content: Any) -> Iterator[bytes]:
    if isinstance(content, dict) and content:
        for place, (key, value) in enumerate(content.items()):
            yield b"%s%s:" % (b"," if place else b"{", ascii_dumps(key))
            yield from _pieces(value)
        yield b"}"
    elif isinstance(content, list) and content and isinstance(content[0], Bulky):
        for place, item in enumerate(content):
            yield b"," if place else b"["
            yield from _pieces(item)
        yield b"]"
    elif isinstance(content, list) and content:
        for start in range(0, len(content), _ITEMS):
            yield (b"," if start else b"[") + ascii_dumps(content[start : start + _ITEMS])[1:-1]
        yield b"]"
    else:
        yield ascii_dumps(content)
