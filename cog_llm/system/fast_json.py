"""JSON through orjson, and through the standard library for what orjson does not take."""

import json
import re
from typing import Any

import orjson

_NOT_ASCII = re.compile(r"[^\0-\x7f]+")
_encode = json.JSONEncoder(separators=(",", ":")).encode


def loads(text: str | bytes) -> Any:
    """Parse an engine's JSON. NaN and Infinity pass, and a huge integer may become a float."""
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
    """Write JSON in ASCII, so that no client can mistake a character for the end of a line."""
    data = dumps(content)
    if data.isascii():
        return data
    return _NOT_ASCII.sub(lambda run: _encode(run[0])[1:-1], data.decode()).encode()
