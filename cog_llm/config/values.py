"""Readers for a setting's value, which comes as text from a flag, a variable or a file.

Each returns the value, or raises ValueError with the words that follow the setting's name.
"""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import InvalidArgument, brief, suggest
from ..limits import text_size
from ..request.options import DEFAULTABLE, SAMPLES, TYPES
from ..request.values import CHOICES, Range, check_stops, split_stops
from ..text.formats.known import NAMES as FORMAT_NAMES
from ..text.templates import parse_template
from .files import parse_yaml, read_text

Reader = Callable[[Any], Any]

_JSON_SCALAR = r"true|false|-?(0|[1-9][0-9]{0,18})(\.[0-9]+)?(e[+-]?[0-9]{1,2})?"
_ORIGIN = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<host>(\*\.)?[a-z0-9_.-]+|\[[0-9a-f:]+\])"
    r"(:(?P<port>[1-9][0-9]{0,4}|\*))?/?"
)
_DOMAIN = re.compile(r"([\w-]+\.)+(?!(local|localhost|internal|svc|lan)\b)[a-z]+([/?]|$)", re.I)
_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")


def text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        raise ValueError(
            f"must be text, not {brief(value)}. In YAML, put quotes around text that starts with "
            "a brace or bracket, or that has a colon in it"
        )
    text_size("it", value)
    return value


def name(value: Any) -> str:
    """Read text that names a thing, without the space around it."""
    result = text(value).strip()
    if "\0" in result:
        raise ValueError("has a NUL character")
    return result


def names(value: Any) -> tuple[str, ...]:
    return tuple(filter(None, map(name, stops(value))))


def path(value: Any) -> Path:
    return Path(os.path.expanduser(name(value)))  # noqa: PTH111 - Path's raises on unknown users


def template(value: Any) -> str:
    parse_template(text(value))
    return text(value)


def url(value: Any) -> str:
    """Read an HTTP URL, and add the scheme if it has none."""
    import httpx

    address = name(value)
    if "://" not in address:  # a key must not go to a public host unencrypted
        address = f"{'https' if _DOMAIN.match(address) else 'http'}://{address}"
    try:
        parsed = httpx.URL(address)
        valid = parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 65536
    except httpx.InvalidURL:
        valid = False
    if not valid:
        raise ValueError("must be a URL such as http://127.0.0.1:8000")
    return address.rstrip("/")


def urls(value: Any) -> str:
    """Read one URL or several, and join them with spaces. A comma in a query is a part of it."""
    if not isinstance(value, list | tuple):
        joined = re.sub(r"^\[(.*[/.,].*)\]$", r"\1", name(value))  # a list, not an IPv6 address
        commas = r"[\s,]+(?=[\"']?https?://)" if "?" in joined else r"[\s,]+"
        value = [item.strip("\"'") for item in re.split(commas, joined.strip(" ,"))]
    found = [url(item).replace(" ", "%20") for item in value]
    if not found or len(set(found)) < len(found):
        raise ValueError("must name each server once")
    return " ".join(found)


def origins(value: Any) -> tuple[str, ...]:
    """Read origins as a browser spells them, with `*` for any subdomain, port or origin."""
    if isinstance(value, str):  # perhaps a list in brackets, with or without quotes
        value = re.findall(r"[^\s,\"']+", re.sub(r"^\[(.*)\]$", r"\1", value.strip()))
    return tuple(_origin(item) for item in names(value))


def _origin(given: str) -> str:
    if given == "*":
        return given
    if given.lower() == "null":
        raise ValueError("cannot hold null, which any site can send. Serve the page over HTTP")
    match = _ORIGIN.fullmatch(given.lower())
    if not match or int((match["port"] or "").strip("*") or 0) > 65535:
        raise ValueError(
            "must hold origins in ASCII and without a path, such as https://app.example.com or "
            f"http://localhost:5173, not {brief(given)}"
        )
    scheme, host, port = match.group("scheme", "host", "port")
    is_usual = port is None or (scheme, port) in (("http", "80"), ("https", "443"))
    return f"{scheme}://{host}" if is_usual else f"{scheme}://{host}:{port}"


def flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise ValueError(f"must be true or false, not {brief(value)}")
    return word in _TRUE


def choice(*options: str) -> Reader:
    def read(value: Any) -> str:
        word = name(value).lower()
        if word not in options:
            raise ValueError(f"cannot be {brief(value)}. {suggest(word, options)}")
        return word

    return read


