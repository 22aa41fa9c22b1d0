"""Reading the calls of one format, from where they may begin."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from ..special_tokens import SpecialTokens, is_placeholder
from ..tool_calls import PartialToolCall
from .cursor import Cursor, ParseError, Reading, Write
from .format import ANYTHING, ATOM, WORD, CallFormat, Tags
from .state import ParserState
from .types import ParameterTypes, typed
from .values import ValueReader, as_json, parse_value

NAME_KEYS = ("name", "tool_name")
ARGUMENT_KEYS = ("arguments", "parameters", "args")
_LABEL_KEYS = ("id", "type", "function", "tool_call_id", "index")
_NAME = re.compile(r"[\w.:-]*")
_NUMBERED_NAME = re.compile(r"(?:functions\.)?(.+?)(?::\d+)?")  # as Kimi writes a name
_MAX_ANYTHING = 100
_NULLS = ("null", "None")

Atoms = Sequence[str]


class CallReader(Protocol):
    """Reads tool calls in one format."""

    first: str | None  # the character that begins a call, or None for any
    anywhere: bool  # a call may follow other text

    def read(self, state: ParserState) -> Reading[None]:
        """Read and send the calls at the cursor, or raise `ParseError` if there is not even one."""


class FormatReader:
    """Reads the calls of a `CallFormat`, and streams their arguments."""

    def __init__(self, form: CallFormat, special_tokens: SpecialTokens) -> None:
        self._form = form
        self._quote = special_tokens.to_placeholders(form.quote)
        self._begin = _atoms(form.begin, special_tokens)
        self._middle = _atoms(form.middle, special_tokens)
        self._close = _atoms(form.close, special_tokens)
        self._next = _atoms(form.next, special_tokens)
        self._end = _atoms(form.end, special_tokens)
        self._tags = None
        if isinstance(form.arguments, Tags):
            self._tags = _TagsReader(form.arguments, special_tokens, self._close[:1])
            self._close = self._close[1:]
        opening = "".join(self._begin)
        self.first = opening[0] if opening and opening[0] != WORD else None
        # A bracket or a short word is too common in prose to begin a call there.
        self._has_markup = len(opening) > 2 or any(map(is_placeholder, opening))
        self.anywhere = self._has_markup and self.first is not None

    def read(self, state: ParserState) -> Reading[None]:
        cursor = state.cursor
        is_meant_as_call = self.first is not None and is_placeholder(self.first)
        try:
            yield from _expect(cursor, self._begin)
            is_meant_as_call = self.anywhere
            yield from self._read_call(state)
        except ParseError:
            state.has_broken_call |= is_meant_as_call
            raise
        while self._form.next and not (yield from self._is_at_end(cursor)):
            if not (yield from _comes_next(cursor, self._next)):
                break
            yield from _expect(cursor, self._next)
            if (yield from self._is_at_end(cursor)):
                break
            try:
                yield from self._read_call(state)
            except ParseError:  # the earlier calls stand
                state.has_broken_call = True
                state.send_text(cursor.cut())
                return
        yield from _drop_markup(cursor, self._end)

    def _is_at_end(self, cursor: Cursor) -> Reading[bool]:
        """Say whether the text or the list of calls ends here."""
        here = cursor.offset
        yield from cursor.skip_space()
        char = yield from cursor.peek()
        cursor.seek(here)
        if not char:
            return True
        return bool(self._end) and (yield from _comes_next(cursor, self._end))

    def _read_call(self, state: ParserState) -> Reading[None]:
        cursor = state.cursor
        call = state.new_call()
        style = self._form.arguments
        loose = style not in ("object", "json")
        values = ValueReader(cursor, state.special_tokens.spell, loose=loose, quote=self._quote)
        yield from cursor.skip_space()
        if style == "object":
            yield from self._read_object(state, values, call)
        else:
            name = yield from cursor.read(_NAME)
            numbered = _NUMBERED_NAME.fullmatch(name)
            if numbered and name not in state.tools.allowed:
                name = numbered[1]
            self._set_name(state, call, name)
            yield from _expect(cursor, self._middle)
            state.is_in_arguments = True
            if self._tags:
                yield from self._tags.read(state, call)
            elif style == "json":
                yield from _read_json_arguments(state, values, call)
            else:
                yield from self._read_keyword_arguments(state, values, call)
        state.send_calls([call])
        yield from _drop_markup(cursor, self._close)

    def _set_name(self, state: ParserState, call: PartialToolCall, name: object) -> None:
        if not name or not isinstance(name, str) or call.name:
            raise ParseError
        is_allowed = name in state.tools.allowed
        # A call in markup is read to its end, so that nothing in its arguments passes for a call.
        if not (is_allowed or self._has_markup):
            raise ParseError
        call.name = name
        call.may_stream = is_allowed and not state.tools.is_checked(name)

    def _read_object(
        self, state: ParserState, values: ValueReader, call: PartialToolCall
    ) -> Reading[None]:
        """Read a call that is one JSON object, in any of the shapes that models give it."""
        cursor = state.cursor
        keys: list[str] = []
        extras: dict[str, object] = {}

        def read_member(key: str) -> Reading[None]:
            is_first = not keys
            may_nest = key == "function" and key not in keys
            keys.append(key)
            if key in NAME_KEYS:
                name = yield from values.parse()
                self._set_name(state, call, name)
            elif key in ARGUMENT_KEYS:
                yield from _read_json_arguments(state, values, call)
            elif may_nest and (yield from cursor.take_after_space("{")):  # OpenAI's shape
                yield from values.read_members(_discard, "}", ":", read_member)
            elif is_first and self._has_markup and key in state.tools.allowed:  # {NAME: ARGUMENTS}
                self._set_name(state, call, key)
                yield from _read_json_arguments(state, values, call)
            elif self._has_markup or key in _LABEL_KEYS or not is_first:
                extras[key] = yield from values.parse()
            else:
                raise ParseError  # an answer in JSON, which need not wait

        yield from cursor.expect("{")
        yield from values.read_members(_discard, "}", ":", read_member)
        if not (call.arguments or self._has_markup):
            raise ParseError
        check_nothing_is_lost(state, call, extras)

    def _read_keyword_arguments(
        self, state: ParserState, values: ValueReader, call: PartialToolCall
    ) -> Reading[None]:
        """Read arguments such as `(days=2)` or `{days:2}`."""
        cursor = state.cursor
        parameters = ParameterTypes(state.tools.parameters(call.name))

        def read_member(key: str) -> Reading[None]:
            types = parameters.types_of(key)
            yield from cursor.skip_space()
            char = yield from cursor.peek()
            is_quoted = char in ('"', "'", self._quote[:1])
            if is_quoted and types and "string" not in types:  # as these models often write
                text = yield from values.parse()
                call.write(as_json(typed(text, types)))
            else:
                yield from values.read(call.write)

        opener, closer, assign = "()=" if self._form.arguments == "python" else "{}:"
        yield from cursor.expect(opener)
        yield from values.read_members(call.write, closer, assign, read_member)


class _TagsReader:
    """Reads arguments that are plain text between tags, up to the atom that closes the call."""

    def __init__(self, tags: Tags, special_tokens: SpecialTokens, call_close: Atoms) -> None:
        self._call_close = call_close
        self._string_word = tags.string_word
        self._on_own_lines = tags.middle.endswith("\n")
        self._key_open = _atoms(tags.open, special_tokens)
        self._key_close = _atoms(tags.middle, special_tokens)
        self._value_close = special_tokens.to_placeholders(tags.close).strip()
        self._next_key = "\n" + special_tokens.to_placeholders(tags.open).strip()
        self._key_run = re.compile(f"[^\n\ud800-\udfff{re.escape(self._key_close[0][0])}]*")
        self._value_run = re.compile(f"[^\n{re.escape(self._value_close[0])}]*")

    def read(self, state: ParserState, call: PartialToolCall) -> Reading[None]:
        cursor = state.cursor
        parameters = ParameterTypes(state.tools.parameters(call.name))
        keys: set[str] = set()

        def is_expected(key: str) -> bool:
            return key in parameters and key not in keys

        call.write("{")
        while (yield from _comes_next(cursor, self._key_open)):
            yield from _expect(cursor, self._key_open)
            key = yield from self._read_key(cursor)
            if key in keys:
                raise ParseError  # a client would keep only one of its values
            word = yield from _expect(cursor, self._key_close)
            types = parameters.types_of(key)
            if word and word == self._string_word:
                types = {"string"}
            elif word:
                types = (types - {"string"}) or {"any"}
            separator = ", " if keys else ""
            call.write(f"{separator}{as_json(key)}: ")
            keys.add(key)
            value = _TextValue(call.write, types)
            yield from self._read_value(state, value.write, is_expected)
            value.finish()
        yield from _expect(cursor, self._call_close)  # without it, more arguments may have been cut
        call.write("}")

    def _read_key(self, cursor: Cursor) -> Reading[str]:
        key = yield from cursor.read(self._key_run)
        if not key.strip():
            raise ParseError
        return key.strip()

    def _read_value(
        self, state: ParserState, write: Write, is_expected: Callable[[str], bool]
    ) -> Reading[None]:
        cursor = state.cursor
        spell = state.special_tokens.spell
        if self._on_own_lines:
            yield from cursor.take("\n")
        while True:
            yield from cursor.stream(self._value_run, lambda text: write(spell(text)))
            here = cursor.offset
            if (yield from self._take_value_close(cursor)):
                return
            cursor.seek(here)
            # Models also forget the closing tag, and go on to the next argument.
            if (yield from cursor.take(self._next_key)):
                key = yield from self._read_key(cursor)
                cursor.seek(here)
                if is_expected(key):
                    return
            char = yield from cursor.next()
            write(spell(char))

    def _take_value_close(self, cursor: Cursor) -> Reading[bool]:
        """Read a value's closing tag. A value may hold that tag, so markup must follow it."""
        if self._on_own_lines:
            yield from cursor.take("\n")
        if not (yield from cursor.take(self._value_close)):
            return False
        if (yield from _comes_next(cursor, self._key_open)):
            return True
        return (yield from _comes_next(cursor, self._call_close))


