"""This checkout against another, in turns: the relay's CPU time, and tokens/s at 8 streams."""

import argparse
import asyncio
import contextlib
from functools import partial
from pathlib import Path

import httpx

from tests.support import ROOT, SMOLLM2
from tests.support.processes import Server

from . import peers, relay
from .paced_vllm import PacedVllm
from .rounds import in_turns, ratios, spread


def server(root, *flags):
    command = [root / ".venv/bin/python", "-m", "cog_llm"]  # each has its own packages
    return Server("--model", SMOLLM2, *flags, command=command, cwd=root)


@contextlib.asynccontextmanager
async def relay_cost(api, engine, root):
    flags = ("--api", api, "--engine", "vllm", "--engine-url", f"127.0.0.1:{engine.port}")
    with contextlib.ExitStack() as stack:
        measured = await relay.measured_server(stack, api, partial(server, root, *flags))
        yield partial(measured.microseconds, 200)


@contextlib.asynccontextmanager
async def speed(root):
    with server(root, "--api", "cog") as running:
        async with peers.reached(httpx.URL(running.url).port, "cog") as target:
            yield partial(peers.loader(target), 8, 8)


async def compare(title, contender, other, rounds):
    async with contender(ROOT) as ours, contender(other) as theirs:
        await in_turns({"this": ours, "other": theirs}, 1)  # to warm up
        found = await in_turns({"this": ours, "other": theirs}, rounds)
    shown = ", ".join(f"{name} {spread(values, 0)}" for name, values in found.items())
    print(f"{title}: {shown}, ratio {spread(ratios(*found.values()))}", flush=True)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the folder of the other checkout")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    against = arguments.other.resolve(), arguments.rounds
    await compare("tokens/s at 8 streams", speed, *against)
    async with PacedVllm() as engine:
        for api in ("cog", "openai"):
            await compare(f"µs a token, --api {api}", partial(relay_cost, api, engine), *against)


if __name__ == "__main__":
    asyncio.run(main())
