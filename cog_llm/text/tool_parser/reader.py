"""Reading the calls of one format, from where they may begin."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from ..special_tokens import Marks, is_mark
from ..tool_calls import PartialToolCall
from .cursor import SPACE, Broken, Cursor, Reading, Write
from .format import ANYTHING, ATOM, WORD, CallFormat, Tags
from .state import ParserState
from .types import Parameters, typed
from .values import ValueReader, as_json, literal

NAME_KEYS = ("name", "tool_name")
ARGUMENT_KEYS = ("arguments", "parameters", "args")
_LABEL_KEYS = ("id", "type", "function", "tool_call_id", "index")
_NAME = re.compile(r"[\w.:-]*")
_NUMBERED = re.compile(r"(?:functions\.)?(.+?)(?::\d+)?")  # as Kimi writes a name
_MAX_ANYTHING = 100
_NULLS = ("null", "None")

Atoms = Sequence[str]


class CallReader(Protocol):
    first: str | None  # the character that begins it, or None for any
    anywhere: bool  # or else only before any other text

    def read(self, scene: ParserState) -> Reading[None]:
        """Raises `Broken` if not even one call could be read."""


class FormatReader:
    def __init__(self, form: CallFormat, marks: Marks) -> None:
        def atoms(markup: str) -> Atoms:
            return ATOM.findall(marks.mark(markup))

        self._form = form
        self._quote = marks.mark(form.quote)
        self._begin = atoms(form.begin)
        self._middle = atoms(form.middle)
        self._close = atoms(form.close)
        self._next = atoms(form.next)
        self._end = atoms(form.end)
        tags = form.arguments
        if isinstance(tags, Tags):
            self._key_open = atoms(tags.open)
            self._key_close = atoms(tags.middle)
            self._value_close = marks.mark(tags.close).strip()
            self._next_key = "\n" + marks.mark(tags.open).strip()
            self._on_own_lines = tags.middle.endswith("\n")
            self._plain = re.compile(f"[^\n{re.escape(self._value_close[0])}]*")
        lead = self._begin[0] if self._begin else ""
        self.first: str | None = lead[0] if lead and lead != WORD else None
        # A bracket or a short word is too common in prose to begin a call there.
        self._is_marked = len("".join(self._begin)) > 2 or any(map(is_mark, "".join(self._begin)))
        self.anywhere = self._is_marked and self.first is not None

    def read(self, scene: ParserState) -> Reading[None]:
        cursor = scene.cursor
        is_markup = self.first is not None and is_mark(self.first)
        try:
            yield from _expect(cursor, self._begin)
            is_markup = self.anywhere
            yield from self._call(scene)
        except Broken:
            scene.has_broken |= is_markup
            raise
        while self._form.next and not (yield from self._is_at_end(cursor)):
            if not (yield from _sees(cursor, self._next)):
                break
            yield from _expect(cursor, self._next)
            if (yield from self._is_at_end(cursor)):
                break
            try:
                yield from self._call(scene)
            except Broken:
                scene.has_broken = True
                scene.send_text(cursor.cut())
                return
        yield from _pass_over(cursor, self._end)

    def _is_at_end(self, cursor: Cursor) -> Reading[bool]:
        here = cursor.offset
        yield from cursor.run(SPACE)
        has_more = yield from cursor.peek()
        cursor.seek(here)
        return not has_more or (bool(self._end) and (yield from _sees(cursor, self._end)))

    def _call(self, scene: ParserState) -> Reading[None]:
        draft = scene.new_draft()
        style = self._form.arguments
        close = self._close
        loose = style not in ("object", "json")
        values = ValueReader(scene.cursor, scene.marks.spell, loose=loose, quote=self._quote)
        yield from scene.cursor.run(SPACE)
        if style == "object":
            yield from self._object(scene, values, draft)
        else:
            name = yield from scene.cursor.run(_NAME)
            if name not in scene.offer.allowed and (match := _NUMBERED.fullmatch(name)):
                name = match[1]
            self._name(scene, draft, name)
            yield from _expect(scene.cursor, self._middle)
            scene.is_in_arguments = True
            if isinstance(style, Tags):
                yield from self._tagged(scene, draft, style)
                close = close[1:]
            else:
                yield from self._bracketed(scene, values, draft)
        scene.deliver([draft])
        yield from _pass_over(scene.cursor, close)

    def _name(self, scene: ParserState, draft: PartialToolCall, name: object) -> None:
        is_offered = name in scene.offer.allowed
        # A marked call is read to its end, so that nothing in its arguments passes for a call.
        if (
            not (name and isinstance(name, str))
            or draft.name
            or not (is_offered or self._is_marked)
        ):
            raise Broken
        draft.name = name
        draft.may_stream = is_offered and not scene.offer.is_checked(name)

    def _object(
        self, scene: ParserState, values: ValueReader, draft: PartialToolCall
    ) -> Reading[None]:
        cursor = scene.cursor
        keys = []
        labels: dict[str, object] = {}

        def member(key: str) -> Reading[None]:
            keys.append(key)
            if key in NAME_KEYS:
                self._name(scene, draft, (yield from values.parsed()))
            elif key in ARGUMENT_KEYS:
                scene.is_in_arguments = True
                yield from _arguments(cursor, values, draft)
            elif key == "function" and keys.count(key) == 1 and (yield from cursor.take_next("{")):
                yield from values.members(_discard, "}", ":", member)
            elif keys == [key] and self._is_marked and key in scene.offer.allowed:
                self._name(scene, draft, key)
                scene.is_in_arguments = True
                yield from _arguments(cursor, values, draft)
            elif self._is_marked or key in _LABEL_KEYS or keys[1:]:
                labels[key] = yield from values.parsed()
            else:
                raise Broken  # an answer in JSON, which need not wait

        yield from cursor.expect("{")
        yield from values.members(_discard, "}", ":", member)
        if not (draft.arguments or self._is_marked):
            raise Broken
        check_only_labels(scene, draft, labels)

    def _bracketed(
        self, scene: ParserState, values: ValueReader, draft: PartialToolCall
    ) -> Reading[None]:
        if self._form.arguments == "json":
            yield from _arguments(scene.cursor, values, draft)
            return
        parameters = Parameters(scene.offer.parameters(draft.name))

        def member(key: str) -> Reading[None]:
            kinds = parameters.kinds(key)
            yield from scene.cursor.run(SPACE)
            is_quoted = (yield from scene.cursor.peek()) in ('"', "'", self._quote[:1])
            if is_quoted and kinds and "string" not in kinds:  # as these models often write
                draft.write(as_json(typed((yield from values.parsed()), kinds)))
            else:
                yield from values.value(draft.write)

        opener, closer, assign = "()=" if self._form.arguments == "python" else "{}:"
        yield from scene.cursor.expect(opener)
        yield from values.members(draft.write, closer, assign, member)

    def _tagged(self, scene: ParserState, draft: PartialToolCall, tags: Tags) -> Reading[None]:
        cursor = scene.cursor
        parameters = Parameters(scene.offer.parameters(draft.name))
        keys: set[str] = set()
        draft.write("{")
        while (yield from _sees(cursor, self._key_open)):
            yield from _expect(cursor, self._key_open)
            key = yield from self._key(scene)
            if key in keys:
                raise Broken  # a client would keep only one of its values
            word = yield from _expect(cursor, self._key_close)
            kinds = parameters.kinds(key)
            if word:
                kinds = {"string"} if word == tags.text_word else kinds - {"string"} or {"any"}
            draft.write(f"{', ' if keys else ''}{as_json(key)}: ")
            keys.add(key)
            value = _TextValue(draft.write, kinds)
            yield from self._value(scene, value.write, lambda k: k in parameters and k not in keys)
            value.finish()
        yield from _expect(cursor, self._close[:1])  # without it, more arguments may have been cut
        draft.write("}")

    def _key(self, scene: ParserState) -> Reading[str]:
        run = re.compile(f"[^\n\ud800-\udfff{re.escape(self._key_close[0][0])}]*")
        key = (yield from scene.cursor.run(run)).strip()
        if key:
            return key
        raise Broken

    def _value(
        self, scene: ParserState, write: Write, is_due: Callable[[str], bool]
    ) -> Reading[None]:
        """A value may hold its own closing tag, so that counts only before what can follow it."""
        cursor = scene.cursor
        if self._on_own_lines:
            yield from cursor.take("\n")
        while True:
            yield from cursor.stream(self._plain, lambda text: write(scene.marks.spell(text)))
            here = cursor.offset
            if self._on_own_lines:
                yield from cursor.take("\n")
            if (yield from cursor.take(self._value_close)) and (
                (yield from _sees(cursor, self._key_open))
                or (yield from _sees(cursor, self._close[:1]))
            ):
                return
            cursor.seek(here)
            # Models also forget the tag, and go on to the next argument.
            if (yield from cursor.take(self._next_key)) and is_due((yield from self._key(scene))):
                cursor.seek(here)
                return
            cursor.seek(here)
            write(scene.marks.spell((yield from cursor.next())))


class _TextValue:
    """A string is written as it comes. Any other value must be whole before it can be typed."""

    def __init__(self, write: Write, kinds: set[str]) -> None:
        self._write = write
        self._kinds = kinds
        self._is_string = kinds - {"null"} == {"string"}
        self._held: list[str] | None = []

    def write(self, text: str) -> None:
        if self._held is None:
            self._write(as_json(text)[1:-1])
            return
        self._held.append(text)
        if self._is_string and not any(n.startswith("".join(self._held)) for n in _NULLS):
            self._write(as_json("".join(self._held))[:-1])
            self._held = None

    def finish(self) -> None:
        held = self._held
        self._write('"' if held is None else as_json(typed("".join(held), self._kinds)))


def check_only_labels(
    scene: ParserState, draft: PartialToolCall, others: Mapping[str, object]
) -> None:
    """Raise `Broken` if a call's object has a value beside its arguments that would be lost."""
    parameters = Parameters(scene.offer.parameters(draft.name)) if others else None
    for key, value in others.items():
        if value in (None, "", {}, []) or (key, value) == ("type", "function"):
            continue
        is_misplaced = parameters and key in parameters and f'"{key}": ' not in draft.arguments
        if key not in _LABEL_KEYS or is_misplaced or isinstance(value, dict | list):
            raise Broken


