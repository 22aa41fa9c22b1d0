"""The clock by which a server's stalls are judged, moved by the test and not by the load."""

import asyncio


class StallClock:
    def __init__(self, llm):
        self._process = llm._pipeline.supervisor.process
        self._now = self._process.clock()
        self._process.clock = self._read
        self._watched = asyncio.Event()

    def _read(self):
        self._now += 1e-6  # so that what happens later is later
        self._watched.set()
        return self._now

    async def advance(self, seconds):
        """Returns once the time has been read again."""
        self._now += seconds
        self._watched.clear()
        await self._watched.wait()

    async def run_until_it_fails(self):
        while not self._process.retired.is_set():
            self._now += 61
            await asyncio.sleep(0.05)
