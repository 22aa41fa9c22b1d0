"""Limits how many requests are in the engine, and how many wait for it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ..errors import LimitExceeded, QueueFull

_PROMPTS_A_TURN = 8


class ConcurrencyLimiter:
    """A request enters, takes a slot while it is in the engine, and leaves."""

    def __init__(self, slots: int, queue_length: int) -> None:
        self.admitted = 0  # preparing, waiting or running
        self.running = 0
        self._capacity = slots + queue_length
        self._slots = asyncio.Semaphore(slots)
        self._turns = asyncio.Semaphore(_PROMPTS_A_TURN)
        self._open = asyncio.Event()
        self._idle = asyncio.Event()
        self._open.set()

    @property
    def is_shut(self) -> bool:
        return not self._open.is_set()

    async def take_turn(self) -> None:
        """Wait for a later turn of the event loop, which only a few prompts share.

        Otherwise running streams, and a burst's first tokens, would wait for the whole burst.
        """
        async with self._turns:
            await asyncio.sleep(0)

    def check_room(self, count: int = 1) -> None:
        """Raise unless `count` more requests fit."""
        if count > self._capacity:
            raise LimitExceeded(
                f"The request asks for {count} replies, and the model takes {self._capacity} at "
                "once. Split it."
            )
        if self.admitted + count > self._capacity:
            raise QueueFull(
                f"The model has {self.admitted} requests, and takes {self._capacity} at most. "
                "Send this one again shortly, or raise max_queue."
            )

    def enter(self, count: int, *, wait: bool) -> None:
        """Admit `count` requests. With `wait`, a full queue does not refuse them."""
        if not wait:
            self.check_room(count)
        self.admitted += count

    def leave(self) -> None:
        self.admitted -= 1

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        async with self._slots:
            await self.until_open()
            self.running += 1
            try:
                yield
            finally:
                self.running -= 1
                if not self.running:
                    self._idle.set()

    async def until_open(self) -> None:
        while self.is_shut:
            await self._open.wait()

    @asynccontextmanager
    async def shut(self) -> AsyncIterator[None]:
        """Let the running requests finish, and hold back the others."""
        self._open.clear()
        try:
            while self.running:
                self._idle.clear()
                await self._idle.wait()
            yield
        finally:
            self._open.set()
