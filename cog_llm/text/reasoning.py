"""Separating a reply's reasoning from its answer, as it streams.

Reasoning opens before the answer has begun. Only a special token opens it later, so an answer can
talk about `<think>`.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from .markers import Marker, MarkerMatch, Spelling, compile_markers, find_first, text_of
from .special_tokens import SpecialTokens, is_placeholder

OPEN = "<think>"
CLOSE = "</think>"
_MAX_SPACE = 16  # a reply that starts with more has begun its answer


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    """The markup that a model writes around its reasoning and its answer."""

    name: str
    opens: Sequence[Spelling]  # with none, every reply starts with reasoning
    closes: Sequence[Spelling]
    closing: str  # what we write to end the reasoning
    lead: str = ""  # what the model writes between that and an answer
    headers: Sequence[Spelling] = ()  # markup before an answer or a call
    footers: Sequence[Spelling] = ()  # markup after an answer
    wrapper: tuple[str, str] | None = None  # tags around an answer that follows reasoning
    hints: Sequence[str] = ()  # a chat template with one of these is of this format

    def spellings(self) -> Iterator[str]:
        """Yield the text of all its markup."""
        wrapper = self.wrapper or ()
        yield from map(text_of, (*self.opens, *self.closes, *self.headers, *self.footers, *wrapper))


@dataclass(frozen=True, slots=True)
class Reasoning:
    """A piece of a reply's reasoning."""

    text: str  # without markup, and without the space around the whole reasoning
    inline: str  # what stands in its place when the reply is given as one text


class ReplyStart(Enum):
    """Where in the reply the prompt leaves off."""

    BEFORE = auto()
    IN_REASONING = auto()
    AFTER_REASONING = auto()
    IN_ANSWER = auto()


class ReasoningMarkers:
    """A reasoning format, compiled for one tokenizer."""

    def __init__(self, form: ReasoningFormat, special_tokens: SpecialTokens) -> None:
        self.form = form
        self.special_tokens = special_tokens
        self.opens = compile_markers(form.opens, special_tokens)
        self.closes = compile_markers(form.closes, special_tokens)
        self.wrapper = compile_markers(form.wrapper or (), special_tokens)
        headers = compile_markers(form.headers, special_tokens)
        footers = compile_markers(form.footers, special_tokens)
        # What to look for in each part of a reply.
        self.at_start = self.opens + headers + footers
        self.after_reasoning = self.at_start + self.closes + self.wrapper[:1]
        self.in_answer = [m for m in self.at_start if m.is_token or m in footers]

    def start_after(self, prompt: str, prefill: str = "") -> ReplyStart:
        """Say where a prompt leaves off. It ends with `prefill`, if the caller began the reply."""
        prefill = prefill.strip()
        if prefill:
            parser = ReasoningParser(self, self.start_after(prompt.rpartition(prefill)[0]))
            parser.feed(prefill)
            if parser.thinking:
                return ReplyStart.IN_REASONING
            return ReplyStart.AFTER_REASONING if parser.is_after_reasoning else ReplyStart.IN_ANSWER
        tail = self.special_tokens.to_placeholders(prompt[-200:])
        if any(_ends_with(tail, marker) for marker in self.closes):
            return ReplyStart.AFTER_REASONING
        if not self.opens or any(_ends_with(tail, marker) for marker in self.opens):
            return ReplyStart.IN_REASONING
        return ReplyStart.BEFORE


def _ends_with(text: str, marker: Marker) -> bool:
    while span := marker.search(text, ended=True):
        text = text[span[1] :]
        if not text.strip():
            return True
    return False


