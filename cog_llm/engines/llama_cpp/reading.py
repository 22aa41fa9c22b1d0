"""One stream from /completion as chunks of ids, with those that it leaves out put back."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field

from ...system.fast_json import loads
from ..base import Chunk, Connection, EngineRequest, Logprob
from ..servers.upstream import Object, UpstreamClient
from .token_recovery import TokenRecovery

_PATH = "/completion"
_LIKELY = 256  # a token is nearly always among this many of the likeliest
_NEVER = -9999.0  # OpenAI's log-prob for a token that has no chance


@dataclass(slots=True)
class Reading:
    connection: Connection
    upstream: UpstreamClient
    recovery: TokenRecovery
    request: EngineRequest
    body: Object
    ids: list[int] = field(default_factory=list)
    _counted: int = 0  # by the server

    async def chunks(self) -> AsyncGenerator[Chunk, None]:
        body = self.body | {"stream": True, "return_progress": True}
        stream = self.upstream.objects(self.connection.client, _PATH, body)
        async with aclosing(stream) as batches:
            async for events in batches:
                ids: list[int] = []
                logprobs: list[Logprob] = []
                for event in events:
                    with self.upstream.expecting(event):
                        if event["stop"]:
                            yield Chunk(ids, logprobs=logprobs)
                            yield await self._ending(event)
                            return
                        if "prompt_progress" not in event and event["tokens"]:
                            new = await self._with_gap(event)
                            logprobs += await self._logprobs(new, event)
                            ids += new
                            self.ids += new
                if events:  # its pings go on while it is stuck, and are no sign of work
                    yield Chunk(ids, logprobs=logprobs)
        raise self.upstream.cut_short()

    async def _with_gap(self, event: Object) -> list[int]:
        (last,) = event["tokens"]
        before = self._counted
        self._counted = event["tokens_predicted"]
        missing = self._counted - before - 1
        if missing <= 0:
            return [int(last)]
        rows = event.get("completion_probabilities")
        text = bytes(rows[0]["bytes"]) if rows else event["content"]
        return await asyncio.to_thread(self.recovery.fill, text, missing, last)

    async def _ending(self, event: Object) -> Chunk:
        """Tokens that it ended in have no text either. A whole reply does list them."""
        has_ended = event["stop_type"] == "eos"
        ids: list[int] = []
        missing = event["tokens_predicted"] - self._counted
        if missing > 0:
            if self.body["grammar"]:  # which would start over
                ids = await asyncio.to_thread(self.recovery.unfinished, missing - has_ended)
                ids = [*ids, *self.request.end_ids[:has_ended]]
            else:
                again = await self._whole(self.ids, {"n_predict": missing, "n_probs": 0})
                ids = [*map(int, again["tokens"])]
                has_ended = again["stop_type"] == "eos"
        logprobs = await self._logprobs(ids, {})
        self.ids += ids
        return Chunk(ids, logprobs=logprobs, finish_reason="stop" if has_ended else "length")

    async def _logprobs(self, ids: list[int], event: Object) -> list[Logprob]:
        count = self.request.logprobs
        if count is None:
            return []
        given = {row["id"]: row for row in event.get("completion_probabilities", ())}
        found = []
        for place, token_id in enumerate(ids):
            row = given.get(token_id) if place == len(ids) - 1 else None
            row = row or await self._row([*self.ids, *ids[:place]], token_id)
            found.append(
                Logprob(_value(row), [(t["id"], _value(t)) for t in row["top_logprobs"][:count]])
            )
        return found

    async def _row(self, before: list[int], token_id: int) -> Object:
        """It gives no log-probs with such a token, so it is made to write another in its place."""
        vocabulary = self.connection.capabilities.limits.vocab_size or 2**31 - 1
        for count in (_LIKELY, vocabulary):
            forced = {"n_predict": 1, "n_probs": count, "grammar": 'root ::= "a"'}
            (row,) = (await self._whole(before, forced))["completion_probabilities"]
            own = next((t for t in row["top_logprobs"] if t["id"] == token_id), None)
            if own:
                return {**row, "logprob": own["logprob"]}
        raise KeyError(token_id)

    async def _whole(self, ids: list[int], changes: Object) -> Object:
        body: Object = self.body | changes | {"prompt": [*self.request.prompt_ids, *ids]}
        body["seed"] = (body["seed"] + len(ids)) % 2**31
        data = await self.upstream.whole(self.connection.client, _PATH, body)
        found: Object = await asyncio.to_thread(loads, data)
        return found


def _value(row: Object) -> float:
    return _NEVER if row["logprob"] is None else max(float(row["logprob"]), _NEVER)
