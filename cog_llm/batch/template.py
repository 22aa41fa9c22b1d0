"""Making a prompt from a row's columns, with fields as Python's `str.format` has them."""

import re
import string
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Self

from ..errors import BadRow, InvalidArgument
from ..limits import MAX_PROMPT_BYTES, check_limit
from .fields import NAME, Field
from .reading.records import is_blank, loose

_BRACES = re.compile(r"\{([^{}]*+)\}")
_NOT_JSON = re.compile(r"""\{(?!\s*+["'{])([^{}]*+)\}?""")

# Literal text, then the field that follows it, if any.
_Parts = list[tuple[str, Field | None]]


class Template:
    def __init__(
        self, text: str, columns: Collection[str] | None = None, *, first_rules: bool = False
    ) -> None:
        """Until the input's `columns` are known, whatever is in braces could name one."""
        self.text = text
        self._first_rules = first_rules
        self._columns = None if columns is None else set(map(loose, columns))
        strict = self._as_format_string()
        self._is_loose = strict is None
        self._parts = strict or self._loosely()
        self.fields = list(dict.fromkeys(field for _, field in self._parts if field))
        if not self.fields:
            raise InvalidArgument(
                "--template names no column, so every prompt would be the same. Put a column's "
                "name in single braces, as in 'Translate: {text}'."
            )

    def knowing(self, columns: Collection[str]) -> Self:
        return type(self)(self.text, columns, first_rules=self._first_rules)

    @property
    def columns(self) -> list[str]:
        """Every name that its fields could read."""
        texts = () if self._first_rules or self._columns else _BRACES.findall(self.text)
        fields = [*self.fields, *filter(None, map(self._field, texts))]
        return list(dict.fromkeys(name for field in fields for name in field.columns))

    def unfilled(self) -> Iterator[str]:
        """Braces that go to the model, though they may have been meant as a field."""
        text = "".join(f"{literal}..." if field else literal for literal, field in self._parts)
        for match in _NOT_JSON.finditer(text):
            if self._is_loose or loose(match[1]) in (self._columns or ()):
                yield match[0]

    def fill(self, cells: Mapping[str, Any]) -> str:
        """`cells` go by their loose names. Braces in them are never interpreted."""
        values: dict[Field | None, str] = {field: field.text_in(cells) for field in self.fields}
        if all(map(is_blank, values.values())):
            raise BadRow("Every cell that the template takes is blank.")
        values[None] = ""
        pieces = [piece for literal, field in self._parts for piece in (literal, values[field])]
        check_limit("prompt", sum(map(len, pieces)), MAX_PROMPT_BYTES, "characters once filled in")
        return "".join(pieces)

    def _field(self, text: str) -> Field | None:
        if self._first_rules:
            return Field(text) if re.fullmatch(NAME, text) else None
        if text.strip() and loose(text) in (self._columns or ()):
            return Field(text)
        field = Field.parse(text)
        if field:
            return field
        is_json = text.lstrip()[:1] in ("", '"', "'")
        return Field(text) if self._columns is None and not is_json else None

    def _as_format_string(self) -> _Parts | None:
        try:
            parsed = list(string.Formatter().parse(self.text))
        except ValueError:
            return None
        parts: _Parts = []
        for literal, name, spec, conversion in parsed:
            whole = f"{name}{f'!{conversion}' if conversion else ''}{f':{spec}' if spec else ''}"
            field = None if name is None or "{" in whole else self._field(whole)
            if name is not None and field is None:
                return None
            parts.append((literal, field))
        return parts

    def _loosely(self) -> _Parts:
        parts: _Parts = []
        start = 0
        for match in _BRACES.finditer(self.text):
            field = self._field(match[1])
            if field:
                parts.append((self.text[start : match.start()], field))
                start = match.end()
        return [*parts, (self.text[start:], None)]