def _discard(text: str) -> None:
    """For the parts of a call's object that we have no use for."""


def _arguments(cursor: Cursor, values: ValueReader, draft: PartialToolCall) -> Reading[None]:
    """An object, or one that the model has put in a string."""
    yield from cursor.run(SPACE)
    if draft.arguments:
        raise Broken
    if (yield from cursor.peek()) == "{":
        yield from values.value(draft.write)
        return
    value = yield from values.parsed()
    value = literal(value, loose=False) if isinstance(value, str) else value
    if isinstance(value, dict):
        draft.write(as_json(value))
    elif value is not None:
        raise Broken


def _expect(cursor: Cursor, atoms: Atoms) -> Reading[str]:
    """Returns what stood for the last WORD."""
    word = ""
    slack = 0
    for atom in atoms:
        if atom == ANYTHING:
            slack = _MAX_ANYTHING
        elif atom == WORD:
            yield from cursor.run(SPACE)
            word = yield from cursor.run(_NAME)
        else:
            while not (yield from cursor.take_next(atom)):
                if not slack:
                    raise Broken
                yield from cursor.next()
                slack -= 1
            slack = 0
    return word


def _sees(cursor: Cursor, atoms: Atoms) -> Reading[bool]:
    here = cursor.offset
    try:
        yield from _expect(cursor, atoms)
    except Broken:
        return False
    finally:
        cursor.seek(here)
    return True


def _pass_over(cursor: Cursor, atoms: Atoms) -> Reading[None]:
    """Drop the markup that follows a call. Any of it may be missing, or cut off by the end."""
    cursor.cut()
    for atom in atoms:
        if not (yield from cursor.take_next(atom)):
            is_cut_off = cursor.ended and atom.startswith(cursor.ahead())
            cursor.seek(cursor.offset + len(cursor.ahead()) if is_cut_off else 0)
        cursor.cut()
