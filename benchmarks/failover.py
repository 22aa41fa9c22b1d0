"""The longest pause of any stream when one of two CPU replicas is killed under load."""

import argparse
import asyncio
import os
import signal
import time

from cog_llm import LLM
from tests.support import SMOLLM2

from .rounds import spread

TOPICS = ["a lighthouse", "the tides", "a lost key", "two rivers", "an old map", "the first snow"]
ASKED = {"temperature": 0, "max_tokens": 96, "min_tokens": 96}


async def read(llm, prompt, seen):
    """The text, and the longest wait between its chunks."""
    text = ""
    last = None
    pause = 0
    async for chunk in llm.stream(prompt, **ASKED):
        now = time.monotonic()
        text += chunk
        pause = max(pause, now - (last or now))
        last = now
        seen[prompt] = len(text)
    return text, pause


async def kill_halfway(llm, victim, seen, expected):
    while sum(seen.values()) < sum(map(len, expected)) / 2:
        await asyncio.sleep(0.01)
    os.kill(llm.worker_pids()[victim], signal.SIGKILL)


async def main(arguments):
    async with LLM(SMOLLM2, config=False, replicas=2, max_restarts=999) as llm:
        for streams in arguments.streams:
            pauses = []
            changed = 0
            for turn in range(arguments.rounds):
                prompts = [
                    f"Story {streams}.{turn}.{n}: write about {TOPICS[n % len(TOPICS)]}."
                    for n in range(streams)
                ]
                expected = [
                    text for text, _ in await asyncio.gather(*(read(llm, p, {}) for p in prompts))
                ]
                await llm.reload(SMOLLM2)  # or the survivor would have those replies cached
                seen = {}
                _, *results = await asyncio.gather(
                    kill_halfway(llm, turn % 2, seen, expected),
                    *(read(llm, p, seen) for p in prompts),
                )
                pauses.append(max(pause for _, pause in results))
                changed += sum(a != b for (a, _), b in zip(results, expected, strict=True))
                await all_ready(llm)
            print(f"{streams} streams: longest pause {spread(pauses)} s, {changed} texts changed")


async def all_ready(llm):
    while {replica.state for replica in llm.status.replicas} != {"ready"}:
        await asyncio.sleep(0.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--rounds", type=int, default=4)
    asyncio.run(main(parser.parse_args()))
