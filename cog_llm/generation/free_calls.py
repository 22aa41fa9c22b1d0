"""Letting a model make its calls in its own format, before a grammar is forced on it.

Nothing of this attempt reaches the reader unless it makes calls that serve.
"""

import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field

from ..engines.base import Chunk, Logprob
from ..request.constraints import Constraint
from ..request.results import TokenLogprob
from ..text.output_processor import TokenOutputProcessor
from ..text.tool_calls import ToolCall, ToolCallDelta

# Many models announce a call in a sentence. Past this many characters, it is an answer.
MAX_PREAMBLE = 200


@dataclass(slots=True)
class FreeCalls:
    reply: TokenOutputProcessor
    ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)

    def insert(self, ids: Sequence[int], *, with_logprobs: bool) -> None:
        """Take tokens of our own, such as those that close a thought."""
        for token_id in ids:
            self._take(token_id, Logprob(0.0) if with_logprobs else None)

    async def read(self, chunks: AsyncGenerator[Chunk, None]) -> None:
        """Read to the reply's end, or until it has begun an answer instead of a call."""
        has_call = False
        chunk = Chunk()
        async with aclosing(chunks):
            async for chunk in chunks:
                for place, token_id in enumerate(chunk.ids):
                    self._take(token_id, chunk.logprobs[place] if chunk.logprobs else None)
                has_call = has_call or self._first_call() is not None
                if self.reply.finish_reason or (not has_call and self._is_answering()):
                    return
        self.reply.ended_by_model = chunk.finish_reason == "stop"
        self.reply.finish(chunk.finish_reason or "stop")

    def serve(self, forced: Constraint | None) -> bool:
        """Say whether it has made calls, and only such as `forced` allows. Drops their preamble."""
        parts = self.reply.parts
        first = self._first_call()
        if first is None or not self.reply.finish_reason:
            return False
        calls = [part for part in parts if isinstance(part, ToolCall)]
        has_more = any(isinstance(part, str) and part.strip() for part in parts[first:])
        if self.reply.finish_reason != "length" and (not calls or (forced and has_more)):
            return False
        if forced and any(forced.problem(_as_json(call)) for call in calls):
            return False
        parts[:first] = [part for part in parts[:first] if not isinstance(part, str)]
        return True

    def _take(self, token_id: int, logprob: Logprob | None) -> None:
        if not self.reply.finish_reason:
            self.ids.append(token_id)
            if logprob:
                self.logprobs.append(TokenLogprob(token_id, logprob.value, logprob.top))
            self.reply.feed(token_id)

    def _first_call(self) -> int | None:
        places = (
            n for n, p in enumerate(self.reply.parts) if isinstance(p, ToolCallDelta | ToolCall)
        )
        return next(places, None)

    def _is_answering(self) -> bool:
        text = "".join(part for part in self.reply.parts if isinstance(part, str)).lstrip()
        return len(text) > MAX_PREAMBLE or text.startswith(("{", "[", "`"))


def _as_json(call: ToolCall) -> str:
    return f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}'
