"""Formats that are declared as transformers' `response_template`.

transformers checks the template and parses a finished call. Its streaming `ResponseParser` is not
used: it raises on broken markup, gives no arguments before a call ends, and its cost for a token
grows with the reply. `benchmarks/parsing.py` shows each.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..markers import Pattern, Spelling, compile_markers, find_first, text_of
from ..reasoning import CLOSE, OPEN, ReasoningFormat
from ..special_tokens import SpecialTokens
from ..tokenizer import from_transformers
from ..tool_calls import PartialToolCall
from ..tool_parser.cursor import Cursor, ParseError, Reading
from ..tool_parser.reader import ARGUMENT_KEYS, NAME_KEYS, check_nothing_is_lost
from ..tool_parser.state import ParserState
from ..tool_parser.types import ParameterTypes, typed
from ..tool_parser.values import as_json, parse_value

NAME = "declared"
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_SPACE_AROUND = re.compile(r"^(?:(?:\\[sn]|\s)[*+?]?)+|(?:(?<!\\)\\s\*)+$")


@dataclass(frozen=True, slots=True)
class DeclaredCalls:
    """The `tool_calls` field of a response template."""

    opens: Sequence[Spelling]
    closes: Sequence[Spelling]
    field: Any  # as transformers loaded it
    name: str = NAME

    def spellings(self) -> Iterator[str]:
        """Yield the text of all its markup."""
        yield from map(text_of, (*self.opens, *self.closes))
        yield from _texts_in(self.field.content_args)


def _texts_in(value: Any) -> Iterator[str]:
    """Yield each string in a JSON value, both as it is and read as a pattern."""
    if isinstance(value, str):
        yield value
        yield Pattern(value).text
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def read_template(template: Any) -> tuple[ReasoningFormat | None, DeclaredCalls | None]:
    """Return the formats that a response template declares. Raises ValueError if it is invalid."""
    from_transformers("utils")
    from transformers.utils.chat_parsing.response_templates import load_response_template

    if isinstance(template, dict) and "start_anchor_pattern" not in template:
        template = {"start_anchor": "unused"} | template  # we look at the prompt's end instead
    try:
        loaded = load_response_template(template).fields
    except (TypeError, AttributeError) as error:
        raise ValueError(f"it has a value of the wrong type ({error})") from None
    unknown = loaded.keys() - {*_REASONING_FIELDS, "content", "tool_calls"}
    if unknown:
        raise ValueError(f"its field {min(unknown)!r} is not reasoning, content or tool_calls")
    fields = template["fields"]
    calls = None
    field = fields.get("tool_calls")
    if field:
        opens = _spellings(field, "open")
        if not opens:
            raise ValueError("its tool_calls need an `open` or an `open_pattern`")
        if field.get("content", "text") == "text" and "transform" not in field:
            raise ValueError("its tool_calls need a `content` that gives an object, such as json")
        calls = DeclaredCalls(opens, _spellings(field, "close"), loaded["tool_calls"])
    return _reasoning_format(fields), calls


def _spellings(field: Mapping[str, Any], side: str) -> list[Spelling]:
    """Return a field's `open` or `close` markers, less the space around them."""
    pattern = field.get(f"{side}_pattern")
    if pattern is not None:
        return [Pattern(_SPACE_AROUND.sub("", pattern) or pattern)]
    given = field.get(side, [])
    texts = [given] if isinstance(given, str) else given
    return [text.strip() or text for text in texts]


def _writable(spellings: Sequence[Spelling]) -> str:
    """Return a text that matches the first of these markers, or "" if we cannot tell one."""
    if not spellings:
        return ""
    first = spellings[0]
    if isinstance(first, str):
        return first
    return first.text if first.compiled(SpecialTokens()).fullmatch(first.text) else ""


