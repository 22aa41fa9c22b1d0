"""Through the real Cog server: a cached prefix, streams beside a long prompt, and the start."""

import argparse
import asyncio
import time
from functools import partial
from itertools import pairwise

from cog_llm.bench.report import percentiles
from cog_llm.bench.workload import Workload

from . import peers
from .rounds import in_turns, ratios, spread


def show(what, times):
    (base, before), *others = times.items()
    for name, after in others:
        print(
            f"{what}: {spread(after, 0)} ms {name}, {spread(before, 0)} {base}, "
            f"a ratio of {spread(ratios(after, before))}",
            flush=True,
        )


async def first_token(target, prompt):
    sample = await target.time(prompt, 4)
    assert sample.tokens_in == len(prompt.words), sample
    return sample.started, sample.arrivals[0]


async def cached_prefix(target, rounds):
    times = {"cold": [], "with 480 cached": []}
    for _ in range(rounds):
        prompts = Workload(input_tokens=512, shared_prefix=480).prompts()
        for values in times.values():
            sent, answered = await first_token(target, next(prompts))
            values.append(1000 * (answered - sent))
    show("first token of 512", times)


async def long_prompt(target, rounds, streams):
    times = {"without it": [], "while it is read": []}
    waits = []
    for _ in range(rounds):
        others = asyncio.gather(*(target.time(next(peers.PROMPTS), 256) for _ in range(streams)))
        await asyncio.sleep(1 + streams / 4)
        sent, answered = await first_token(target, next(Workload(input_tokens=2000).prompts()))
        samples = await others
        assert all(sample.tokens_out == 256 for sample in samples), [s.error for s in samples]
        # Special tokens have no text, so a stream of them cannot be timed through Cog.
        samples = [sample for sample in samples if len(sample.arrivals) > 240]
        if not samples:
            continue
        all_began = max(sample.arrivals[0] for sample in samples)
        order = [all_began, sent, answered, min(sample.ended for sample in samples)]
        assert order == sorted(order), order
        gaps = [gap for sample in samples for gap in pairwise(sample.arrivals)]
        for during, values in zip((False, True), times.values(), strict=True):
            kept = (
                b - a for a, b in gaps if a > all_began and (b > sent and a < answered) == during
            )
            values.append(percentiles(kept)["p95"])
        waits.append(answered - sent)
    show(f"p95 between tokens of {streams} streams, with a prompt of 2,000", times)
    print(f"  that prompt's first token: {spread(waits, 1)} s")


async def start(rounds):
    async def milliseconds(contender):
        started = time.perf_counter()
        async with contender():
            return 1000 * (time.perf_counter() - started)

    starts = {"bare": partial(peers.bare, await peers.converted())}
    starts |= {"with Cog's command": peers.cog_as_in_an_image, "with ours": peers.cog_server}
    times = await in_turns({k: partial(milliseconds, v) for k, v in starts.items()}, rounds)
    show("warm start to first token", times)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("prefix", "long", "start"), help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.part in (None, "start"):
        await start(2 * arguments.rounds)
    if arguments.part != "start":
        # Each token is a chunk, or the times without the prompt would look longer than they are.
        async with peers.cog_server("--stream-interval", 0) as target:
            if arguments.part != "long":
                await cached_prefix(target, arguments.rounds)
            if arguments.part != "prefix":
                for streams in (8, 4, 1):
                    await long_prompt(target, arguments.rounds, streams)


if __name__ == "__main__":
    asyncio.run(main())
