"""JSON through orjson, and through the standard library for what orjson does not take."""

import json
from typing import Any

import orjson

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
    return data if (data := dumps(content)).isascii() else _encode(content).encode()