def _reasoning_format(fields: Mapping[str, Any]) -> ReasoningFormat | None:
    """Build the format of reasoning. It has no name if only the answer's markup is declared."""
    field = next((fields[name] for name in _REASONING_FIELDS if name in fields), None)
    headers = _spellings(fields.get("content", {}), "open")
    footers = _spellings(fields.get("content", {}), "close")
    if field is None:
        plain = ReasoningFormat("", [OPEN], [CLOSE], CLOSE, "", headers, footers)
        return plain if headers else None
    opens = _spellings(field, "open")
    closes = _spellings(field, "close")
    lead = _writable(headers) if closes else ""
    closes = closes or headers
    return ReasoningFormat(NAME, opens, closes, _writable(closes), lead, headers, footers)


class DeclaredReader:
    """Reads a declared call to its end, and then has transformers parse it."""

    anywhere = True
    first: str | None = None

    def __init__(self, form: DeclaredCalls, special_tokens: SpecialTokens) -> None:
        self._field = form.field
        self._opens = compile_markers(form.opens, special_tokens)
        self._closes = compile_markers(form.closes, special_tokens)

    def read(self, state: ParserState) -> Reading[None]:
        spell = state.special_tokens.spell
        opening = yield from self._read_opening(state.cursor)
        state.is_in_arguments = True
        body, closing = yield from self._read_to_close(state.cursor)
        try:
            state.send_calls(self._parse(state, spell(opening), spell(body), spell(closing)))
        except ParseError:
            state.has_broken_call = True
            raise
        state.cursor.cut()

    def _read_opening(self, cursor: Cursor) -> Reading[str]:
        while True:
            match = find_first(self._opens, cursor.ahead(), cursor.ended)
            if match is None or match.start > 0:
                raise ParseError
            if match.end:
                return cursor.advance(match.end)
            yield

    def _read_to_close(self, cursor: Cursor) -> Reading[tuple[str, str]]:
        """Return a call's body and its closing marker, which is "" if the text ends first."""
        body = []
        while True:
            match = find_first(self._closes, cursor.ahead(), cursor.ended)
            body.append(cursor.advance(match.start if match else len(cursor.ahead())))
            if match and match.end:
                return "".join(body), cursor.advance(match.end - match.start)
            if cursor.ended:
                return "".join(body), ""
            yield

    def _parse(
        self, state: ParserState, opening: str, body: str, closing: str
    ) -> list[PartialToolCall]:
        from transformers.utils.chat_parsing import content_parsers

        field = self._field
        is_typed = field.content in content_parsers.TYPED_STRUCTURED_PARSERS
        if self._closes and not closing and not is_typed:  # arguments may have been cut off
            raise ParseError
        captures = _captures(field.open_re, opening) | _captures(field.close_re, closing)
        try:
            value = content_parsers.process_field(body, field, captures)
            items = value if isinstance(value, list) else [value]
            is_typed |= "value_parser_by" in field.content_args
            calls = [_as_call(state, item.get("function", item), is_typed) for item in items]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ParseError from None
        if not calls:
            raise ParseError
        return calls


def _captures(pattern: Any, marker: str) -> dict[str, str]:
    """Return a marker's named groups. Its pattern may need the space that `_spellings` took off."""
    match = pattern and (pattern.search(marker) or pattern.search(f"\n{marker}\n"))
    groups = match.groupdict() if match else {}
    return {name: text for name, text in groups.items() if text is not None}


def _as_call(state: ParserState, parsed: Mapping[str, Any], is_typed: bool) -> PartialToolCall:
    call = state.new_call()
    call.name = next((parsed[key] for key in NAME_KEYS if key in parsed), "")
    arguments: Any = next((parsed[key] for key in ARGUMENT_KEYS if key in parsed), {})
    if isinstance(arguments, str):
        arguments = parse_value(arguments, loose=False)
    if not is_typed:
        parameters = ParameterTypes(state.tools.parameters(call.name))
        arguments = {
            key: typed(value, parameters.types_of(key)) if isinstance(value, str) else value
            for key, value in arguments.items()
        }
    text = as_json({**arguments})
    text.encode()  # raises ValueError for a lone surrogate
    call.write(text)
    extras = {key: value for key, value in parsed.items() if key not in NAME_KEYS + ARGUMENT_KEYS}
    check_nothing_is_lost(state, call, extras)
    return call
