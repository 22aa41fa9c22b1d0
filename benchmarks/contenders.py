"""Tokens/s through the real Cog server, against the bare pipeline and against other servers."""

import argparse
import asyncio
import contextlib
import json
import statistics
from functools import partial
from pathlib import Path

from . import peers
from .rounds import in_turns, ratios, spread

PAIRS = [
    ("cog-llm f16", "bare pipeline f16"),
    ("cog-llm f16, a chunk a token", "bare pipeline f16"),
    ("cog-llm f16", "llama-server f16"),
    ("cog-llm f16, a chunk a token", "llama-server f16"),
    ("cog-llm int8", "llama-server Q8_0"),
    ("cog-llm f16", "vLLM f32"),
]


async def contenders(arguments, streams):
    chosen = {"cog-llm f16": peers.cog()}
    if arguments.vllm:  # in a run of its own, since it takes minutes to start
        return chosen | {"vLLM f32": peers.vllm(arguments.vllm)}
    chosen["bare pipeline f16"] = peers.bare(await peers.converted())
    chosen["cog-llm f16, a chunk a token"] = peers.cog("--stream-interval", 0)
    if arguments.llama:
        program, f16, q8 = arguments.llama
        chosen["llama-server f16"] = peers.llama_server(program, f16, streams)
        chosen["cog-llm int8"] = peers.cog("--precision", "int8")
        chosen["llama-server Q8_0"] = peers.llama_server(program, q8, streams)
    return chosen


async def race(arguments, streams):
    async with contextlib.AsyncExitStack() as stack:
        loads = {}
        for name, contender in (await contenders(arguments, streams)).items():
            loads[name] = partial(await stack.enter_async_context(contender), streams, streams)
            await loads[name]()  # to warm up
        speeds = await in_turns(loads, arguments.rounds * (3 if streams == 1 else 1))
    for name, values in speeds.items():
        print(f"{streams:2} streams, {name}: {spread(values, 0)} tokens/s")
    for ours, theirs in PAIRS:
        if theirs in speeds:
            ratio = spread(ratios(speeds[ours], speeds[theirs]))
            print(f"{streams:2} streams, {ours} / {theirs}: {ratio}", flush=True)
    return speeds


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes, names = figure.subplots(), list(next(iter(results.values())))
    for place, name in enumerate(names):
        runs = [speeds[name] for speeds in results.values()]
        middles = [statistics.median(values) for values in runs]
        reach = [
            [abs(end(values) - middle) for values, middle in zip(runs, middles, strict=True)]
            for end in (min, max)
        ]
        lefts = [group + place / (len(names) + 1) for group in range(len(runs))]
        axes.bar(lefts, middles, 1 / (len(names) + 1), yerr=reach, label=name, capsize=2)
    middle = (len(names) - 1) / 2 / (len(names) + 1)
    labels = [f"{streams} stream{'s' * (streams > 1)}" for streams in results]
    axes.set_xticks([group + middle for group in range(len(results))], labels)
    axes.set_ylabel("Tokens/s: median and range")
    axes.set_title("SmolLM2-135M-Instruct, 64 tokens in and 128 out")
    axes.legend()
    figure.savefig(path, dpi=100)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--llama", nargs=3, metavar=("LLAMA_SERVER", "F16_GGUF", "Q8_0_GGUF"))
    add("--vllm", metavar="PROGRAM")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--rounds", type=int, default=5, help="three times as many for one stream")
    parser.add_argument("--json", type=Path, help="write every round's figures")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    results = {streams: await race(arguments, streams) for streams in arguments.streams}
    if arguments.json:
        arguments.json.write_text(json.dumps(results))
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    asyncio.run(main())
