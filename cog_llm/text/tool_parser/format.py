"""How a model writes its calls.

Calls are laid out as `begin CALL close next CALL close end`. A call is one JSON object that holds
its name, or else `NAME middle ARGUMENTS`. White space between the atoms of markup is free.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from .values import as_json

# In markup, these stand for one word such as an id, and for anything on the same line.
WORD = "\x01"
ANYTHING = "\x02"
# An atom is a tag, a word or one sign.
ATOM = re.compile(r"<[^<>\s\x01\x02]+>|\[/?[A-Z_]+\]|\w+|\S")


@dataclass(frozen=True, slots=True)
class Tags:
    """Arguments as `open KEY middle VALUE close`, with every value as plain text."""

    open: str
    middle: str
    close: str
    string_word: str = ""  # the WORD in `middle` that says that the value is a string


@dataclass(frozen=True, slots=True)
class CallFormat:
    """The markup of one family's tool calls."""

    name: str
    begin: str
    close: str = ""
    next: str = ""
    end: str = ""
    middle: str = ""
    arguments: Literal["object", "json", "python", "bare keys"] | Tags = "object"
    quote: str = ""  # around strings, with bare keys
    hints: Sequence[str] = ()  # a chat template with one of these is of this format
    gap: str = field(default="", compare=False)  # what we write around a call that is an object

    def spellings(self) -> Iterator[str]:
        """Yield the text of all its markup."""
        yield from (self.begin, self.close, self.next, self.end, self.middle, self.quote)
        tags = self.arguments
        if isinstance(tags, Tags):
            yield from (tags.open, tags.middle, tags.close)

    def written(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> list[tuple[str, str]]:
        """Write calls as the model would, in pairs of markup and the text that follows it."""
        parts: list[tuple[str, str]] = []
        for name, arguments in calls:
            opening = (self.next or "\n" + self.begin) if parts else self.begin
            parts += self._call(opening, name, arguments)
            parts.append((self.close, ""))
        parts.append((self.end, ""))
        return [(markup.replace(WORD, "0").replace(ANYTHING, ""), text) for markup, text in parts]

    def _call(
        self, opening: str, name: str, arguments: Mapping[str, Any]
    ) -> Iterator[tuple[str, str]]:
        if self.arguments == "object":
            yield opening, self.gap + as_json({"name": name, "arguments": arguments}) + self.gap
            return
        yield opening, name
        yield self.middle, ""
        tags = self.arguments
        if isinstance(tags, Tags):
            for key, value in arguments.items():
                yield tags.open, key
                if isinstance(value, str):
                    yield tags.middle.replace(WORD, tags.string_word), value
                else:
                    yield tags.middle.replace(WORD, "false"), as_json(value)
                yield tags.close, ""
        elif self.arguments == "python":
            keywords = ", ".join(f"{key}={_as_python(value)}" for key, value in arguments.items())
            yield "", f"({keywords})"
        else:
            yield "", as_json(arguments)


def _as_python(value: Any) -> str:
    return as_json(value) if isinstance(value, str) else str(value)