class _TextValue:
    """Writes a plain-text value as JSON: a string as it comes, and any other once it is whole."""

    def __init__(self, write: Write, types: set[str]) -> None:
        self._write = write
        self._types = types
        self._is_string = types - {"null"} == {"string"}
        self._is_streaming = False
        self._held: list[str] = []

    def write(self, text: str) -> None:
        if self._is_streaming:
            self._write(as_json(text)[1:-1])
            return
        self._held.append(text)
        if self._is_string:
            start = "".join(self._held)
            if not any(null.startswith(start) for null in _NULLS):
                self._write(as_json(start)[:-1])
                self._is_streaming = True

    def finish(self) -> None:
        if self._is_streaming:
            self._write('"')
        else:
            self._write(as_json(typed("".join(self._held), self._types)))


def check_nothing_is_lost(
    state: ParserState, call: PartialToolCall, extras: Mapping[str, object]
) -> None:
    """Raise `ParseError` if a call has more than labels beside its name and arguments."""
    if not extras:
        return
    parameters = ParameterTypes(state.tools.parameters(call.name))
    for key, value in extras.items():
        if value in (None, "", {}, []) or (key, value) == ("type", "function"):
            continue
        is_misplaced_argument = key in parameters and f'"{key}": ' not in call.arguments
        if key not in _LABEL_KEYS or is_misplaced_argument or isinstance(value, dict | list):
            raise ParseError


