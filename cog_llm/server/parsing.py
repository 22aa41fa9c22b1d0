"""A body's JSON, refused before it is parsed if it would take far more room than its bytes."""

import codecs
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..errors import InvalidArgument
from ..limits import MAX_BODY_VALUES, MAX_VALUES, check_limit

_PIECE = 1 << 18
# The parser lets other threads run only when it calls a function of ours.
_YIELDING = json.JSONDecoder(
    parse_int=lambda digits: int(digits),
    parse_float=lambda digits: float(digits),
    object_hook=lambda found: found,
)


def not_an_object() -> InvalidArgument:
    return InvalidArgument(
        "The body must be a JSON object, sent with `Content-Type: application/json`."
    )


def read_object(parts: Sequence[bytes]) -> dict[str, Any]:
    """`parts` are the body as it arrived."""
    try:
        if sum(map(len, parts)) <= _PIECE:
            found = json.loads(b"".join(parts))
        else:
            _check_counts(_decoded(parts))
            found = _YIELDING.decode("".join(_decoded(parts)))
    except json.JSONDecodeError:
        raise not_an_object() from None
    except (ValueError, RecursionError):
        raise InvalidArgument(
            "The body cannot be read. Send JSON in UTF-8, without deep nesting or huge numbers."
        ) from None
    if not isinstance(found, dict):
        raise not_an_object()
    return found


def _decoded(parts: Sequence[bytes]) -> Iterator[str]:
    encoding = json.detect_encoding(b"".join(part[:4] for part in parts[:4]))
    decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
    for part in parts:
        yield from (decoder.decode(part[n : n + _PIECE]) for n in range(0, len(part), _PIECE))
    yield decoder.decode(b"", True)


def _check_counts(pieces: Iterable[str]) -> None:
    values = others = 0
    for strings, rest in _outside_strings(pieces):
        values += rest.count(",")
        others += rest.count("[") + rest.count("{") + strings // 2  # most are keys
        check_limit("body", values, MAX_BODY_VALUES, "values or more")
        check_limit("body", others, MAX_VALUES, "lists, objects and pairs of texts")


def _outside_strings(pieces: Iterable[str]) -> Iterator[tuple[int, str]]:
    """For each piece of the text, how many strings begin in it, and all that is not in them."""
    is_inside = False
    carried = ""
    for text in pieces:
        piece = (carried + text).replace("\\\\", "")
        carried = "\\" * piece.endswith("\\")
        parts = piece.replace('\\"', "").split('"')
        yield len(parts[not is_inside :: 2]) - is_inside, "".join(parts[is_inside::2])
        is_inside ^= len(parts) % 2 == 0
