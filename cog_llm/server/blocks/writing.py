"""A reply's events as blocks, of which one is open at a time."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from ...llm import Replies
from ...request.events import (
    EndEvent,
    Event,
    ReasoningEvent,
    StartEvent,
    TextEvent,
    ToolCallDeltaEvent,
    ToolCallEvent,
)
from ...request.results import Completion, TokenLogprob
from ...system.tasks import in_turn
from ...text.tool_calls import ToolCall
from ..bodies import Object
from ..openai.rendering import FEW_LOGPROBS, count_logprobs

Kind = Literal["thought", "text", "call"]


@dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = True  # False if it ran out of tokens, or is a call that broke

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    """A whole reply is what its stream adds up to, so the two cannot differ.

    A subclass is told of each step, and adds the dialect's events for it to `events`.
    """

    def __init__(self, replies: Replies) -> None:
        self.replies = replies
        self.blocks: list[Block] = []
        self.events: list[Object] = []
        self._open: Block | None = None
        self._held: list[Event] = []  # what came while a call was open
        self._early: list[TokenLogprob] = []  # of tokens whose text is still to come
        self._is_streamed = True

    async def stream(self) -> AsyncGenerator[list[Object], None]:
        async with aclosing(self.replies.batches()) as batches:
            async for batch in batches:
                if sum(map(count_logprobs, batch)) > FEW_LOGPROBS:
                    await in_turn(partial(self._take_all, batch))
                else:
                    self._take_all(batch)
                if isinstance(batch[-1], EndEvent):
                    await self.end(batch[-1].result)
                if self.events:
                    events = self.events
                    self.events = []
                    yield events

    async def whole(self) -> Object:
        self._is_streamed = False
        async with aclosing(self.stream()) as stream:
            async for _ in stream:
                pass
        return self.content()

    def _take_all(self, events: Sequence[Event]) -> None:
        for event in events:
            self._take(event)

    def _take(self, event: Event) -> None:
        if self._open and self._open.kind == "call":
            self._take_beside_call(self._open, event)
            return
        match event:
            case StartEvent():
                self.begin()
            case TextEvent(_, text, logprobs):
                self._early += logprobs
                if text or (self._open and self._open.kind == "text"):
                    logprobs = self._early
                    self._early = []
                    self._add(self._block_for("text"), text, logprobs)
            case ReasoningEvent(_, text) if text:
                self._add(self._block_for("thought"), text)
            case ToolCallDeltaEvent(_, call_id, name, arguments):
                if self._is_streamed and self.streams_arguments(name):
                    self._add(self._block_for("call", call_id, name), arguments)
            case ToolCallEvent(index, call) if not self.can_show(call):
                self._take(TextEvent(index, call.as_text()))
            case ToolCallEvent(_, call):
                self._add(self._block_for("call", call.id, call.name), call.arguments)
                self._close()
            case EndEvent(_, result):
                is_cut = result.finish_reason == "length"
                # Clients look for an answer, even if it is empty.
                if all(b.kind == "thought" and not is_cut for b in self.blocks):
                    self._block_for("text")
                self._close(is_whole=not is_cut)

    def _take_beside_call(self, block: Block, event: Event) -> None:
        """A hosted API may mix its calls' pieces, so only the end shows that a call broke."""
        match event:
            case ToolCallDeltaEvent(_, block.call_id, block.name, arguments):
                self._add(block, arguments)
                return
            case ToolCallEvent(_, call) if (
                call.id == block.call_id
                and call.arguments.startswith(sent := block.text)
                and self.can_show(call)
            ):
                self._add(block, call.arguments[len(sent) :])
                self._close()
            case EndEvent():
                self._held.append(event)
                self._close(is_whole=False)
            case _:
                self._held.append(event)
                return
        held = self._held
        self._held = []
        self._take_all(held)

    def _block_for(self, kind: Kind, call_id: str = "", name: str = "") -> Block:
        if not (self._open and self._open.kind == kind):
            self._close()
            self._open = Block(kind, len(self.blocks), call_id, name)
            self.blocks.append(self._open)
            self.open(self._open)
        return self._open

    def _add(self, block: Block, text: str, logprobs: Sequence[TokenLogprob] = ()) -> None:
        if text or logprobs:
            block.pieces.append(text)
            self.add(block, text, logprobs)

    def _close(self, *, is_whole: bool = True) -> None:
        block = self._open
        if block:
            block.is_whole = is_whole
            self._open = None
            self._early = []
            self.close(block)

    def streams_arguments(self, tool: str) -> bool:
        """Whether a long call may be sent before it is known to be whole."""
        return True

    def can_show(self, call: ToolCall) -> bool:
        """If not, the call is given as text."""
        return True

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def open(self, block: Block) -> None: ...

    @abstractmethod
    def add(self, block: Block, text: str, logprobs: Sequence[TokenLogprob]) -> None: ...

    @abstractmethod
    def close(self, block: Block) -> None: ...

    @abstractmethod
    async def end(self, result: Completion) -> None: ...

    @abstractmethod
    def content(self) -> Object:
        """The reply as one object."""
