"""Reading a value in JSON, Python's or Gemma's notation, and writing it as JSON meanwhile.

What is written is what `json.dumps` would give, however the model spaced or escaped it.
"""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from .cursor import Cursor, ParseError, Reading, Write, complete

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
    """Reads JSON values at a cursor.

    `loose` also takes Python's literals and bare keys. `quote` encloses text that has no escapes.
    `spell` puts the text of special tokens back into strings.
    """

    def __init__(
        self, cursor: Cursor, spell: Callable[[str], str], *, loose: bool = False, quote: str = ""
    ) -> None:
        self._cursor = cursor
        self._spell = spell
        self._loose = loose
        self._quote = quote

    def read(self, write: Write, depth: int = 0) -> Reading[None]:
        """Read one value, and write it as JSON while it arrives."""
        cursor = self._cursor
        if depth > _MAX_DEPTH:
            raise ParseError
        if (yield from cursor.take_after_space("{")):
            yield from self.read_members(write, "}", ":", lambda key: self.read(write, depth + 1))
        elif (yield from cursor.take("[")):
            yield from self._read_items(write, "]", depth)
        elif self._loose and (yield from cursor.take("(")):
            yield from self._read_items(write, ")", depth)
        else:
            yield from self._read_scalar(write)

    def parse(self) -> Reading[Any]:
        """Read one value, and return it."""
        parts: list[str] = []
        yield from self.read(parts.append)
        return json.loads("".join(parts))

    def read_members(
        self, write: Write, closer: str, assign: str, read_value: Callable[[str], Reading[None]]
    ) -> Reading[None]:
        """Read the rest of an opened object. `read_value` reads and writes each key's value."""
        write("{")
        keys: set[str] = set()
        while (yield from self._has_more(closer, len(keys))):
            key = yield from self._read_key()
            if key in keys:
                raise ParseError  # a client would keep only one of its values
            yield from self._cursor.expect(assign)
            separator = ", " if keys else ""
            write(f"{separator}{as_json(key)}: ")
            keys.add(key)
            yield from read_value(key)
        write("}")

    def _read_items(self, write: Write, closer: str, depth: int) -> Reading[None]:
        write("[")
        count = 0
        while (yield from self._has_more(closer, count)):
            if count:
                write(", ")
            yield from self.read(write, depth + 1)
            count += 1
        write("]")

    def _has_more(self, closer: str, count: int) -> Reading[bool]:
        """Read the comma before the next item, or else the closing bracket."""
        if (yield from self._cursor.take_after_space(closer)):
            return False
        if count:
            yield from self._cursor.expect(",")
            return not (self._loose and (yield from self._cursor.take_after_space(closer)))
        return True

    def _read_key(self) -> Reading[str]:
        yield from self._cursor.skip_space()
        quote = yield from self._read_opening_quote()
        if quote:
            parts: list[str] = []
            yield from self._read_string(quote, parts.append)
            return "".join(parts)
        if self._loose:
            key = yield from self._cursor.read(_BARE_KEY)
            if key.strip():
                return key.strip()
        raise ParseError

    def _read_scalar(self, write: Write) -> Reading[None]:
        quote = yield from self._read_opening_quote()
        if quote:
            write('"')
            yield from self._read_string(quote, lambda text: write(as_json(text)[1:-1]))
            write('"')
        else:
            word = yield from self._cursor.read(_BARE)
            write(self._word_as_json(word))

    def _read_opening_quote(self) -> Reading[str]:
        quotes = [self._quote, '"""', "'''", '"', "'"] if self._loose else ['"']
        for quote in quotes:
            if quote and (yield from self._cursor.take(quote)):
                return quote
        return ""

    def _read_string(self, quote: str, write: Write) -> Reading[None]:
        cursor = self._cursor
        plain = re.compile(f"[^\\\\{re.escape(quote[0])}]*")
        while True:
            yield from cursor.stream(plain, lambda text: write(self._spell(text)))
            if (yield from cursor.take(quote)):
                return
            char = yield from cursor.next()
            if char == "\\" and quote != self._quote:
                char = yield from self._read_escape()
            write(char)

    def _read_escape(self) -> Reading[str]:
        """Read what follows a backslash, and return the text that it stands for."""
        char = yield from self._cursor.next()
        escapes = _PYTHON_ESCAPES if self._loose else _ESCAPES
        if char in escapes:
            return escapes[char]
        if char == "u" or (self._loose and char in _HEX_DIGITS):
            code = yield from self._read_hex(_HEX_DIGITS[char])
            if 0xD800 <= code < 0xDC00 and (yield from self._cursor.take("\\u")):
                low = yield from self._read_hex(4)
                if 0xDC00 <= low < 0xE000:  # a surrogate pair
                    code = 0x10000 + (code - 0xD800) * 0x400 + (low - 0xDC00)
            if 0xD800 <= code < 0xE000 or code > 0x10FFFF:
                raise ParseError
            return chr(code)
        if self._loose:
            return "\\" + self._spell(char)
        raise ParseError

    def _read_hex(self, count: int) -> Reading[int]:
        digits = ""
        for _ in range(count):
            digits += yield from self._cursor.next()
            if digits[-1] not in "0123456789abcdefABCDEF":
                raise ParseError
        return int(digits, 16)

    def _word_as_json(self, word: str) -> str:
        if self._loose:
            word = _PYTHON_WORDS.get(word, word)
        if word in _PYTHON_WORDS.values():
            return word
        if not _NUMBER.fullmatch(word):
            raise ParseError
        number = json.loads(word)
        if isinstance(number, float) and not math.isfinite(number):
            raise ParseError
        is_exact = len(word) < _EXACT_DIGITS
        return as_json(number) if is_exact else word


def parse_value(text: str, *, loose: bool = True) -> Any:
    """Return the value that a whole text spells, or raise `ParseError`."""
    cursor = Cursor(text, ended=True)
    value = complete(ValueReader(cursor, str, loose=loose).parse())
    if cursor.ahead().strip():
        raise ParseError
    return value
