"""Telling a reply's thought from its answer, as it streams.

A thought opens before the answer has begun. Only a special token opens one later, so an answer can
talk about `<think>`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from .special_tokens import Hit, Marker, Marks, Pattern, earliest, is_mark, marker

OPEN = "<think>"
CLOSE = "</think>"
_MAX_SPACE = 16  # a reply that starts with more has begun its answer

Spelling = str | Pattern


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    name: str
    opens: Sequence[Spelling]  # with none, every reply starts as a thought
    closes: Sequence[Spelling]
    closing: str  # what we write to end a thought
    lead: str = ""  # what the model writes between that and an answer
    headers: Sequence[Spelling] = ()  # markup before an answer or a call
    footers: Sequence[Spelling] = ()  # markup after an answer
    wrapper: tuple[str, str] | None = None  # tags around an answer that follows a thought
    hints: Sequence[str] = ()  # a chat template with one of these is of this format

    def spellings(self) -> Iterator[str]:
        wrapper = self.wrapper or ()
        for given in (*self.opens, *self.closes, *self.headers, *self.footers, *wrapper):
            yield given if isinstance(given, str) else given.text


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str  # without the space around the whole thought
    inline: str  # all that the reply as one text has in its place


class Start(Enum):
    """Where the prompt leaves off."""

    BEFORE = auto()
    IN_REASONING = auto()
    AFTER_REASONING = auto()
    IN_ANSWER = auto()


class ReasoningMarkers:
    """A format, ready for one tokenizer."""

    def __init__(self, form: ReasoningFormat, marks: Marks) -> None:
        def prepared(given: Sequence[Spelling]) -> list[Marker]:
            return [marker(item, marks) for item in given]

        self.form = form
        self.marks = marks
        self.opens = prepared(form.opens)
        self.closes = prepared(form.closes)
        self.footers = prepared(form.footers)
        self.wrapper = prepared(form.wrapper or ())
        self.at_start = self.opens + prepared(form.headers) + self.footers
        self.after_reasoning = self.at_start + self.closes + self.wrapper[:1]
        self.in_answer = [m for m in self.at_start if m.is_token or m in self.footers]

    def start_after(self, prompt: str, begun: str = "") -> Start:
        """`begun` is the part of the reply that the caller has written at the prompt's end."""
        begun = begun.strip()
        if begun:
            splitter = ReasoningParser(self, self.start_after(prompt.rpartition(begun)[0]))
            splitter.feed(begun)
            if splitter.thinking:
                return Start.IN_REASONING
            return Start.AFTER_REASONING if splitter.is_after_reasoning else Start.IN_ANSWER
        tail = self.marks.mark(prompt[-200:])
        for start, markers in (
            (Start.AFTER_REASONING, self.closes),
            (Start.IN_REASONING, self.opens),
        ):
            if any(_ends_with(tail, item) for item in markers):
                return start
        return Start.BEFORE if self.opens else Start.IN_REASONING


def _ends_with(text: str, item: Marker) -> bool:
    while span := item.search(text, True):
        text = text[span[1] :]
        if not text.strip():
            return True
    return False


