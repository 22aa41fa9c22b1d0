"""2,000 mixed requests at 32 concurrent, a fifth cancelled, and the engine killed five times.

Exits with an error unless the guarantees of docs/reliability.md held.
"""

import asyncio
import json
import logging
import os
import random
import time
from collections import Counter

import psutil

from cog_llm import LLM, CogLLMError
from tests.support import SMOLLM2
from tests.support.processes import STUB, descendants, engine_process, is_alive, run_files

SEED, REQUESTS, CONCURRENT, CANCELLED_SHARE = 0, 2000, 32, 0.2
KILLS = {300: STUB, 650: "tritonserver", 1000: "mpirun", 1350: STUB, 1700: "tritonserver"}
HANG_SECONDS = 120
TOPICS = ["rain", "chess", "bread", "the moon", "Python", "owls", "jazz", "volcanoes 🌋", "tea"]
ASKS = ["Explain {}.", "Write a poem about {}.", "List three facts about {}.", "Is {} good?"]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def greedy_pool(rng):
    prompts = [ask.format(topic) for ask in ASKS for topic in TOPICS]
    prompts += ["Summarise: " + " ".join(rng.choices(prompts, k=25)) for _ in range(4)]
    for index, prompt in enumerate(prompts):
        inputs = {"temperature": 0, "max_tokens": rng.randint(8, 40), "prompt": prompt}
        if index % 3 == 0:
            inputs["stop"] = [". ", "\n\n"]
        if index % 4 == 0:
            inputs["messages"] = [{"role": "user", "content": inputs.pop("prompt")}]
        yield inputs


def draw(rng, pool):
    """A request, its place in the pool if it is greedy, and when to cancel it."""
    index = rng.randrange(len(pool))
    sampled = [{}, {"seed": 1}, {"frequency_penalty": 0.5}, {"json_schema": SCHEMA}]
    extra = rng.choices([None, *sampled], weights=[60, 20, 8, 7, 5])[0]
    inputs = pool[index] if extra is None else pool[index] | {"temperature": 0.8} | extra
    cancel = rng.choice(["early", "mid-stream"]) if rng.random() < CANCELLED_SHARE else None
    return inputs, index if extra is None else None, cancel


async def outcome(llm, inputs, expected, cancel):
    try:
        async with (
            asyncio.timeout(0.05 if cancel == "early" else HANG_SECONDS),
            llm.stream(**inputs) as stream,
        ):
            chunks = []
            async for chunk in stream:
                if cancel:
                    return "cancelled"
                chunks.append(chunk)
    except TimeoutError:
        return "cancelled" if cancel == "early" else "hung"
    except CogLLMError as error:
        return "cancelled" if cancel else f"refused {error.code}"
    if cancel:
        return "cancelled"
    if expected in (None, text := "".join(chunks)):
        return "complete"
    print(f"{inputs} gave {text!r}, not {expected!r}")
    return "wrong text"


async def main():
    rng, seen, files, outcomes = random.Random(SEED), set(), set(), Counter()
    pool = list(greedy_pool(rng))
    work = iter(enumerate([draw(rng, pool) for _ in range(REQUESTS)]))

    def note_processes():
        seen.update(processes := descendants(os.getpid()))
        files.update(run_files(processes))

    async def client():
        for number, (inputs, index, cancel) in work:
            if number in KILLS:
                note_processes()
                guardian = psutil.Process(llm.pipeline.supervisor.instance.child.pid)
                is_mpirun = KILLS[number] == "mpirun"
                (guardian.children()[0] if is_mpirun else engine_process(llm, KILLS[number])).kill()
            expected = None if index is None else undisturbed[index]
            outcomes[await outcome(llm, inputs, expected, cancel)] += 1

    async with LLM(SMOLLM2, launcher="mpirun", config=False) as llm:
        undisturbed = [(await llm.generate(**inputs)).text for inputs in pool]
        await asyncio.gather(*(llm.generate(**draw(rng, pool)[0]) for _ in range(2 * CONCURRENT)))
        warm, started = psutil.Process().memory_info().rss, time.monotonic()
        await asyncio.gather(*(client() for _ in range(CONCURRENT)))
        growth = psutil.Process().memory_info().rss / warm - 1
        restarts = llm.pipeline.supervisor.restarts
        note_processes()
    left = [p.pid for p in seen if is_alive(p)] + [str(path) for path in files if path.exists()]
    share = outcomes["complete"] / (REQUESTS - outcomes["cancelled"])
    report = dict(outcomes, complete_share=round(share, 4), restarts=restarts, left_behind=left)
    report |= {"memory_growth": round(growth, 4), "seconds": round(time.monotonic() - started)}
    print(json.dumps(report, indent=2))
    assert share >= 0.95
    assert outcomes["hung"] == outcomes["wrong text"] == len(left) == 0
    assert restarts == len(KILLS)
    assert growth <= 0.1


if __name__ == "__main__":
    logging.getLogger("cog_llm").setLevel(logging.ERROR)
    asyncio.run(main())
