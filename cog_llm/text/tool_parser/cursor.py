"""A place in text that is still arriving.

What reads from it is a generator, which yields when it needs more text and so goes on exactly where
it stopped. Nothing is read twice unless a reader steps back.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

SPACE = re.compile(r"\s*")


class Broken(Exception):
    """The text is not what the format expects."""


class Cursor:
    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.ended = ended
        # `_start` is at the last cut
        self._text = text
        self._start = 0
        self._place = 0
        self._passed: list[str] = []  # what was read of earlier texts since that cut
        self._passed_size = 0

    @property
    def offset(self) -> int:
        """From the last cut."""
        return self._passed_size + self._place - self._start

    @property
    def is_empty(self) -> bool:
        return self._start == len(self._text) and not self._passed

    def add(self, text: str) -> None:
        read = self._text[self._start : self._place]
        if read:
            self._passed.append(read)
            self._passed_size += len(read)
        self._text = self.ahead() + text
        self._start = 0
        self._place = 0

    def seek(self, offset: int) -> None:
        parts = [self._text]
        while offset < self._passed_size:
            parts.append(self._passed.pop())
            self._passed_size -= len(parts[-1])
        self._text = "".join(reversed(parts))
        self._place = self._start + offset - self._passed_size

    def cut(self) -> str:
        """Give up all that has been read."""
        read = "".join(self._passed) + self._text[self._start : self._place]
        self._start = self._place
        self._passed = []
        self._passed_size = 0
        return read

    def ahead(self) -> str:
        return self._text[self._place :]

    def advance(self, count: int) -> str:
        self._place += count
        return self._text[self._place - count : self._place]

    def skip(self, run: re.Pattern[str]) -> str:
        """Pass as much of a run of characters as has arrived."""
        match = run.match(self._text, self._place)
        assert match
        self._place = match.end()
        return match[0]

    def stream(self, run: re.Pattern[str], write: Write) -> Reading[None]:
        while True:
            text = self.skip(run)
            if text:
                write(text)
            if self._place < len(self._text) or self.ended:
                return
            yield

    def run(self, run: re.Pattern[str]) -> Reading[str]:
        parts: list[str] = []
        yield from self.stream(run, parts.append)
        return "".join(parts)

    def peek(self) -> Reading[str]:
        """The next character, or none at the end."""
        while self._place == len(self._text) and not self.ended:
            yield
        return self._text[self._place : self._place + 1]

    def next(self) -> Reading[str]:
        char = yield from self.peek()
        if not char:
            raise Broken
        self._place += 1
        return char

    def take(self, literal: str) -> Reading[bool]:
        while (found := self._text[self._place : self._place + len(literal)]) != literal:
            if self.ended or not literal.startswith(found):
                return False
            yield
        self._place += len(literal)
        return True

    def take_next(self, literal: str) -> Reading[bool]:
        """The same, after any white space."""
        yield from self.run(SPACE)
        return (yield from self.take(literal))

    def expect(self, literal: str) -> Reading[None]:
        if not (yield from self.take_next(literal)):
            raise Broken


def complete(reading: Reading[T]) -> T:
    """The result of reading a text that has ended."""
    try:
        next(reading)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a reader waited for text after the end")
