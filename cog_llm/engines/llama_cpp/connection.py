"""Generating on llama-server, through its own /completion route."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from ...structured_output.grammar import ebnf_of
from ...system.tasks import in_turn
from ..base import Chunk, Connection, EngineRequest
from ..resume import remainder
from ..servers.upstream import UpstreamClient
from .bodies import completion_body
from .reading import Reading
from .token_recovery import TokenRecovery

_ebnf_of = lru_cache(maxsize=64)(ebnf_of)


@dataclass(frozen=True, slots=True)
class LlamaCppConnection(Connection):
    upstream: UpstreamClient
    recovery: TokenRecovery

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Chunk, None]:
        """It has no `min_tokens`, so those are a request of their own, with the end banned."""
        ebnf = await in_turn(partial(_ebnf_of, request.grammar)) if request.grammar else ""
        if request.end_ids and 0 < request.min_tokens < request.max_tokens:
            first = self._reading(replace(request, max_tokens=request.min_tokens), ebnf)
            async with aclosing(first.chunks()) as chunks:
                async for chunk in chunks:
                    yield replace(chunk, finish_reason=None)
            request = replace(remainder(request, first.ids), min_tokens=0)
        async with aclosing(self._reading(request, ebnf).chunks()) as chunks:
            async for chunk in chunks:
                yield chunk

    def _reading(self, request: EngineRequest, ebnf: str) -> Reading:
        body = completion_body(request, ebnf, self.capabilities.limits.context_length)
        return Reading(self, self.upstream, self.recovery, request, body)
