"""Tokens/s at 1, 8 and 64 streams through the real Cog server, and the whole tree's memory."""

import asyncio
import contextlib

import httpx
import psutil

from tests.support import SMOLLM2
from tests.support.processes import Server, descendants

from . import peers
from .rounds import ratios, spread

ROUNDS = 3


def resident_bytes(pid):
    """Counts a shared page once for each process, so it errs on the high side."""
    total = 0
    for process in [psutil.Process(pid), *descendants(pid)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


async def watch_memory(pid, samples):
    while True:
        samples.append(resident_bytes(pid))
        await asyncio.sleep(1)


async def main():
    with Server("--api", "cog", "--model", SMOLLM2) as server:
        async with peers.reached(httpx.URL(server.url).port, "cog") as target:
            load = peers.loader(target)
            memory = []
            speeds = {1: [], 8: [], 64: []}
            watcher = asyncio.create_task(watch_memory(server.pid, memory))
            for streams in [*speeds] * ROUNDS:
                speeds[streams].append(await load(streams, streams))
            watcher.cancel()
    for streams, values in speeds.items():
        gain = spread(ratios(values, speeds[1]))
        print(f"{streams:2} streams: {spread(values, 0)} tokens/s, {gain} times one stream")
    print(
        f"memory of the whole tree: {memory[0] / 1e9:.2f} GB idle, {max(memory) / 1e9:.2f} GB peak"
    )


if __name__ == "__main__":
    asyncio.run(main())
