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
ATOM = re.compile(r"<[^<>\s\x01\x02]+>|\[/?[A-Z_]+\]|\w+|\S")


@dataclass(frozen=True, slots=True)
class Tags:
    """Arguments as `open KEY middle VALUE close`, with every value as plain text."""

    open: str
    middle: str
    close: str
    text_word: str = ""  # the WORD in `middle` that says that the value is a string


@dataclass(frozen=True, slots=True)
class CallFormat:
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
        yield from (self.begin, self.close, self.next, self.end, self.middle, self.quote)
        tags = self.arguments
        if isinstance(tags, Tags):
            yield from (tags.open, tags.middle, tags.close)

    def written(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> list[tuple[str, str]]:
        """Calls as the model would write them: markup, and then the text that follows it."""
        parts: list[tuple[str, str]] = []
        for name, arguments in calls:
            opening = (self.next or "\n" + self.begin) if parts else self.begin
            parts += [*self._call(opening, name, arguments), (self.close, "")]
        parts.append((self.end, ""))
        return [(markup.replace(WORD, "0").replace(ANYTHING, ""), text) for markup, text in parts]

    def _call(
        self, opening: str, name: str, arguments: Mapping[str, Any]
    ) -> Iterator[tuple[str, str]]:
        if self.arguments == "object":
            yield opening, self.gap + as_json({"name": name, "arguments": arguments}) + self.gap
            return
        yield from ((opening, name), (self.middle, ""))
        tags = self.arguments
        if isinstance(tags, Tags):
            for key, value in arguments.items():
                is_text = isinstance(value, str)
                middle = tags.middle.replace(WORD, tags.text_word if is_text else "false")
                yield from ((tags.open, key), (middle, value if is_text else as_json(value)))
                yield tags.close, ""
        elif self.arguments == "python":
            listed = (
                f"{k}={as_json(v) if isinstance(v, str) else v}" for k, v in arguments.items()
            )
            yield "", f"({', '.join(listed)})"
        else:
            yield "", as_json(arguments)