class ReasoningParser:
    def __init__(self, markers: ReasoningMarkers, start: Start, opening: str = OPEN) -> None:
        """`opening` is how the reply as one text shows a thought that the prompt opened."""
        self.thinking = self.has_reasoned = self.has_answered = False
        self.held = ""  # it may be the start of a marker
        self._markers = markers
        self._out: list[str | Reasoning] = []
        self._space = ""  # before a thought's next word, or before the answer
        self._is_blank = True  # the thought so far
        self._follows_reasoning = start is Start.AFTER_REASONING
        self._follows_footer = self._ended = False
        self._in_answer = markers.in_answer
        self._state: Callable[[ReasoningParser, str], str] = ReasoningParser._between
        if start is Start.IN_REASONING:
            self._open(opening)
        elif start is Start.IN_ANSWER:
            self._begin_answer()

    @property
    def is_idle(self) -> bool:
        """Whether all that comes before the next special token is the answer's."""
        is_free = self._state is ReasoningParser._answer and not self.held
        return is_free and all(item.is_token for item in self._in_answer)

    @property
    def is_after_reasoning(self) -> bool:
        """Between a thought and its answer."""
        return self.has_reasoned and self._follows_reasoning and not self.thinking

    def feed(self, text: str) -> list[str | Reasoning]:
        text = self.held + text
        self.held = ""
        while text:
            text = self._state(self, text)
        out = self._out
        self._out = []
        return out

    def would_answer(self, text: str) -> bool:
        """Whether this text would begin the answer."""
        trial = object.__new__(ReasoningParser)
        vars(trial).update(vars(self), _out=[])
        trial.feed(text)
        return trial.has_answered

    def think(self, text: str) -> list[str | Reasoning]:
        """Take a piece of a thought that an engine has told from the answer itself."""
        if not self.thinking:
            self._open(OPEN)
        self._add_reasoning(text)
        return self.feed("")

    def end_reasoning(self) -> None:
        if self.thinking:
            self._out.append(Reasoning("", CLOSE))
            self.thinking = False
            self._follows_reasoning = True
            self._space = ""
            self._state = ReasoningParser._between

    def finish(self) -> list[str | Reasoning]:
        self._ended = True
        out = self.feed("")
        self.end_reasoning()
        if self._follows_reasoning:
            self._skip_space()
        elif self._space and not self._follows_footer:
            self._out.append(self._space)
        return out + self.feed("")

    def _between(self, text: str) -> str:
        """Before a thought or an answer, where markup may come."""
        rest = text.lstrip()
        markers = self._markers
        self._space += text[: len(text) - len(rest)]
        if len(self._space) > _MAX_SPACE and not (self._follows_reasoning or self._follows_footer):
            self._begin_answer()
            return rest
        if not rest:
            return ""
        expected = markers.after_reasoning if self._follows_reasoning else markers.at_start
        hit = self._find_markup(expected, rest)
        if hit is None or hit.start:
            self._begin_answer()
            return rest
        if hit.end is None:
            self.held = "" if self._ended else rest
            return ""
        if hit.marker in markers.opens:
            self._open(self._space + OPEN)
        else:
            self._skip_space()
            if hit.marker in markers.wrapper:
                self._in_answer = markers.in_answer + markers.wrapper[1:]
        return rest[hit.end :]

    def _find_markup(self, markers: Sequence[Marker], text: str) -> Hit | None:
        """What starts with a special token is markup, even if the reply ends inside it."""
        hit = earliest(markers, text, False)
        if hit and hit.end is None and self._ended:
            return earliest(markers, text, True) or (hit if is_mark(text[hit.start]) else None)
        return hit

    def _skip_space(self) -> None:
        if self._space and self._follows_reasoning:
            self._out.append(Reasoning("", self._space))
        self._space = ""

    def _open(self, inline: str) -> None:
        self._out.append(Reasoning("", inline))
        self.thinking = self.has_reasoned = self._is_blank = True
        self._state = ReasoningParser._thought
        self._space = ""

    def _thought(self, text: str) -> str:
        if self._is_blank:  # some models open the thought that the prompt has opened
            rest = text.lstrip()
            self._add_reasoning(text[: len(text) - len(rest)])
            text = rest
            hit = earliest(self._markers.opens, rest, self._ended)
            if hit and not hit.start:
                self.held = "" if hit.end else text
                return text[hit.end :] if hit.end else ""
        hit = earliest(self._markers.closes, text, self._ended)
        self._add_reasoning(text[: hit.start] if hit else text)
        if hit is None or hit.end is None:
            self.held = text[hit.start :] if hit else ""
            return ""
        self.end_reasoning()
        return text[hit.end :]

    def _add_reasoning(self, text: str) -> None:
        words = text.rstrip()
        if words:
            shown = words.lstrip() if self._is_blank else self._space + words
            self._out.append(Reasoning(shown, text))
            self._space = text[len(words) :]
            self._is_blank = False
        elif text:
            self._out.append(Reasoning("", text))
            self._space += text

    def _begin_answer(self) -> None:
        kept = self._space
        if self._follows_reasoning and not self.has_answered:
            # The blank lines after a thought go, and the first line's indentation stays.
            self._space, newline, kept = kept.rpartition("\n")
            self._space, kept = (self._space + newline, kept) if newline else (kept, "")
            self._skip_space()
        self._out += [kept] if kept else []
        self._space = ""
        self._state = ReasoningParser._answer
        self.has_answered = True
        self._follows_reasoning = False
        self._follows_footer = False

    def _answer(self, text: str) -> str:
        hit = self._find_markup(self._in_answer, text)
        answer = text[: hit.start] if hit else text
        if answer:
            self._out.append(answer)
        if hit is None or hit.end is None:
            self.held = text[hit.start :] if hit and not self._ended else ""
            return ""
        if hit.marker in self._markers.opens:
            self._open(OPEN)
        else:
            self._state = ReasoningParser._between
            self._follows_footer = True
            self._in_answer = self._markers.in_answer
        return text[hit.end :]
