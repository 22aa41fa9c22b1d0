"""Our CPU time for each token, with 64 streams from a scripted Triton and four stops.

The script sends one token to every stream at each step, as a GPU would. It takes one core, and
whatever is measured the other.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import multiprocessing
import os
import random
import time

import httpx
import psutil

from cog_llm import LLM
from cog_llm.system.transport import streaming_client
from tests.support import SMOLLM2
from tests.support.processes import Server, descendants
from tests.support.scripted_triton import ScriptedTriton, tokens

from .rounds import in_turns, ratios, spread

STREAMS = 64
INPUTS = {"prompt_template": "{prompt}", "temperature": 0}
INPUTS["stop"] = ["\nUser:", "</answer>", " the end of it all", "### Instruction"]
SCRIPT_CORE, MEASURED_CORE = 0, 1


class PacedTriton(ScriptedTriton):
    """One task writes to all streams, so that the script is never the slower side."""

    def __init__(self, steps_per_second):
        super().__init__()
        self._pause, self._streams = 1 / steps_per_second, {}
        events = tokens(*random.Random(0).choices(range(5000, 40000), k=997))
        self._chunks = [b"%x\r\n%s\r\n" % (len(event), event) for event in events]

    async def _reply(self, reader, writer, body):
        writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
        chunks = itertools.islice(itertools.cycle(self._chunks), body["request_output_len"])
        self._streams[writer] = itertools.chain(chunks, [b"0\r\n\r\n"])
        try:
            await reader.read()
        finally:
            del self._streams[writer]

    async def run(self):
        loop = asyncio.get_running_loop()
        start = loop.time()
        for step in itertools.count():
            await asyncio.sleep(start + step * self._pause - loop.time())
            for writer, chunks in self._streams.items():
                writer.write(next(chunks, b""))


def serve(steps_per_second, pipe):
    async def main():
        async with PacedTriton(steps_per_second) as triton:
            pipe.send(triton.url)
            await triton.run()

    os.sched_setaffinity(0, [SCRIPT_CORE])
    asyncio.run(main())


@contextlib.contextmanager
def paced_triton(steps_per_second):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(steps_per_second, theirs), daemon=True)
    process.start()
    try:
        yield ours.recv()
    finally:
        process.kill()


async def bare_stream(client, count):
    body = {"input_ids": [1], "input_lengths": 1, "request_output_len": count}
    async with client.stream("POST", "/v2/models/tensorrt_llm/generate_stream", json=body) as reply:
        async for line in reply.aiter_lines():
            if line:
                json.loads(line[6:])
                count -= 1
    assert count == 0


async def our_stream(llm, count):
    stream = llm.stream("Hi", max_tokens=count, **INPUTS)
    async for _ in stream:
        pass
    assert stream.result.output_token_count == count


async def cog_stream(client, count):
    body, tail = {"input": {"prompt": "Hi", "max_tokens": count, **INPUTS}}, b""
    headers = {"accept": "text/event-stream"}
    async with client.stream("POST", "/predictions", json=body, headers=headers) as reply:
        async for chunk in reply.aiter_raw():
            tail = tail[-200_000:] + chunk if tail or b"completed" in chunk else b""
    assert json.loads(tail.split(b"data: ")[-1])["metrics"]["output_token_count"] == count


async def microseconds(stream, client, count, clock=time.process_time):
    await asyncio.sleep(0.2)  # for Cog to free its slots
    before = clock()
    await asyncio.gather(*(stream(client, count) for _ in range(STREAMS)))
    return (clock() - before) / (STREAMS * count) * 1e6


async def compare(rounds, steps_per_second, count):
    with (
        paced_triton(steps_per_second) as url,
        Server("--api", "cog", "--model", SMOLLM2, "--engine-url", url) as server,
    ):
        tree = [psutil.Process(server.pid), *descendants(server.pid)]
        async with (
            LLM(SMOLLM2, config=False, engine_url=url) as llm,
            httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as bare,
            streaming_client(httpx.URL(server.url)) as cog,
        ):

            async def through_cog():
                os.sched_setaffinity(0, [SCRIPT_CORE])  # here this process is only the reader
                try:
                    return await microseconds(
                        cog_stream, cog, count, lambda: sum(sum(p.cpu_times()[:2]) for p in tree)
                    )
                finally:
                    os.sched_setaffinity(0, [MEASURED_CORE])

            costs = await in_turns(
                {
                    "a bare httpx loop": lambda: microseconds(bare_stream, bare, count),
                    "LLM.stream": lambda: microseconds(our_stream, llm, count),
                    "with all of Cog's server": through_cog,
                },
                rounds,
            )
    for name, values in costs.items():
        ratio = spread(ratios(values, costs["a bare httpx loop"]))
        print(f"{name}: {spread(values, 0)} µs a token, {ratio} of the bare loop")


async def long_replies(steps_per_second):
    """At this pace a relay that fell behind would show in the time."""
    with paced_triton(steps_per_second) as url:
        async with LLM(SMOLLM2, config=False, engine_url=url) as llm:
            short = await microseconds(our_stream, llm, 1024)
            started = time.monotonic()
            long = await microseconds(our_stream, llm, 8191)
            speed = STREAMS * 8191 / (time.monotonic() - started)
    print(
        f"offered {STREAMS * steps_per_second:,} tokens/s, it relays {speed:,.0f} with "
        f"{long * speed / 1e4:.0f}% of one core: {long:.0f} µs a token over a full context of "
        f"8,192, {long / short:.2f} of the cost over 1,024"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("compare", "long"), help="default: both")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, [MEASURED_CORE])
    if arguments.part != "long":
        asyncio.run(compare(arguments.rounds, steps_per_second=50, count=256))
    if arguments.part != "compare":
        asyncio.run(long_replies(steps_per_second=200))


if __name__ == "__main__":
    main()
