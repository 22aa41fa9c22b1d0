"""What an engine is: a launch command, a readiness probe, a wire format and its capabilities."""

import os
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ..errors import CogLLMError, EngineStartFailed, TritonTimeout, UpstreamTimeout

if TYPE_CHECKING:  # the CPU engine's worker uses this module, and has no need of these
    import httpx

    from ..request.tools import Tools
    from ..text.tool_calls import ToolCall


@dataclass(frozen=True, slots=True)
class Sampling:
    """Sampling with every value spelt out, and one way to say each thing."""

    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0  # in (0, 1]; 1 is off
    top_k: int = 0  # 0 is off
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    length_penalty: float = 1.0
    seed: int = 0  # unsigned, 64 bits
    seed_is_callers: bool = False

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1


@dataclass(frozen=True, slots=True)
class Request:
    """Holds ids, or else messages or text for an engine that tokenises them itself."""

    prompt_ids: Sequence[int]
    max_tokens: int
    min_tokens: int = 0
    end_ids: Sequence[int] = ()  # the first is the main one; none means go on to max_tokens
    sampling: Sampling = Sampling()
    json_schema: str | None = None
    logprobs: int | None = None  # how many alternatives to give beside each token's own
    # Generate nothing, but give the prompt's last `max_tokens` ids back with their log-probs.
    scores: bool = False
    messages: Sequence[Mapping[str, Any]] | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    tools: "Tools | None" = None
    prompt_text: str = ""


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability before any sampling option, and the likeliest alternatives."""

    value: float
    top: Sequence[tuple[int, float]] = ()


@dataclass(slots=True)
class Event:
    """Holds ids, or else text. One with neither only shows that the engine is at work."""

    ids: Sequence[int] = ()
    text: str = ""
    logprobs: Sequence[Logprob] = ()
    finish_reason: Literal["stop", "length"] | None = None
    usage: tuple[int, int] | None = None  # tokens in and out
    tool_calls: "Sequence[ToolCall]" = ()


@dataclass(frozen=True, slots=True)
class Limits:
    context_length: int  # prompt plus reply
    max_prompt: int
    vocab_size: int | None = None

    def within(self, context_length: int | None) -> "Limits":
        context = min(self.context_length, context_length or self.context_length)
        return Limits(context, min(self.max_prompt, context - 1), self.vocab_size)


@dataclass(frozen=True, slots=True)
class Launch:
    command: Sequence[str]
    env: Mapping[str, str] = field(default_factory=lambda: os.environ)
    # How the names start of programs that the engine cannot lose, besides the command itself.
    vital: Sequence[str] = ()


class Engine(ABC):
    name: str
    limits: Limits
    api_key: str | None = None
    timeout_error: type[UpstreamTimeout] = TritonTimeout
    takes_images = False
    streams_alternatives = False  # log-probs of other tokens need no second pass
    is_metered = False  # requests cost money, so it gets no canaries

    def address(self, url: "httpx.URL") -> "httpx.URL":
        """Where its paths start, given `engine_url` as a user wrote it."""
        return url

    def start_error(self, detail: str, log: Sequence[str]) -> CogLLMError:
        """The error for a server that exited while starting."""
        return EngineStartFailed(detail)

    @abstractmethod
    def launch(self, folder: Path, port: int) -> Launch:
        """Write what the server needs into its run folder, and say how to start it."""

    @abstractmethod
    async def is_ready(self, client: "httpx.AsyncClient", folder: Path | None) -> bool:
        """Probe the server, which was launched in `folder` if we started it."""

    @abstractmethod
    def check(self, request: Request) -> None:
        """Refuse, by name, what this engine cannot honour."""

    @abstractmethod
    def generate(
        self, client: "httpx.AsyncClient", request: Request
    ) -> AsyncGenerator[Event, None]:
        """Stream one reply to its end token or `max_tokens`. Closing it cancels the request."""
