"""A reply's answer: cut at its stops, and then searched for calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from .reasoning import Reasoning
from .special_tokens import Marks
from .stops import StopMatcher
from .tool_calls import ToolCall
from .tool_parser.parser import ToolCallParser
from .tool_parser.reader import CallReader
from .tool_parser.state import Output, ToolSet

Part = Output | Reasoning


@dataclass(frozen=True, slots=True)
class AnswerRules:
    marks: Marks
    stops: StopMatcher  # unused, for each answer to copy
    keep_stop: bool = False
    offer: ToolSet | None = None
    readers: Sequence[CallReader] = ()
    one_call: bool = False
    turn_end: str | None = None  # one of the stops, which stands for an end token


class AnswerStage:
    def __init__(self, rules: AnswerRules, parts: list[Part]) -> None:
        self.is_over = False
        self.has_marks = False  # set by whoever adds one
        self.written: list[str] = []  # with the markup of its calls
        self._rules = rules
        self._parts = parts
        self._stops = rules.stops.fresh()
        self._found: list[Output] = []
        self._calls = self._new_parser()

    @property
    def met_stop(self) -> bool:
        """Whether one of the caller's stops was met."""
        return self._stops.matched not in (None, self._rules.turn_end)

    @property
    def is_in_arguments(self) -> bool:
        return self._calls is not None and self._calls.is_in_arguments

    @property
    def stop(self) -> str | None:
        """The stop that was met, as the caller spelt it."""
        matched = self._stops.matched
        return self._rules.marks.spell(matched) if matched and self.met_stop else None

    def add(self, text: str) -> None:
        if self.is_over:
            return
        text = self._stops.feed(text)
        stop = self._stops.matched
        if stop is not None:
            self._pass_on(text + stop if self._rules.keep_stop and self.met_stop else text)
            self.is_over = True
        elif self._calls or self.has_marks:
            self._pass_on(text)
        elif text:
            self.written.append(text)
            self._parts.append(text)

    def add_if_plain(self, text: str) -> bool:
        """Take the text of several tokens, unless the answer might end at one of them."""
        if self._calls or self.has_marks or not self._stops.is_clear_of(text):
            return False
        if text:
            self.written.append(text)
            self._parts.append(text)
        return True

    def finish(self) -> None:
        if not self.is_over:
            self._pass_on(self._stops.flush())
        if self._calls:
            self._calls.finish()
            self._take_found()

    def add_calls_at_the_end_of(self, thought: str) -> None:
        """A model that stops right after a call is waiting for its result, though it forgot to
        close its thought. Any earlier call there was only considered."""
        parser = self._new_parser()
        if parser:
            parser.feed(thought)
            parser.finish()
            last_text = max((n for n, x in enumerate(self._found) if type(x) is str), default=-1)
            self._found[:] = [x for x in self._found[last_text + 1 :] if type(x) is ToolCall]
            self._take_found()

    def _new_parser(self) -> ToolCallParser | None:
        rules = self._rules
        if rules.offer is None:
            return None
        return ToolCallParser(rules.readers, rules.offer, rules.marks, self._found.append)

    def _pass_on(self, text: str) -> None:
        self.written.append(shown := self._rules.marks.hide(text))
        if self._calls:
            self._calls.feed(text)
            self._take_found()
        elif shown:
            self._parts.append(shown)

    def _take_found(self) -> None:
        for part in self._found:
            self._parts.append(part)
            if self._rules.one_call and isinstance(part, ToolCall):
                self.is_over = True
                self._calls = None
                break
        self._found.clear()