def _discard(text: str) -> None:
    """Write nothing, for the parts of a call's object that are not its arguments."""


def _read_json_arguments(
    state: ParserState, values: ValueReader, call: PartialToolCall
) -> Reading[None]:
    """Read arguments that are an object, or an object that the model has put in a string."""
    state.is_in_arguments = True
    yield from state.cursor.skip_space()
    if call.arguments:
        raise ParseError
    if (yield from state.cursor.peek()) == "{":
        yield from values.read(call.write)
        return
    value = yield from values.parse()
    if isinstance(value, str):
        value = parse_value(value, loose=False)
    if isinstance(value, dict):
        call.write(as_json(value))
    elif value is not None:
        raise ParseError


def _atoms(markup: str, special_tokens: SpecialTokens) -> Atoms:
    return ATOM.findall(special_tokens.to_placeholders(markup))


def _expect(cursor: Cursor, atoms: Atoms) -> Reading[str]:
    """Read this markup or raise `ParseError`. Return what stood for its last WORD."""
    word = ""
    may_skip = 0
    for atom in atoms:
        if atom == ANYTHING:
            may_skip = _MAX_ANYTHING
        elif atom == WORD:
            yield from cursor.skip_space()
            word = yield from cursor.read(_NAME)
        else:
            while not (yield from cursor.take_after_space(atom)):
                if not may_skip:
                    raise ParseError
                yield from cursor.next()
                may_skip -= 1
            may_skip = 0
    return word


def _comes_next(cursor: Cursor, atoms: Atoms) -> Reading[bool]:
    """Say whether this markup comes next, without reading it."""
    here = cursor.offset
    try:
        yield from _expect(cursor, atoms)
    except ParseError:
        return False
    finally:
        cursor.seek(here)
    return True


def _drop_markup(cursor: Cursor, atoms: Atoms) -> Reading[None]:
    """Drop the markup that follows a call. Any of it may be missing, or cut off by the end."""
    cursor.cut()
    for atom in atoms:
        if not (yield from cursor.take_after_space(atom)):
            if cursor.ended and atom.startswith(cursor.ahead()):
                cursor.advance(len(cursor.ahead()))
            else:
                cursor.seek(0)
        cursor.cut()
