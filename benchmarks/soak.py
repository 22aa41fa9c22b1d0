"""2,000 mixed requests to the OpenAI server at 32 concurrent, with a fifth cancelled, bursts of
idle connections beyond its descriptors, and the engine killed five times.

Exits with an error unless the guarantees of docs/errors.md held.
"""

import asyncio
import contextlib
import json
import random
import time
from collections import Counter

import httpx
import openai
import psutil

from cog_llm.system.resource_errors import raise_descriptor_limit
from tests.support import SMOLLM2
from tests.support.processes import COMMAND, STUB, Server, descendants, is_alive, run_files
from tests.support.schemas import GENERATED

SEED = 0
REQUESTS = 2000
CONCURRENT = 32
CANCELLED_SHARE = 0.2
KILLS = {300: STUB, 650: "tritonserver", 1000: "mpirun", 1350: STUB, 1700: "tritonserver"}
BURSTS = range(100, REQUESTS, 200)
BURST_CONNECTIONS = 1050
DESCRIPTORS = 1024
HANG_SECONDS = 120
TOPICS = ["rain", "chess", "bread", "the moon", "Python", "owls", "jazz", "volcanoes 🌋", "tea"]
ASKS = ["Explain {}.", "Write a poem about {}.", "List three facts about {}.", "Is {} good?"]
SCHEMAS = [schema for schema, _ in GENERATED.values()]
# SmolLM2 does not think by itself, so its thought is opened for it.
THOUGHT = {"role": "assistant", "content": "<think>Well,"}


def greedy_pool(rng):
    prompts = [ask.format(topic) for ask in ASKS for topic in TOPICS]
    prompts += ["Summarise: " + " ".join(rng.choices(prompts, k=25)) for _ in range(4)]
    for index, prompt in enumerate(prompts):
        inputs = {"temperature": 0, "max_tokens": rng.randint(8, 40)}
        inputs["messages"] = [{"role": "user", "content": prompt}]
        if index % 3 == 0:
            inputs["stop"] = [". ", "\n\n"]
        if index % 5 == 0:
            inputs["messages"].append(THOUGHT)
            inputs |= {"continue_final_message": True, "max_reasoning_tokens": 6}
        if index % 10 in (0, 7):
            inputs["guided_json"] = rng.choice(SCHEMAS)
        yield inputs


def draw(rng, pool):
    """A request, its place in the pool if it is greedy, and when to cancel it."""
    index = rng.randrange(len(pool))
    sampled = [{}, {"seed": 1}, {"frequency_penalty": 0.5}, {"guided_json": rng.choice(SCHEMAS)}]
    extra = rng.choices([None, *sampled], weights=[60, 20, 8, 7, 5])[0]
    inputs = pool[index] if extra is None else pool[index] | {"temperature": 0.8} | extra
    cancel = rng.choice(["early", "mid-stream"]) if rng.random() < CANCELLED_SHARE else None
    return inputs, index if extra is None else None, cancel


async def read(sdk, inputs, *, leaves=False):
    """The thought and the answer."""
    options = {"model": "any", "messages": inputs["messages"], "extra_body": inputs}
    thought = answer = ""
    async with await sdk.chat.completions.create(**options, stream=True) as stream:
        async for chunk in stream:
            if leaves:
                break
            thought += getattr(chunk.choices[0].delta, "reasoning", "")
            answer += chunk.choices[0].delta.content or ""
    return thought, answer


async def outcome(sdk, inputs, expected, cancel):
    try:
        async with asyncio.timeout(0.05 if cancel == "early" else HANG_SECONDS):
            texts = await read(sdk, inputs, leaves=bool(cancel))
    except TimeoutError:
        return "cancelled" if cancel == "early" else "hung"
    except openai.APIError as error:
        return "cancelled" if cancel else f"refused {error.code or type(error).__name__}"
    if cancel or expected in (None, texts):
        return "cancelled" if cancel else "complete"
    print(f"{inputs} gave {texts!r}, not {expected!r}")
    return "wrong text"


async def burst(url):
    with contextlib.ExitStack() as stack:
        for _ in range(BURST_CONNECTIONS):
            stack.callback((await asyncio.open_connection(url.host, url.port))[1].close)
        await asyncio.sleep(2)


async def soak(server, sdk, note_processes):
    rng = random.Random(SEED)
    outcomes = Counter()
    pool = list(greedy_pool(rng))
    work = iter(enumerate([draw(rng, pool) for _ in range(REQUESTS)]))

    async def client():
        for number, (inputs, index, cancel) in work:
            if number in KILLS:
                note_processes()
                next(p for p in descendants(server.pid) if runs(p, KILLS[number])).kill()
            if number in BURSTS:
                await burst(httpx.URL(server.url))
            expected = None if index is None else undisturbed[index]
            outcomes[await outcome(sdk, inputs, expected, cancel)] += 1

    undisturbed = [await read(sdk, inputs) for inputs in pool]
    await asyncio.gather(*(outcome(sdk, draw(rng, pool)[0], None, None) for _ in range(64)))
    memory = psutil.Process(server.pid).memory_info
    warm = memory().rss
    started = time.monotonic()
    await asyncio.gather(*(client() for _ in range(CONCURRENT)))
    return outcomes, memory().rss / warm - 1, round(time.monotonic() - started)


def runs(process, program):
    """mpirun goes on under another name."""
    name = process.cmdline()[0].rpartition("/")[2]
    return name == program or (program, name) == ("mpirun", "prterun")


async def main():
    seen = set()
    files = set()

    def note_processes():
        processes = descendants(server.pid)
        seen.update(processes)
        files.update(run_files(processes))

    raise_descriptor_limit()
    command = ["prlimit", f"--nofile={DESCRIPTORS}", *COMMAND]
    with Server("--model", SMOLLM2, "--launcher", "mpirun", command=command) as server:
        async with openai.AsyncOpenAI(
            base_url=f"{server.url}/v1", api_key="x", max_retries=0
        ) as sdk:
            outcomes, growth, seconds = await soak(server, sdk, note_processes)
        note_processes()
        crashes = server.log.count("The engine failed")
    left = [p.pid for p in seen if is_alive(p)] + [str(path) for path in files if path.exists()]
    share = outcomes["complete"] / (REQUESTS - outcomes["cancelled"])
    report = dict(outcomes, complete_share=round(share, 4), crashes=crashes, left_behind=left)
    print(json.dumps(report | {"memory_growth": round(growth, 4), "seconds": seconds}, indent=2))
    assert share >= 0.95
    assert outcomes["hung"] == outcomes["wrong text"] == len(left) == 0
    assert crashes == len(KILLS)
    assert growth <= 0.1


if __name__ == "__main__":
    asyncio.run(main())
