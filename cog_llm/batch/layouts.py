"""How results lie in the output file: the interface, and JSON lines."""

import codecs
import contextlib
import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import IO, Self

from .reading.records import Object

_START = b'{"id": '
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
# JSON allows these bare, but many readers would end the line there.
_LINE_BREAKS = {char: f"\\u{ord(char):04x}" for char in "\x85\u2028\u2029"}


@dataclass(frozen=True, slots=True)
class Outcome:
    """What is written for a row, whether it succeeded or failed."""

    results: Object
    carried: Object = field(default_factory=dict)  # from the input, under names that results lack


class Layout(ABC):
    """An entry is the bytes of one row or header. A layout never changes."""

    @property
    def header(self) -> bytes:
        return b""

    def under(self, entry: bytes) -> Self | None:
        """The layout of the rows that follow, if the entry is a header."""
        return None

    def widened(self, outcome: Outcome) -> Self:
        """A layout that has room for the outcome."""
        return self

    def take(self, file: IO[bytes]) -> bytes:
        """The next entry."""
        return file.readline()

    @abstractmethod
    def encode(self, outcome: Outcome) -> bytes: ...

    @abstractmethod
    def parse(self, entry: bytes) -> Object | None:
        """The entry in the form of a JSON line, if it is a whole one of ours."""

    @abstractmethod
    def is_torn(self, entry: bytes) -> bool:
        """Whether it is the start of an entry, which a killed run left at the end of the file."""

    @abstractmethod
    def moved(self, entry: bytes, old: Self) -> bytes:
        """An entry of the old layout, in this one."""


@dataclass(frozen=True, slots=True)
class JsonLines(Layout):
    def encode(self, outcome: Outcome) -> bytes:
        text = _encode(outcome.results | outcome.carried)
        if not text.isascii():
            for char, escape in _LINE_BREAKS.items():
                text = text.replace(char, escape)
        # A lone surrogate comes out as its JSON escape.
        return f"{text}\n".encode(errors="backslashreplace")

    def parse(self, entry: bytes) -> Object | None:
        try:
            content = json.loads(entry)
        except (ValueError, RecursionError):
            return None
        if not (isinstance(content, dict) and "id" in content):
            return None
        shapes = ({"output", "finish_reason", "usage"}, {"custom_id", "response"}, {"error"})
        is_ours = any(all(content.get(key) is not None for key in shape) for shape in shapes)
        return content if is_ours else None

    def is_torn(self, entry: bytes) -> bool:
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(entry)
            return False  # whole, so another program's
        return not entry.endswith(b"\n") and begins_like(entry, _START)

    def moved(self, entry: bytes, old: Self) -> bytes:
        return entry.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n") + b"\n"


def begins_like(entry: bytes, start: bytes) -> bool:
    # After a power cut, a file can end in zeros.
    return start.startswith(entry.rstrip(b"\0")[: len(start)])


def cut_replies(results: Object) -> int:
    """How many of a row's replies ran out of tokens. The results may have been edited by hand."""
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        if "output" not in results:
            if "choices" not in (body := results["response"]["body"]):  # of /v1/responses
                return int(body["status"] == "incomplete")
            return sum(choice["finish_reason"] == "length" for choice in body["choices"])
        return int(results.get("finish_reasons", [results["finish_reason"]]).count("length"))
    return 0
