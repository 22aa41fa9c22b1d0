"""Making a prompt from a row's columns, by the rules of prompt templates."""

import json
import re
import string
from collections.abc import Mapping
from typing import Any

from ..errors import BadRow, InvalidArgument, brief
from ..request.limits import MAX_PROMPT_BYTES, check_limit
from ..text.templates import Parts
from .reading.records import is_blank, loose

# Headers have spaces and some punctuation, but not the quotes and colons of JSON.
_NAME = r"[^\W\d][\w ()#%?./-]*+"


class Template:
    def __init__(self, text: str) -> None:
        self.text = text
        self._parts = _as_format_string(text) or _loosely(text)
        self.columns = list(dict.fromkeys(name for _, name in self._parts if name))
        if not self.columns:
            raise InvalidArgument(
                "--template names no column, so every prompt would be the same. Put a column's "
                "name in braces, as in 'Translate: {text}'."
            )

    def fill(self, cells: Mapping[str, Any]) -> str:
        """`cells` go by their loose names. Braces in them are never interpreted."""
        values: dict[str | None, str] = {None: ""}
        for name in self.columns:
            if (value := cells.get(loose(name))) is None:
                raise BadRow(f"The template needs {brief(name)}, and the row has none.")
            is_text = isinstance(value, str)
            values[name] = value if is_text else json.dumps(value, ensure_ascii=False)
        if all(map(is_blank, values.values())):
            raise BadRow("Every cell that the template takes is blank.")
        pieces = [piece for literal, name in self._parts for piece in (literal, values[name])]
        check_limit("prompt", sum(map(len, pieces)), MAX_PROMPT_BYTES, "characters once filled in")
        return "".join(pieces)


def _as_format_string(text: str) -> Parts | None:
    try:
        parsed = list(string.Formatter().parse(text))
    except ValueError:
        return None
    for _, name, spec, conversion in parsed:
        if name is not None and (spec or conversion or not re.fullmatch(_NAME, name)):
            return None
    return [(literal, name) for literal, name, _, _ in parsed]


def _loosely(text: str) -> Parts:
    pieces = re.split(rf"\{{({_NAME})\}}", text)
    return list(zip(pieces[::2], [*pieces[1::2], None], strict=True))
