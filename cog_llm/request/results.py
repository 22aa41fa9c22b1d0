"""What a request gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..text.tool_calls import ToolCall


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    id: int
    logprob: float | None  # None for the first token of a prompt
    top: Sequence[tuple[int, float]] = ()  # the likeliest ids, best first


# A reply is a sequence of these.
Item = str | ToolCall | TokenLogprob


@dataclass(frozen=True, slots=True)
class Completion:
    text: str
    finish_reason: Literal["stop", "length", "tool_calls"]
    input_token_count: int
    output_token_count: int
    seed: int
    time_to_first_token: float
    total_time: float
    tool_calls: Sequence[ToolCall] = ()
    logprobs: Sequence[TokenLogprob] = ()
    prompt_logprobs: Sequence[TokenLogprob] = ()

    @property
    def tokens_per_second(self) -> float:
        return self.output_token_count / self.total_time

    def __str__(self) -> str:
        return self.text
