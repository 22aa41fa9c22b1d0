"""What a template has in one pair of braces: a column, a part of its value, and a format."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ..config.values import as_number
from ..errors import BadRow, brief
from .reading.records import as_text, loose

# Headers have spaces and some punctuation, but not the quotes and colons of JSON.
NAME = r"[^\W\d][\w ()#%?./-]*+"
_SPEC = r"(?:.?[<>=^])?[+-]?#?0?[0-9]{0,3}[,_]?(?:\.[0-9]{1,6})?[bdeEfFgGosxX%]?"
_FIELD = re.compile(rf"({NAME}(?:\[[^\[\]]++\]|\.\w++)*+)(?:!([rsa]))?(?::(?=.)({_SPEC}))?")
_STEP = re.compile(r"\[([^\[\]]++)\]|\.([^.\[]++)")
_ZEROS = re.compile(r"^(.?[<>=^])?0")  # which would pad the text "7" to "700"
_ENDLESS_DIGITS = re.compile(r"\.[0-9]{4}")
_MAX_STEPS = 16
_MAX_PYTHON_CHARS = 1 << 20


@dataclass(frozen=True, slots=True)
class Field:
    path: str  # such as choices.text[0]
    conversion: str | None = None
    spec: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = _FIELD.fullmatch(text)
        return cls(*match.groups()) if match else None

    @property
    def columns(self) -> list[str]:
        """Those that it could read, longest first, since a column's own name may have a dot."""
        names = [self.path]
        end = len(self.path)
        for step in list(_STEP.finditer(self.path))[: -_MAX_STEPS - 1 : -1]:
            if step.end() != end or not (end := step.start()):
                break
            names.append(self.path[:end])
        return names

    def text_in(self, cells: Mapping[str, Any]) -> str:
        column = next((name for name in self.columns if cells.get(loose(name)) is not None), None)
        if column is None:
            raise BadRow(f"The template needs {brief(self.path)}, and the row has none.")
        value = cells[loose(column)]
        for step in _STEP.finditer(self.path, len(column)):
            value = _part(_structure(value), step[1] or step[2])
            if value is None:
                whole = self.path[: step.start()]
                key = step[1] or step[2]
                raise BadRow(
                    f"The template needs {brief(self.path)}, and in this row {brief(whole)} is not "
                    f"a list or an object that has {brief(key)}."
                )
        if self.conversion:
            value = {"r": repr, "s": str, "a": ascii}[self.conversion](value)
        return self._formatted(value, self.spec) if self.spec else as_text(value)

    def _formatted(self, value: Any, spec: str) -> str:
        if isinstance(value, list | dict | bool):
            value = as_text(value)
        # A table's numbers are text, so the format says which was meant.
        for candidate in (value, as_number(value)):
            unfit = _ZEROS if isinstance(candidate, str) else _ENDLESS_DIGITS
            with contextlib.suppress(ValueError, OverflowError):
                if not unfit.search(spec):
                    return format(candidate, spec)
        raise BadRow(f"The template cannot show {brief(self.path)}, {brief(value)}, as {spec!r}.")


def _part(value: Any, key: str) -> Any:
    if isinstance(value, list):
        is_index = re.fullmatch(r" *-?[0-9]{1,9} *", key)
        return value[int(key)] if is_index and -len(value) <= int(key) < len(value) else None
    if isinstance(value, dict):
        return value.get(key, value.get(key.strip().strip("'\"")))
    return None


def _structure(value: Any) -> Any:
    """In a table, a list or an object is JSON, or Python's notation if pandas wrote it."""
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    faults = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
    with contextlib.suppress(*faults), warnings.catch_warnings(action="ignore"):
        text = value.strip()
        # numpy writes ['a' 'b'], which Python would read as ['ab'].
        if len(text) <= _MAX_PYTHON_CHARS and repr(found := ast.literal_eval(text)) == text:
            return json.loads(json.dumps(found))
    return None
