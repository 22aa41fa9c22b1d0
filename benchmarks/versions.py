"""This checkout against another, in turns: the relay's CPU time, and tokens/s at 8 streams."""

import argparse
import asyncio
import contextlib
import os
from functools import partial
from pathlib import Path

import httpx
import psutil

from cog_llm.system.transport import StreamingClient
from tests.support import ROOT, SMOLLM2
from tests.support.processes import Server, descendants

from . import peers, relay
from .rounds import in_turns, ratios, spread


def server(root, *flags):
    return Server("--model", SMOLLM2, *flags, env={"PYTHONPATH": str(root)}, cwd=root)


async def openai_stream(client, count):
    body = {"prompt": "Hi", "max_tokens": count, "temperature": 0, "stop": relay.INPUTS["stop"]}
    async with client.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
        assert b'"length"' in (await reply.aread())[-300:]


@contextlib.asynccontextmanager
async def relay_cost(api, url, root):
    with server(root, "--api", api, "--engine-url", url) as running:
        tree = [psutil.Process(running.pid), *descendants(running.pid)]
        for thread in [thread for process in tree for thread in process.threads()]:
            os.sched_setaffinity(thread.id, [relay.MEASURED_CORE])
        stream = relay.cog_stream if api == "cog" else openai_stream
        async with StreamingClient(httpx.URL(running.url)) as client:
            yield lambda: relay.microseconds(
                stream, client, 256, lambda: sum(sum(p.cpu_times()[:2]) for p in tree)
            )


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
    os.sched_setaffinity(0, [relay.SCRIPT_CORE])
    with relay.paced_triton(50) as url:
        for api in ("cog", "openai"):
            await compare(f"µs a token, --api {api}", partial(relay_cost, api, url), *against)


if __name__ == "__main__":
    asyncio.run(main())
