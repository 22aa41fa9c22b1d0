"""Reading a value in JSON, Python's or Gemma's notation, and writing it as JSON meanwhile.

What is written is what `json.dumps` would give, however the model spaced or escaped it.
"""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from .cursor import SPACE, Broken, Cursor, Reading, Write, complete

_MAX_DEPTH = 64
_EXACT_DIGITS = 16  # a longer number may not survive being a float
_BARE = re.compile(r"[\w.$@+-]*")
_BARE_KEY = re.compile("[^:=,(){}\\[\\]\"'\n\ud800-\udfff]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip('"\\/bfnrt', '"\\/\b\f\n\r\t', strict=True))
_PYTHON_ESCAPES = _ESCAPES | {"'": "'", "\n": "", "a": "\a", "v": "\v", "0": "\0"}
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


class ValueReader:
    def __init__(
        self, cursor: Cursor, spell: Callable[[str], str], *, loose: bool = False, quote: str = ""
    ) -> None:
        """`loose` also takes Python's literals and bare keys. `quote` encloses unescaped text."""
        self._cursor = cursor
        self._spell = spell
        self._loose = loose
        self._quote = quote

    def value(self, write: Write, depth: int = 0) -> Reading[None]:
        cursor = self._cursor
        if depth > _MAX_DEPTH:
            raise Broken
        if (yield from cursor.take_next("{")):
            yield from self.members(write, "}", ":", lambda key: self.value(write, depth + 1))
        elif (yield from cursor.take("[")):
            yield from self._items(write, "]", depth)
        elif self._loose and (yield from cursor.take("(")):
            yield from self._items(write, ")", depth)
        elif quote := (yield from self._opening_quote()):
            write('"')
            yield from self._string(quote, lambda text: write(as_json(text)[1:-1]))
            write('"')
        else:
            write(self._scalar((yield from cursor.run(_BARE))))

    def parsed(self) -> Reading[Any]:
        parts: list[str] = []
        yield from self.value(parts.append)
        return json.loads("".join(parts))

    def members(
        self, write: Write, closer: str, assign: str, read: Callable[[str], Reading[None]]
    ) -> Reading[None]:
        """An object whose opening has been read. `read` reads and writes a key's value."""
        write("{")
        keys: set[str] = set()
        while (yield from self._has_more(closer, len(keys))):
            key = yield from self._key()
            if key in keys:
                raise Broken  # a client would keep only one of its values
            yield from self._cursor.expect(assign)
            write(f"{', ' if keys else ''}{as_json(key)}: ")
            keys.add(key)
            yield from read(key)
        write("}")

    def _items(self, write: Write, closer: str, depth: int) -> Reading[None]:
        write("[")
        count = 0
        while (yield from self._has_more(closer, count)):
            if count:
                write(", ")
            yield from self.value(write, depth + 1)
            count += 1
        write("]")

    def _has_more(self, closer: str, count: int) -> Reading[bool]:
        if (yield from self._cursor.take_next(closer)):
            return False
        if count:
            yield from self._cursor.expect(",")
            return not (self._loose and (yield from self._cursor.take_next(closer)))
        return True

    def _key(self) -> Reading[str]:
        yield from self._cursor.run(SPACE)
        quote = yield from self._opening_quote()
        if quote:
            parts: list[str] = []
            yield from self._string(quote, parts.append)
            return "".join(parts)
        if self._loose and (key := (yield from self._cursor.run(_BARE_KEY)).strip()):
            return key
        raise Broken

    def _opening_quote(self) -> Reading[str]:
        for quote in (self._quote, '"""', "'''", '"', "'") if self._loose else '"':
            if quote and (yield from self._cursor.take(quote)):
                return quote
        return ""

    def _string(self, quote: str, write: Write) -> Reading[None]:
        cursor = self._cursor
        plain = re.compile(f"[^\\\\{re.escape(quote[0])}]*")
        while True:
            yield from cursor.stream(plain, lambda text: write(self._spell(text)))
            if (yield from cursor.take(quote)):
                return
            char = yield from cursor.next()
            is_escape = char == "\\" and quote != self._quote
            write((yield from self._escaped()) if is_escape else char)

    def _escaped(self) -> Reading[str]:
        char = yield from self._cursor.next()
        if char in (escapes := _PYTHON_ESCAPES if self._loose else _ESCAPES):
            return escapes[char]
        if char == "u" or (self._loose and char in _HEX_DIGITS):
            code = yield from self._hex(_HEX_DIGITS[char])
            if 0xD800 <= code < 0xDC00 and (yield from self._cursor.take("\\u")):
                low = (yield from self._hex(4)) - 0xDC00
                code = 0x10000 + (code - 0xD800 << 10) + low if 0 <= low < 0x400 else code
            if 0xD800 <= code < 0xE000 or code > 0x10FFFF:
                raise Broken
            return chr(code)
        if self._loose:
            return "\\" + self._spell(char)
        raise Broken

    def _hex(self, count: int) -> Reading[int]:
        digits = ""
        for _ in range(count):
            digits += yield from self._cursor.next()
            if digits[-1] not in "0123456789abcdefABCDEF":
                raise Broken
        return int(digits, 16)

    def _scalar(self, word: str) -> str:
        word = _PYTHON_WORDS.get(word, word) if self._loose else word
        if word in _PYTHON_WORDS.values():
            return word
        if not _NUMBER.fullmatch(word):
            raise Broken
        number = json.loads(word)
        if isinstance(number, float) and not math.isfinite(number):
            raise Broken
        is_exact = len(word) < _EXACT_DIGITS
        return as_json(number) if is_exact else word


def literal(text: str, *, loose: bool = True) -> Any:
    """The value that a whole text spells. Raises `Broken` if there is none."""
    cursor = Cursor(text, ended=True)
    value = complete(ValueReader(cursor, str, loose=loose).parsed())
    if cursor.ahead().strip():
        raise Broken
    return value
