"""A position in text that is still arriving.

What reads from it is a generator, which yields when it needs more text and so goes on exactly where
it stopped. Nothing is read twice unless a reader steps back.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields to wait for text, and returns its result
Write = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class ParseError(Exception):
    """The text is not what the format expects."""


class Cursor:
    """Reads forwards, and can step back as far as the last `cut`.

    A `run` is a pattern for any number of some characters, such as `[a-z]*`.
    """

    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.ended = ended  # no more text will come
        self._text = text
        self._start = 0  # of what has been read since the last cut
        self._position = 0
        # What was read since that cut before `_text` came. A list, so that adding text is cheap.
        self._earlier: list[str] = []
        self._earlier_size = 0

    @property
    def offset(self) -> int:
        """How many characters have been read since the last cut."""
        return self._earlier_size + self._position - self._start

    @property
    def is_empty(self) -> bool:
        """Whether no text follows the last cut."""
        return self._start == len(self._text) and not self._earlier

    def add(self, text: str) -> None:
        read = self._text[self._start : self._position]
        if read:
            self._earlier.append(read)
            self._earlier_size += len(read)
        self._text = self.ahead() + text
        self._start = 0
        self._position = 0

    def seek(self, offset: int) -> None:
        """Move to an offset from the last cut."""
        parts = [self._text]
        while offset < self._earlier_size:
            parts.append(self._earlier.pop())
            self._earlier_size -= len(parts[-1])
        self._text = "".join(reversed(parts))
        self._position = self._start + offset - self._earlier_size

    def cut(self) -> str:
        """Remove and return all that has been read."""
        read = "".join(self._earlier) + self._text[self._start : self._position]
        self._start = self._position
        self._earlier = []
        self._earlier_size = 0
        return read

    def ahead(self) -> str:
        """Return the text that has arrived and is not yet read."""
        return self._text[self._position :]

    def advance(self, count: int) -> str:
        """Read this many characters, which must have arrived."""
        self._position += count
        return self._text[self._position - count : self._position]

    def skip(self, run: re.Pattern[str]) -> str:
        """Read as much of a run as has arrived."""
        match = run.match(self._text, self._position)
        assert match
        self._position = match.end()
        return match[0]

    def stream(self, run: re.Pattern[str], write: Write) -> Reading[None]:
        """Read a run to its end, and write each part of it as it arrives."""
        while True:
            text = self.skip(run)
            if text:
                write(text)
            if self._position < len(self._text) or self.ended:
                return
            yield

    def read(self, run: re.Pattern[str]) -> Reading[str]:
        """Read a run to its end, and return it."""
        parts: list[str] = []
        yield from self.stream(run, parts.append)
        return "".join(parts)

    def skip_space(self) -> Reading[str]:
        return self.read(_SPACE)

    def peek(self) -> Reading[str]:
        """Return the next character without reading it, or "" at the end."""
        while self._position == len(self._text) and not self.ended:
            yield
        return self._text[self._position : self._position + 1]

    def next(self) -> Reading[str]:
        """Read one character, or raise `ParseError` at the end."""
        char = yield from self.peek()
        if not char:
            raise ParseError
        self._position += 1
        return char

    def take(self, literal: str) -> Reading[bool]:
        """Read this text if it comes next, and say whether it did."""
        while (found := self._text[self._position : self._position + len(literal)]) != literal:
            if self.ended or not literal.startswith(found):
                return False
            yield
        self._position += len(literal)
        return True

    def take_after_space(self, literal: str) -> Reading[bool]:
        yield from self.skip_space()
        return (yield from self.take(literal))

    def expect(self, literal: str) -> Reading[None]:
        """Read this text after any white space, or raise `ParseError`."""
        if not (yield from self.take_after_space(literal)):
            raise ParseError


def complete(reading: Reading[T]) -> T:
    """Run a reader over a text that has ended, and return its result."""
    try:
        next(reading)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a reader waited for text after the end")
