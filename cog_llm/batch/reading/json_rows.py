"""JSON rows: one a line, in an array, or indented one after another.

ijson would stream an array too, but cannot say on which line a row or a fault is.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from ...errors import UnreadableInput, brief
from .records import MAX_ROW_CHARS, Object, Record, as_json
from .text import TextFile, without_marks

_CHUNK = 1 << 16
_CONTENT = re.compile(r"[^\s\ufeff\x1a]")
_SPANS_LINES = re.compile(r'\[|\{\s*\n\s*"')
_LONGEST_TOKEN = len(r"\ud83e\udd9c")


class _RowParser:
    def __init__(self) -> None:
        self._repeated: str | None = None
        self._decoder = json.JSONDecoder(
            object_pairs_hook=self._object,
            parse_float=lambda text: as_json(float(text)),
            parse_constant=lambda text: None,  # NaN, as pandas writes an empty cell
        )

    def parse(self, text: str, start: int, line: int) -> tuple[Record, int]:
        """Return the row that begins at `start`, and where it ends."""
        self._repeated = None
        value, end = self._decoder.raw_decode(text, start)
        place = f"line {line}"
        problem = None
        if isinstance(value, str):
            value = {"prompt": value}
        if not isinstance(value, dict):
            problem = f'A row is an object such as {{"prompt": "Hello"}}, not {brief(value)}.'
            return Record(place, problem=problem), end
        if self._repeated is not None:
            problem = f"The key {brief(self._repeated)} is there twice. Keep one."
        return Record(place, value, problem), end

    def _object(self, pairs: list[tuple[str, Any]]) -> Object:
        found = dict(pairs)
        if len(found) < len(pairs):
            self._repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        return found


def read_json(file: TextFile) -> Iterator[Record]:
    if _SPANS_LINES.match(file.start.lstrip()):
        with file.open() as stream:
            yield from _JsonStream(stream, file.name).records()
    else:
        yield from _read_lines(file)


def _read_lines(file: TextFile) -> Iterator[Record]:
    """Yield a record for each line. One that is not JSON spoils only itself."""
    parser = _RowParser()
    bad_start = None  # the first line, for as long as no line has been a row
    has_rows = False
    for number, line in enumerate(file.lines(), 1):
        text = without_marks(line).strip()
        if not text:
            continue
        if text == "{" and bad_start and not has_rows:
            # Read line by line, the strings of an indented list would each be a prompt.
            raise UnreadableInput(
                f"{file.name}, line {bad_start} is not JSON, and indented rows follow it. Remove "
                "what comes before them, such as a comment or a Markdown fence."
            )
        try:
            record, end = parser.parse(text, 0, number)
            if text[end:].strip() not in ("", ","):
                raise json.JSONDecodeError("More follows the row", text, end)
            has_rows = True
        except (ValueError, RecursionError) as error:
            bad_start = bad_start or number
            record = Record(f"line {number}", problem=f"It is not JSON: {_reason(error)}.")
        yield record


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        found = error.doc[error.pos : error.pos + 30].partition("\n")[0]
        return f"{error.msg.removesuffix(' at')} at {brief(found) if found else 'its end'}"
    return "it is nested too deeply, or has a huge number"


class _JsonStream:
    """Reads rows that span lines. A fault ends the reading, since the next row cannot be found."""

    def __init__(self, stream: IO[str], name: str) -> None:
        self._stream = stream
        self._name = name
        self._parser = _RowParser()
        self._text = ""
        self._at = 0
        self._line = 1

    def records(self) -> Iterator[Record]:
        while char := self._peek():
            if char != "[":
                yield self._record()
                continue
            self._at += 1
            while (char := self._peek()) != "]":
                if not char:
                    raise self._fault(self._line, "the file ends before the array's ]")
                yield self._record()
                char = self._peek()
                if char == ",":
                    self._at += 1
                elif char not in ("]", ""):
                    raise self._fault(self._line, f"a comma is missing before {brief(char)}")
            self._at += 1

    def _record(self) -> Record:
        while True:
            try:
                record, end = self._parser.parse(self._text, self._at, self._line)
            except json.JSONDecodeError as error:
                near_end = error.pos >= len(self._text) - _LONGEST_TOKEN
                if not ((near_end or error.msg.startswith("Unterminated")) and self._read_more()):
                    line = self._line + self._text.count("\n", self._at, error.pos)
                    raise self._fault(line, _reason(error)) from None
            except (ValueError, RecursionError) as error:
                raise self._fault(self._line, _reason(error)) from None
            else:
                # A number that ends near the end of the buffer may go on.
                if end < len(self._text) - _LONGEST_TOKEN or not self._read_more():
                    self._move(end)
                    return record

    def _peek(self) -> str:
        """Skip white space, and return the next character, or nothing at the end."""
        while not (match := _CONTENT.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(match.start())
        return match[0]

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_ROW_CHARS:
            raise self._fault(self._line, f"one row has over {MAX_ROW_CHARS:,} characters")
        # Doubling keeps the parsing of a long row linear.
        more = self._stream.read(max(_CHUNK, held))
        if more:
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)

    def _fault(self, line: int, reason: str) -> UnreadableInput:
        return UnreadableInput(f"{self._name}, line {line}: {reason}. Fix the JSON there.")
