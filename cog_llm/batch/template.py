"""`--template`: making a prompt from a row's columns, with the fields of Python's `str.format`."""

import ast
import contextlib
import json
import re
import string
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..config.values import as_number
from ..errors import BadRow, InvalidArgument, brief
from ..limits import MAX_PROMPT_BYTES, check_limit
from .reading.records import as_text, column_key, is_blank, unformatted

# Headers have spaces and some punctuation, but not the quotes and colons of JSON.
COLUMN_NAME = r"[^\W\d][\w ()#%?./-]*+"
_SPEC = r"(?:.?[<>=^])?[+-]?#?0?[0-9]{0,3}[,_]?(?:\.[0-9]{1,6})?[bdeEfFgGosxX%]?"
_STEP = re.compile(r"\[([^\[\]]++)\]|\.([^.\[]++)")
_FIELD = re.compile(rf"({COLUMN_NAME}(?:\[[^\[\]]++\]|\.\w++)*+)(?:!([rsa]))?(?::(?=.)({_SPEC}))?")
_BRACES = re.compile(r"\{([^{}]*+)\}")
_NOT_JSON = re.compile(r"""\{(?!\s*+["'{])([^{}]*+)\}?""")
_MAX_STEPS = 16
_MAX_LITERAL_CHARS = 1 << 20
_FORMATTER = string.Formatter()


@dataclass(frozen=True, slots=True)
class Field:
    """What is in one pair of braces: a column, a part of its value, and a format."""

    path: str  # such as choices.text[0]
    conversion: str | None = None
    spec: str | None = None

    @property
    def columns(self) -> list[str]:
        """Those that it could read, longest first, since a column's own name may have a dot."""
        ends = [step.start() for step in _STEP.finditer(self.path) if step.start()]
        return [self.path, *(self.path[:end] for end in reversed(ends[-_MAX_STEPS:]))]

    def fill(self, cells: Mapping[str, Any]) -> str:
        names = (name for name in self.columns if cells.get(column_key(name)) is not None)
        column = next(names, None)
        if column is None:
            raise BadRow(f"The template needs {brief(self.path)}, and the row has none.")
        value = cells[column_key(column)]
        for step in _STEP.finditer(self.path, len(column)):
            key = step[1] or step[2]
            value = _item(_parse_cell(value), key)
            if value is None:
                raise BadRow(
                    f"The template needs {brief(self.path)}, and in this row "
                    f"{brief(self.path[: step.start()])} is not a list or an object that has "
                    f"{brief(key)}."
                )
        value = _FORMATTER.convert_field(value, self.conversion)
        return self._format(value, self.spec) if self.spec else as_text(value)

    def _format(self, value: Any, spec: str) -> str:
        """A table's numbers are text, so a format that does not suit text takes the number."""
        if isinstance(value, list | dict | bool):
            value = as_text(value)
        for candidate in (value, as_number(unformatted(value))):
            # Zeros would pad the text "7" to "700", and a number may not have endless digits.
            unfit = r"^(.?[<>=^])?0" if isinstance(candidate, str) else r"\.[0-9]{4}"
            with contextlib.suppress(ValueError, OverflowError):
                if not re.search(unfit, spec):
                    return str(_FORMATTER.format_field(candidate, spec))
        raise BadRow(f"The template cannot show {brief(self.path)}, {brief(value)}, as {spec!r}.")


class Template:
    """A format string, or else text such as JSON in which only the braces of a field are special.

    Until the input's `columns` are known, whatever is in braces could name one.
    """

    def __init__(self, text: str, columns: Collection[str] | None = None) -> None:
        self.text = text
        self._columns = None if columns is None else set(map(column_key, columns))
        parts = self._parse_format_string()
        self._is_format_string = parts is not None
        self._parts = parts or self._parse_text()
        self.fields = list(dict.fromkeys(part for part in self._parts if isinstance(part, Field)))
        if not self.fields:
            raise InvalidArgument(
                "--template names no column, so every prompt would be the same. Put a column's "
                "name in single braces, as in 'Translate: {text}'."
            )

    @property
    def columns(self) -> list[str]:
        """Every name that its fields could read."""
        texts = () if self._columns else _BRACES.findall(self.text)
        fields = [*self.fields, *filter(None, map(self._field, texts))]
        return list(dict.fromkeys(name for field in fields for name in field.columns))

    def unfilled(self) -> list[str]:
        """Return the braces that go to the model, though they may have been meant as a field."""
        text = "".join("..." if isinstance(part, Field) else part for part in self._parts)
        return [
            match[0]
            for match in _NOT_JSON.finditer(text)
            if not self._is_format_string or column_key(match[1]) in (self._columns or ())
        ]

    def fill(self, cells: Mapping[str, Any]) -> str:
        """Return the prompt for cells that are under their keys. Braces in them stay text."""
        values = {field: field.fill(cells) for field in self.fields}
        if all(map(is_blank, values.values())):
            raise BadRow("Every cell that the template takes is blank.")
        pieces = [values[part] if isinstance(part, Field) else part for part in self._parts]
        check_limit("prompt", sum(map(len, pieces)), MAX_PROMPT_BYTES, "characters once filled in")
        return "".join(pieces)

    def _field(self, text: str) -> Field | None:
        if text.strip() and column_key(text) in (self._columns or ()):
            return Field(text)
        match = _FIELD.fullmatch(text)
        if match:
            return Field(*match.groups())
        is_json = text.lstrip()[:1] in ("", '"', "'")
        return Field(text) if self._columns is None and not is_json else None

    def _parse_format_string(self) -> list[str | Field] | None:
        try:
            parsed = list(_FORMATTER.parse(self.text))
        except ValueError:
            return None
        parts: list[str | Field] = []
        for literal, name, spec, conversion in parsed:
            parts.append(literal)
            if name is not None:
                text = f"{name}!{conversion}" if conversion else name
                text = f"{text}:{spec}" if spec else text
                field = self._field(text)
                if field is None or "{" in text:
                    return None
                parts.append(field)
        return parts

    def _parse_text(self) -> list[str | Field]:
        parts: list[str | Field] = []
        for index, text in enumerate(_BRACES.split(self.text)):
            is_in_braces = index % 2 == 1
            parts.append((self._field(text) or f"{{{text}}}") if is_in_braces else text)
        return parts


def _item(value: Any, key: str) -> Any:
    """Return an item of a list or an object. Unlike `str.format`, never an attribute."""
    if isinstance(value, list):
        is_index = re.fullmatch(r" *-?[0-9]{1,9} *", key)
        return value[int(key)] if is_index and -len(value) <= int(key) < len(value) else None
    if isinstance(value, dict):
        return value.get(key, value.get(key.strip().strip("'\"")))
    return None


def _parse_cell(value: Any) -> Any:
    """Return the list or object in a cell: JSON, or Python's notation if pandas wrote it."""
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    faults = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
    with contextlib.suppress(*faults), warnings.catch_warnings(action="ignore"):
        text = value.strip()
        found = ast.literal_eval(text[:_MAX_LITERAL_CHARS])
        if repr(found) == text:  # numpy writes ['a' 'b'], which Python would read as ['ab']
            return json.loads(json.dumps(found))
    return None
