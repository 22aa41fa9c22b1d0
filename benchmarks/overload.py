"""The largest requests that the limits allow, ten at once, against the real server.

For each kind: the longest that the event loop was held, and the growth of the server's memory
beside the bytes sent. Exits with an error if one takes too long, or the server stops answering.
"""

import argparse
import asyncio
import json
import re
import resource
import sys
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil

from cog_llm import limits
from tests.support import SMOLLM2
from tests.support.processes import Server

CAP_BYTES = 2 << 30
CAP_SECONDS = 600
CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
COUNT = "/v1/messages/count_tokens"
ONE = {"max_tokens": 1}
HI = ONE | {"messages": [{"role": "user", "content": "Hi"}]}


def stops(n):
    return [f"{n:03}-{k:03}-".ljust(limits.MAX_STOP_CHARS, "x") for k in range(limits.MAX_STOPS)]


def wide_schema(n):
    return {
        "properties": {
            f"f{n}_{k}": {"type": "nope" if k == 6999 else "string"} for k in range(7000)
        }
    }


def thoughts(count):
    return {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "Hm. " * 250}] * count,
    }


def chat_of(content, count):
    return ONE | {"messages": [{"role": "user", "content": content}] * count}


# The path, how many at once, and the body of each.
CASES = {
    "256 stops of 1,000 characters": (CHAT, 160, lambda n: HI | {"stop": stops(n)}),
    "32 MiB of [1] as the prompt": (TEXT, 10, lambda n: {"prompt": [[1]] * 8_000_000}),
    "32 MiB of [1] in metadata": (CHAT, 10, lambda n: HI | {"metadata": [[1]] * 8_000_000}),
    "the most lists in metadata": (CHAT, 10, lambda n: HI | {"metadata": [[]] * 499_000}),
    "the most ids": (TEXT, 10, lambda n: {"prompt": [[1000 + n] * 2_000_000] * 2}),
    "8 MiB of text": (CHAT, 10, lambda n: chat_of("é word" * 1_190_000, 1)),
    "8 MiB in 10,000 messages": (CHAT, 10, lambda n: chat_of("word " * 160, 10_000)),
    "count 8 MB of `1, `": (COUNT, 1, lambda n: chat_of("1, " * 2_700_000, 1)),
    "tokenize 8 MB of `1, `": ("/tokenize", 1, lambda n: {"prompt": "1, " * 2_700_000}),
    "tokenize 8 MB of one letter": ("/tokenize", 1, lambda n: {"prompt": "a" * 8_000_000}),
    "8,000 thinking blocks": (COUNT, 1, lambda n: {"messages": [thoughts(8000), *HI["messages"]]}),
    "a schema of 7,000 fields": (CHAT, 10, lambda n: HI | {"guided_json": wide_schema(n)}),
    "a regex of 256 KiB": (CHAT, 10, lambda n: HI | {"regex": f"{n}" + "[ab]c?" * 43_000 + "("}),
    "100 prompts in each": (TEXT, 10, lambda n: ONE | {"prompt": ["Hi"] * 100, "stop": stops(n)}),
    "echo of 4,000 ids, 20 log-probs, n 128": (
        TEXT,
        1,
        lambda n: ONE | {"prompt": [*range(500, 4500)], "echo": True, "logprobs": 20, "n": 128},
    ),
}


def serve():
    """`cog-llm serve`, with a task that logs how late the loop wakes it."""
    from cog_llm import cli
    from cog_llm.server import running as server

    async def watch():
        while True:
            before = time.monotonic()
            await asyncio.sleep(0.005)
            late = time.monotonic() - before - 0.005
            if late > 0.005:
                print(f"late {late:.3f}", flush=True)

    async def watched(*arguments, serve_http=server.serve_http):
        watcher = asyncio.create_task(watch())
        await serve_http(*arguments)
        watcher.cancel()

    server.serve_http = watched
    sys.exit(cli.main())


def peak_bytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


async def measure(server, http, name):
    path, count, make = CASES[name]
    bodies = [json.dumps(make(n), separators=(",", ":")).encode() for n in range(count)]
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # starts the peak anew
    before = peak_bytes(server.pid)
    seen = len(server.log)
    started = time.monotonic()

    async def send(body):
        async with http.stream("POST", path, content=body) as response:
            size = sum([len(part) async for part in response.aiter_raw()])
        return response.status_code, size

    async with asyncio.timeout(CAP_SECONDS):
        answers = await asyncio.gather(*map(send, bodies))
    held = max(map(float, re.findall(r"late (\S+)", server.log[seen:])), default=0)
    moved = sum(map(len, bodies)) + sum(size for _, size in answers)
    grown = peak_bytes(server.pid) - before
    statuses = dict(Counter(status for status, _ in answers))
    print(
        f"{name}, {count} at once: {statuses} in {time.monotonic() - started:.1f} s; loop held "
        f"{held * 1000:.0f} ms; {grown >> 20} MiB more for {moved >> 20} MiB sent and received",
        flush=True,
    )
    assert (await http.post(CHAT, json=HI)).status_code == 200


async def main(names):
    command = [sys.executable, "-c", "from benchmarks.overload import serve; serve()"]
    with Server("--model", SMOLLM2, command=command) as server:
        process = psutil.Process(server.pid)
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + CAP_BYTES,) * 2)
        options = {"timeout": None, "trust_env": False, "limits": httpx.Limits()}
        headers = {"content-type": "application/json"}
        async with httpx.AsyncClient(base_url=server.url, headers=headers, **options) as http:
            for name in CASES:
                if not names or any(part in name for part in names):
                    try:
                        await measure(server, http, name)
                    except httpx.HTTPError as error:
                        error.add_note(f"In {name!r}. The server said:\n{server.log[-3000:]}")
                        raise


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="parts of their names")
    asyncio.run(main(parser.parse_args().cases))
