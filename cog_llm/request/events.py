"""A reply as it streams: a start, then text and tool calls in their order, then an end.

`index` says which reply an event belongs to, where several run together.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..text.tool_calls import ToolCall
from .results import Completion, TokenLogprob


@dataclass(slots=True)
class StartEvent:
    """The engine has produced the first token, so the request can no longer be refused."""

    index: int
    prompt_logprobs: Sequence[TokenLogprob] = ()


@dataclass(slots=True)
class TextEvent:
    """The text may be empty if there are log-probs, since not every token has text to show."""

    index: int
    text: str
    logprobs: Sequence[TokenLogprob] = ()


@dataclass(slots=True)
class ToolCallEvent:
    index: int
    call: ToolCall


@dataclass(slots=True)
class EndEvent:
    index: int
    result: Completion


Event = StartEvent | TextEvent | ToolCallEvent | EndEvent
