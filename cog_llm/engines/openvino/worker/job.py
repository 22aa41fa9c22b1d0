"""One request inside the worker, and the way back to its client."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ....errors import CogLLMError
from ...base import Logprob, Request
from .prefixes import Lineage


class Client(Protocol):
    def send(self, ids: Sequence[int], logprobs: Sequence[Logprob], *, last: bool) -> None: ...

    def fail(self, error: CogLLMError) -> None: ...

    def has_left(self) -> bool: ...


@dataclass(eq=False)
class Job:
    request: Request
    client: Client
    ids: list[int] = field(default_factory=list)  # generated so far
    sent: int = 0  # how many of those its client has
    logprobs: list[Logprob] = field(default_factory=list)  # of the others
    handle: Any = None  # the pipeline's, while the job runs
    silent: bool = True  # since the last round of heartbeats
    abandoned: bool = False  # by its client
    read: int = 0  # how many of its tokens the pipeline has been through
    reading: int = 0  # how many more it has been given, and has not finished
    passed_over: bool = False  # for other prompts, while between two stages
    lineage: Lineage | None = None  # of what it was last given, until it has a block to itself

    def flush(self, *, last: bool = False) -> None:
        if not self.abandoned and (last or self.sent < len(self.ids)):
            self.client.send(self.ids[self.sent :], self.logprobs, last=last)
            self.sent, self.logprobs, self.silent = len(self.ids), [], False

    @property
    def tokens(self) -> list[int]:
        return [*self.request.prompt_ids, *self.ids]

    @property
    def length(self) -> int:
        return len(self.request.prompt_ids) + len(self.ids)

    @property
    def final_length(self) -> int:
        return len(self.request.prompt_ids) + (
            0 if self.request.scores else self.request.max_tokens
        )