class ReasoningParser:
    """Splits one reply into pieces of `Reasoning` and strings of its answer.

    It has three states: `_between`, `_in_reasoning` and `_in_answer`. Each is a method that takes
    what it can of the text, and returns the rest for the next state.
    """

    def __init__(self, markers: ReasoningMarkers, start: ReplyStart, opening: str = OPEN) -> None:
        """Begin where the prompt leaves off. If that is in reasoning, `opening` shows it inline."""
        self.thinking = False
        self.has_reasoned = False
        self.held = ""  # it may be the start of a marker
        self._markers = markers
        self._answer_markers = markers.in_answer
        self._state: Callable[[ReasoningParser, str], str] = ReasoningParser._between
        self._output: list[str | Reasoning] = []
        self._space = ""  # before the reasoning's next word, or before the answer
        self._is_blank = True  # the reasoning so far
        self._has_answered = False
        self._follows_reasoning = start is ReplyStart.AFTER_REASONING
        self._follows_footer = False
        self._ended = False
        if start is ReplyStart.IN_REASONING:
            self._begin_reasoning(opening)
        elif start is ReplyStart.IN_ANSWER:
            self._begin_answer()

    @property
    def is_idle(self) -> bool:
        """Whether all the text up to the next special token is sure to be the answer's."""
        if self._state is not ReasoningParser._in_answer or self.held:
            return False
        return all(marker.is_token for marker in self._answer_markers)

    @property
    def is_after_reasoning(self) -> bool:
        """Whether the reasoning has ended, and the answer has not begun."""
        return self.has_reasoned and self._follows_reasoning and not self.thinking

    def feed(self, text: str) -> list[str | Reasoning]:
        """Take more of the reply, and return the parts that are now certain."""
        text = self.held + text
        self.held = ""
        while text:
            text = self._state(self, text)
        output = self._output
        self._output = []
        return output

    def feed_reasoning(self, text: str) -> list[str | Reasoning]:
        """Take a piece of reasoning that the engine has itself separated from the answer."""
        if not self.thinking:
            self._begin_reasoning(OPEN)
        self._add_reasoning(text)
        return self.feed("")

    def would_answer(self, text: str) -> bool:
        """Say whether this text would begin the answer, without taking it."""
        trial = copy.copy(self)
        trial._output = []
        trial.feed(text)
        return trial._has_answered

    def end_reasoning(self) -> None:
        if self.thinking:
            self._output.append(Reasoning("", CLOSE))
            self.thinking = False
            self._follows_reasoning = True
            self._space = ""
            self._state = ReasoningParser._between

    def finish(self) -> list[str | Reasoning]:
        """Close any open reasoning, and return all that was held back."""
        self._ended = True
        output = self.feed("")
        self.end_reasoning()
        if self._follows_reasoning:
            self._skip_space()
        elif self._space and not self._follows_footer:
            self._output.append(self._space)
        return output + self.feed("")

    def _between(self, text: str) -> str:
        """Read the space and markup that come before reasoning or an answer."""
        markers = self._markers
        rest = text.lstrip()
        self._space += text.removesuffix(rest)
        if len(self._space) > _MAX_SPACE and not (self._follows_reasoning or self._follows_footer):
            self._begin_answer()
            return rest
        if not rest:
            return ""
        expected = markers.after_reasoning if self._follows_reasoning else markers.at_start
        match = self._find_markup(expected, rest)
        if match is None or match.start > 0:
            self._begin_answer()
            return rest
        if match.end is None:
            self.held = "" if self._ended else rest
            return ""
        if match.marker in markers.opens:
            self._begin_reasoning(self._space + OPEN)
        else:
            self._skip_space()
            if match.marker in markers.wrapper:
                self._answer_markers = markers.in_answer + markers.wrapper[1:]
        return rest[match.end :]

    def _in_reasoning(self, text: str) -> str:
        """Read reasoning up to its closing marker."""
        if self._is_blank:  # some models open it again, though the prompt has done so
            rest = text.lstrip()
            self._add_reasoning(text.removesuffix(rest))
            text = rest
            match = find_first(self._markers.opens, text, self._ended)
            if match and match.start == 0:
                if match.end:
                    return text[match.end :]
                self.held = text
                return ""
        match = find_first(self._markers.closes, text, self._ended)
        self._add_reasoning(text[: match.start] if match else text)
        if match is None or match.end is None:
            self.held = text[match.start :] if match else ""
            return ""
        self.end_reasoning()
        return text[match.end :]

    def _in_answer(self, text: str) -> str:
        """Read the answer up to its footer, or to a special token that opens more reasoning."""
        match = self._find_markup(self._answer_markers, text)
        answer = text[: match.start] if match else text
        if answer:
            self._output.append(answer)
        if match is None or match.end is None:
            self.held = text[match.start :] if match and not self._ended else ""
            return ""
        if match.marker in self._markers.opens:
            self._begin_reasoning(OPEN)
        else:
            self._state = ReasoningParser._between
            self._follows_footer = True
            self._answer_markers = self._markers.in_answer
        return text[match.end :]

    def _find_markup(self, markers: Sequence[Marker], text: str) -> MarkerMatch | None:
        """Find the first marker. One that is cut off counts if it starts with a special token."""
        match = find_first(markers, text, ended=False)
        if match and match.end is None and self._ended:
            whole = find_first(markers, text, ended=True)
            if whole or not is_placeholder(text[match.start]):
                return whole
        return match

    def _skip_space(self) -> None:
        """Keep the pending space out of the answer. After reasoning, it still shows inline."""
        if self._space and self._follows_reasoning:
            self._output.append(Reasoning("", self._space))
        self._space = ""

    def _begin_reasoning(self, inline: str) -> None:
        self._output.append(Reasoning("", inline))
        self.thinking = True
        self.has_reasoned = True
        self._is_blank = True
        self._state = ReasoningParser._in_reasoning
        self._space = ""

    def _add_reasoning(self, text: str) -> None:
        """Emit reasoning, and hold its trailing space until another word follows."""
        words = text.rstrip()
        if words:
            shown = words.lstrip() if self._is_blank else self._space + words
            self._output.append(Reasoning(shown, text))
            self._space = text[len(words) :]
            self._is_blank = False
        elif text:
            self._output.append(Reasoning("", text))
            self._space += text

    def _begin_answer(self) -> None:
        kept = self._space
        if self._follows_reasoning and not self._has_answered:
            # The blank lines after the reasoning go, and the first line's indentation stays.
            kept = kept.rpartition("\n")[2] if "\n" in kept else ""
            self._space = self._space.removesuffix(kept)
            self._skip_space()
        if kept:
            self._output.append(kept)
        self._space = ""
        self._state = ReasoningParser._in_answer
        self._has_answered = True
        self._follows_reasoning = False
        self._follows_footer = False
