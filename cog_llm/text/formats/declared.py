"""Formats that are declared as transformers' `response_template`.

transformers checks the template and parses a finished call. Its streaming `ResponseParser` is not
used: it raises on broken markup, gives no arguments before a call ends, and its cost for a token
grows with the reply. `benchmarks/parsing.py` shows each.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..reasoning import ReasoningFormat, Spelling
from ..special_tokens import Marks, Pattern, earliest, marker
from ..tokenizer import from_transformers
from ..tool_calls import PartialToolCall
from ..tool_parser.cursor import Broken, Reading
from ..tool_parser.reader import ARGUMENT_KEYS, NAME_KEYS, check_only_labels
from ..tool_parser.state import ParserState
from ..tool_parser.types import Parameters, typed
from ..tool_parser.values import as_json, literal

NAME = "declared"
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_SPACE_AROUND = re.compile(r"^(?:(?:\\[sn]|\s)[*+?]?)+|(?:(?<!\\)\\s\*)+$")


def read_template(template: Any) -> "tuple[ReasoningFormat | None, DeclaredCalls | None]":
    """Raises ValueError if it is invalid."""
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
    """The white space around a marker is left to our own rules."""
    pattern = field.get(f"{side}_pattern")
    if pattern is not None:
        return [Pattern(_SPACE_AROUND.sub("", pattern) or pattern)]
    given = field.get(side, [])
    return [text.strip() or text for text in ([given] if isinstance(given, str) else given)]


def _written(spellings: Sequence[Spelling]) -> str:
    """A text that is the first of these markers, if one can be told."""
    if not spellings or isinstance(first := spellings[0], str):
        return str(spellings[0]) if spellings else ""
    return first.text if first.compiled(Marks()).fullmatch(first.text) else ""


def _reasoning_format(fields: Mapping[str, Any]) -> ReasoningFormat | None:
    thought = next((fields[name] for name in _REASONING_FIELDS if name in fields), None)
    headers = _spellings(fields.get("content", {}), "open")
    footers = _spellings(fields.get("content", {}), "close")
    if thought is None:
        plain = ReasoningFormat("", ["<think>"], ["</think>"], "</think>", "", headers, footers)
        return plain if headers else None
    closes = _spellings(thought, "close")
    lead = _written(headers) if closes else ""
    closes = closes or headers
    opens = _spellings(thought, "open")
    return ReasoningFormat(NAME, opens, closes, _written(closes), lead, headers, footers)


@dataclass(frozen=True, slots=True)
class DeclaredCalls:
    opens: Sequence[Spelling]
    closes: Sequence[Spelling]
    field: Any
    name: str = NAME

    def spellings(self) -> Iterator[str]:
        yield from (s if isinstance(s, str) else s.text for s in (*self.opens, *self.closes))
        yield from _texts_in(self.field.content_args)

    def reader(self, marks: Marks) -> "_Reader":
        return _Reader(self, marks)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, Pattern(value).text)
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


class _Reader:
    anywhere = True
    first: str | None = None

    def __init__(self, form: DeclaredCalls, marks: Marks) -> None:
        self._field = form.field
        self._opens = [marker(given, marks) for given in form.opens]
        self._closes = [marker(given, marks) for given in form.closes]

    def read(self, scene: ParserState) -> Reading[None]:
        cursor = scene.cursor
        spell = scene.marks.spell
        while not (hit := earliest(self._opens, cursor.ahead(), cursor.ended)) or not hit.end:
            if not hit or hit.start:
                raise Broken
            yield
        if hit.start:
            raise Broken
        opening = cursor.advance(hit.end)
        body = []
        closing = ""
        scene.is_in_arguments = True
        while True:
            hit = earliest(self._closes, cursor.ahead(), cursor.ended)
            body.append(cursor.advance(hit.start if hit else len(cursor.ahead())))
            if hit and hit.end:
                closing = cursor.advance(hit.end - hit.start)
                break
            if cursor.ended:
                break
            yield
        try:
            scene.deliver(self._drafts(scene, *map(spell, (opening, "".join(body), closing))))
        except Broken:
            scene.has_broken = True
            raise
        cursor.cut()

    def _drafts(
        self, scene: ParserState, opening: str, body: str, closing: str
    ) -> list[PartialToolCall]:
        from transformers.utils.chat_parsing import content_parsers

        field = self._field
        captures: dict[str, str] = {}
        is_typed = field.content in content_parsers.TYPED_STRUCTURED_PARSERS
        if self._closes and not closing and not is_typed:  # arguments may have been cut off
            raise Broken
        for pattern, text in ((field.open_re, opening), (field.close_re, closing)):
            # With the space that `_spellings` took off.
            match = pattern and (pattern.search(text) or pattern.search(f"\n{text}\n"))
            if match:
                captures |= {k: v for k, v in match.groupdict().items() if v is not None}
        try:
            value = content_parsers.process_field(body, field, captures)
            listed = value if isinstance(value, list) else [value]
            is_typed |= "value_parser_by" in field.content_args
            drafts = [_draft(scene, item.get("function", item), is_typed) for item in listed]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise Broken from None
        if not drafts:
            raise Broken
        return drafts


def _draft(scene: ParserState, call: Mapping[str, Any], is_typed: bool) -> PartialToolCall:
    draft = scene.new_draft()
    draft.name = next((call[key] for key in NAME_KEYS if key in call), "")
    arguments: Any = next((call[key] for key in ARGUMENT_KEYS if key in call), {})
    arguments = literal(arguments, loose=False) if isinstance(arguments, str) else arguments
    if not is_typed:
        kinds = Parameters(scene.offer.parameters(draft.name)).kinds
        arguments = {k: typed(v, kinds(k)) if type(v) is str else v for k, v in arguments.items()}
    draft.write(as_json({**arguments}).encode().decode())  # a lone surrogate fails here
    others = {key: value for key, value in call.items() if key not in NAME_KEYS + ARGUMENT_KEYS}
    check_only_labels(scene, draft, others)
    return draft
