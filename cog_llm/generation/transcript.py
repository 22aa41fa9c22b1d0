"""A reply's parts as events, and at its end as one result."""

import itertools
from collections.abc import Sequence
from typing import Any

from ..request.events import (
    Event,
    ReasoningEvent,
    StartEvent,
    TextEvent,
    ToolCallDeltaEvent,
    ToolCallEvent,
)
from ..request.results import TokenLogprob
from ..text.output_processor import OutputProcessor
from ..text.reasoning import Reasoning
from ..text.tool_calls import ToolCall, ToolCallDelta


class Transcript:
    def __init__(self, index: int) -> None:
        self.start = StartEvent(index)
        self.events: list[Event] = []
        self.logprobs: list[TokenLogprob] = []
        self.shows_reasoning = True
        self._index = index
        self._placed = 0  # how many of the log-probs are in events

    def begin(self) -> None:
        if not self.events:
            self.events.append(self.start)

    def lags(self, reply: OutputProcessor) -> bool:
        return bool(reply.parts) or self._placed < len(self.logprobs)

    def catch_up(self, reply: OutputProcessor) -> None:
        """Neighbouring parts of one kind become one event."""
        parts = reply.parts
        if len(parts) == 1 and type(parts[0]) is str and self.events and not self.logprobs:
            self.events.append(TextEvent(self._index, parts[0]))  # as nearly always
            parts.clear()
            return
        if not self.lags(reply):
            return
        self.begin()
        new: list[Event] = []
        for kind, run in itertools.groupby(reply.parts, type):
            new += self._events(kind, list(run))
        reply.parts.clear()
        if self.logprobs:
            self._place_logprobs(reply, new)
        self.events += [e for e in new if self.shows_reasoning or type(e) is not ReasoningEvent]

    def _events(self, kind: type, run: Sequence[Any]) -> list[Event]:
        index = self._index
        if kind is str:
            return [TextEvent(index, "".join(run))]
        if kind is Reasoning:
            text = "".join(p.text for p in run)
            inline = "".join(p.inline for p in run)
            return [ReasoningEvent(index, text, inline)]
        if kind is ToolCallDelta:
            calls = itertools.groupby(run, lambda piece: (piece.id, piece.name))
            return [
                ToolCallDeltaEvent(index, *call, "".join(piece.arguments for piece in pieces))
                for call, pieces in calls
            ]
        return [ToolCallEvent(index, call) for call in run]

    def _place_logprobs(self, reply: OutputProcessor, new: list[Event]) -> None:
        places = range(self._placed, min(reply.settled, len(self.logprobs)))
        self._placed = places.stop
        thought = [self.logprobs[n] for n in places if n in reply.reasoning_tokens]
        if thought:
            events = [event for event in new if isinstance(event, ReasoningEvent)]
            if not events:
                new.insert(0, (events := [ReasoningEvent(self._index, "", "")])[0])
            events[0].logprobs = thought
        answer = [self.logprobs[n] for n in places if n not in reply.reasoning_tokens]
        if answer:
            texts = [event for event in new if isinstance(event, TextEvent)]
            if not texts:
                new.append((texts := [TextEvent(self._index, "")])[0])
            texts[-1].logprobs = answer

    def summary(self) -> dict[str, Any]:
        """The fields of a `Completion` that the events make up."""
        texts = [event for event in self.events if isinstance(event, TextEvent | ReasoningEvent)]
        answers = [event for event in texts if isinstance(event, TextEvent)]
        calls: list[ToolCall] = [e.call for e in self.events if isinstance(e, ToolCallEvent)]
        text = "".join(event.inline for event in texts)
        is_plain = len(answers) == len(texts)
        return {
            "text": text,
            "answer": text if is_plain else "".join(event.text for event in answers),
            "reasoning": "".join(e.text for e in texts if isinstance(e, ReasoningEvent)),
            "tool_calls": calls,
            "logprobs": self.logprobs,
            "answer_logprobs": [token for event in answers for token in event.logprobs],
            "prompt_logprobs": list(self.start.prompt_logprobs),
        }
