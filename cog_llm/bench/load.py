"""Sending requests: a fixed number at a time, or at a rate whatever the server does."""

import asyncio
import math
import random
from collections.abc import Callable, Coroutine
from dataclasses import dataclass

from .samples import Sample

Send = Callable[[], Coroutine[None, None, Sample]]

_LEAST_REQUESTS = 8
_WAVES = 2
_SECONDS_AT_A_RATE = 20


@dataclass(frozen=True, slots=True)
class Level:
    """One level of load: a number of streams, or else a rate."""

    concurrency: int | None = None
    rate: float | None = None  # requests a second

    @property
    def default_requests(self) -> int:
        enough = _SECONDS_AT_A_RATE * self.rate if self.rate else _WAVES * (self.concurrency or 1)
        return max(math.ceil(enough), _LEAST_REQUESTS)

    async def run(self, send: Send, requests: int, seed: int | None = None) -> list[Sample]:
        if self.rate:
            return await _at_rate(send, requests, self.rate, random.Random(seed))
        return await _in_streams(send, requests, self.concurrency or 1)


async def _in_streams(send: Send, requests: int, streams: int) -> list[Sample]:
    """Keep `streams` requests running until all are sent."""
    unsent = iter(range(requests))

    async def stream() -> list[Sample]:
        return [await send() for _ in unsent]

    by_stream = await asyncio.gather(*(stream() for _ in range(streams)))
    return [sample for samples in by_stream for sample in samples]


async def _at_rate(send: Send, requests: int, rate: float, rng: random.Random) -> list[Sample]:
    """Send at Poisson intervals, by the clock, so that a slow server does not slow its load."""
    loop = asyncio.get_running_loop()
    tasks = []
    due = loop.time()
    async with asyncio.TaskGroup() as group:
        for _ in range(requests):
            await asyncio.sleep(due - loop.time())
            tasks.append(group.create_task(send()))
            due += rng.expovariate(rate)
    return [task.result() for task in tasks]
