"""The cost of text handling: late tokens against early ones, and a chat's next turn."""

import asyncio
import itertools
import statistics
import time

from cog_llm import LLM
from cog_llm.request.inputs import Inputs
from tests.support import SMOLLM2
from tests.support.scripted_triton import ScriptedTriton

from .rounds import ratios, spread

STOPS = ["\nUser:", "<|im_start|>user", " the end", "###"]
TEXT = "Plain prose, then the 🦜 and 鬱 # and\nUse of near stops at the very least. "


def seconds_per_token(planner):
    """Time the same 200 tokens, once around token 100 and once around token 8,000."""
    ids = list(itertools.islice(itertools.cycle(planner.tokenizer.encode(TEXT)), 200))
    inputs = Inputs.parse({"prompt": "Hi", "max_tokens": 10**6, "stop": STOPS})
    reply = planner.plan(inputs).new_reply()
    spans = []
    for _ in range(40):
        started = time.perf_counter()
        for token_id in ids:
            reply.feed(token_id)
        spans.append((time.perf_counter() - started) / len(ids))
    assert reply.finish_reason is None
    return spans[0], spans[-1]


def seconds_to_plan(planner, name, turns):
    """Time a chat of about 100 tokens a turn, which only calls with this `name` have sent."""
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": next(roles), "content": f"{name} {n} {TEXT * 4}"} for n in range(turns)]
    inputs = Inputs.parse({"messages": messages})
    started = time.perf_counter()
    planner.plan(inputs)
    return time.perf_counter() - started


def report_chats(planner):
    pairs = [[seconds_to_plan(planner, name, turns) for turns in (59, 61)] for name in range(50)]
    new, continued = ([seconds * 1e3 for seconds in column] for column in zip(*pairs, strict=True))
    print(f"planning a new chat of 59 turns: {spread(new)} ms; ", end="")
    print(f"{spread(continued)} ms with two more: ratio {spread(ratios(continued, new))}")


async def main():
    async with ScriptedTriton() as triton, LLM(SMOLLM2, engine_url=triton.url) as llm:
        planner = llm._pipeline.planner
        early, late = map(
            statistics.median, zip(*(seconds_per_token(planner) for _ in range(200)), strict=True)
        )
        print(f"decoding and four stops: {early * 1e6:.2f} us at token 100, ", end="")
        print(f"{late * 1e6:.2f} us at token 8,000: ratio {late / early:.2f}")
        report_chats(planner)


if __name__ == "__main__":
    asyncio.run(main())