def as_number(value: Any) -> Any:
    """Return the number that a text spells, or else the value as it is."""
    if isinstance(value, str):
        for kind in (int, float):
            try:
                return kind(value)
            except ValueError:
                continue
    return value


def typed(value: Any) -> Any:
    """Turn the texts that spell numbers and booleans into those, for a program that takes JSON."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [typed(item) for item in value]
    if isinstance(value, str) and re.fullmatch(_JSON_SCALAR, value.lower()):
        return json.loads(value.lower())
    return value


def number(kind: type[int] | type[float], low: float, high: float) -> Reader:
    return lambda value: Range(kind, low, high).check("it", as_number(value))


def stops(value: Any) -> tuple[str, ...]:
    """Read a list of texts, its JSON, or texts with commas between."""
    if isinstance(value, str):
        try:
            listed = json.loads(value)
        except ValueError:
            listed = None
        value = listed if _is_list_of_texts(listed) else split_stops(value)
    return check_stops("it", value)


def _is_list_of_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def token_ids(value: Any) -> Any:
    """Read a list of token ids, or ids with commas between."""
    if not isinstance(value, list | tuple):
        value = str(value).strip("[] ").split(",")
    return TYPES["stop_token_ids"].check("it", [as_number(item) for item in value])


def mapping(value: Any) -> dict[str, Any]:
    """Read names and values, or their YAML."""
    if isinstance(value, str):
        value = parse_yaml(value, "the value")
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise ValueError('must hold names and values, such as {"name": 1}')
    return dict(value)


def adapters(value: Any) -> dict[str, str]:
    """Read names, each with the place of its adapter."""
    given = mapping(value)
    found = {name(key): name(place or "") for key, place in given.items()}
    if not all([*found, *found.values()]) or len(found) < len(given):
        raise ValueError("must give each adapter a name of its own, such as {sql: ./sql-adapter}")
    return found


def response_template(value: Any) -> str | Path | dict[str, Any]:
    """Read a known format's name, a template in transformers' form, or the path of one."""
    if isinstance(value, dict) or name(value).startswith("{"):
        given = mapping(value)
        return dict(typed(given.get("response_template", given)))  # as in a tokenizer's config
    word = name(value)
    return word.lower() if word.lower() in FORMAT_NAMES else path(word)


def response_template_in(file: Path) -> Any:
    """Read a response template from a file of JSON or YAML."""
    if not os.path.isfile(file):  # noqa: PTH113 - Path's raises on a name that is too long
        advice = suggest(file.name, FORMAT_NAMES)
        raise ValueError(f"is neither a file nor a format: {brief(file.name)}. {advice}")
    content = read_text(file)
    try:
        return response_template(mapping(json.loads(content)))  # YAML would refuse JSON's tabs
    except (ValueError, RecursionError):
        return response_template(mapping(parse_yaml(content, str(file))))


def input_defaults(value: Any) -> dict[str, Any]:
    """Read defaults for a request's options, with the checks that a request gets."""
    given = mapping(value)
    for key in given.keys() - DEFAULTABLE.keys():
        raise ValueError(f"cannot set {brief(key)}. {suggest(key, DEFAULTABLE)}")
    return {
        key: DEFAULTABLE[key].check(key, as_number(item))
        for key, item in given.items()
        if item is not None
    }


def typed_input(name: str, text: str) -> Any:
    """Convert the text of a flag or a cell to the type of a request's option, or of `n`."""
    schema = TYPES.get(name, SAMPLES).schema
    kind = schema.get("type")
    is_texts = schema.get("items") == {"type": "string"}
    if kind in ("integer", "number"):
        return as_number(text)
    if kind not in ("boolean", "array", "object"):
        return text
    try:
        value = flag(text) if kind == "boolean" else json.loads(text)
    except (ValueError, RecursionError) as error:
        if is_texts:
            return _one_text(name, text)
        problem = error if kind == "boolean" else f"must be JSON, not {brief(text, 30)} ({error})"
        raise InvalidArgument(f"{name} {problem}.", name) from None
    if is_texts and not _is_list_of_texts(value):
        return _one_text(name, text)
    return [value] if kind == "array" and isinstance(value, dict | int) else value


def _one_text(name: str, text: str) -> list[str]:
    """Return a text as a list of one, unless it looks like several choices."""
    # In another notation than JSON they would be taken for one, which would be every reply.
    if TYPES[name] is CHOICES and re.search(r"[,;|\n]|^\s*\[", text):
        raise InvalidArgument(
            f'{name} must be a JSON list of texts, such as ["yes", "no"], not {brief(text)}.', name
        )
    return [text]
