"""Tokens/s at 1, 8 and 64 streams through the real Cog server, and the whole tree's memory."""

import asyncio
import contextlib
import random
import statistics
import time

import psutil

from tests.support import SMOLLM2
from tests.support.cog_client import CogClient, rest_of
from tests.support.processes import Server, descendants

ROUNDS = 3
# Each is one token, so every prompt has 64 and none shares a prefix with another.
WORDS = [" red", " green", " blue", " cat", " dog", " sun", " sea", " tree", " road", " house"]
INPUTS = {"prompt_template": "{prompt}", "max_tokens": 128, "min_tokens": 128, "temperature": 0}
rng = random.Random(0)


async def predict(cog):
    async with cog.stream(prompt="".join(rng.choices(WORDS, k=64)), **INPUTS) as events:
        metrics = (await rest_of(events))[1]["metrics"]
    assert metrics["input_token_count"] == 64
    return metrics["output_token_count"]


async def tokens_per_second(cog, streams):
    started = time.monotonic()
    counts = await asyncio.gather(*(predict(cog) for _ in range(streams)))
    return sum(counts) / (time.monotonic() - started)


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
        cog, memory = CogClient(server.url), []
        watcher = asyncio.create_task(watch_memory(server.pid, memory))
        await predict(cog)
        rounds = [{n: await tokens_per_second(cog, n) for n in (1, 8, 64)} for _ in range(ROUNDS)]
        watcher.cancel()
    for streams in rounds[0]:
        speed = statistics.median(speeds[streams] for speeds in rounds)
        ratios = sorted(speeds[streams] / speeds[1] for speeds in rounds)
        print(
            f"{streams:2} streams: {speed:4.0f} tokens/s, {statistics.median(ratios):.2f} times "
            f"one stream ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )
    print(
        f"memory of the whole tree: {memory[0] / 1e9:.2f} GB idle, {max(memory) / 1e9:.2f} GB peak"
    )


if __name__ == "__main__":
    asyncio.run(main())
