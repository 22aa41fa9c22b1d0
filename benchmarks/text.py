"""The cost of text handling: late tokens against early ones, and large inputs against small."""

import asyncio
import itertools
import statistics
import time

from cog_llm import LLM
from cog_llm.errors import UserError
from cog_llm.request.inputs import Inputs
from tests.support import SMOLLM2
from tests.support.scripted_triton import INPUTS, ScriptedTriton

STOPS = ["\nUser:", "<|im_start|>user", " the end", "###"]
TEXT = "Plain prose, then the 🦜 and 鬱 # and\nUse of near stops at the very least. "


def seconds_per_token(planner):
    """Over the same 200 tokens, once around token 100 and once around token 8,000."""
    ids = list(itertools.islice(itertools.cycle(planner.tokenizer.encode(TEXT)), 200))
    inputs = Inputs.parse({"prompt": "Hi", "max_tokens": 10**6, "stop": STOPS})
    reply, spans = planner.plan(inputs).new_reply(), []
    for _ in range(40):
        started = time.perf_counter()
        for token_id in ids:
            reply.feed(token_id)
        spans.append((time.perf_counter() - started) / len(ids))
    assert reply.finish_reason is None
    return spans[0], spans[-1]


async def timed(request):
    """The seconds that a request takes, and the longest that the event loop was held up."""
    task, started, longest = asyncio.ensure_future(request), time.perf_counter(), 0
    while not task.done():
        before = time.perf_counter()
        await asyncio.wait([task], timeout=0.001)
        longest = max(longest, time.perf_counter() - before)
    assert task.exception() is None or isinstance(task.exception(), UserError)
    return time.perf_counter() - started, longest


async def main():
    inputs = [*INPUTS, "guided_decoding_guide", "guided_decoding_guide_type"]
    with_grammars = ScriptedTriton(inputs, {"guided_decoding_backend": "xgrammar"})
    async with with_grammars as triton, LLM(SMOLLM2, engine_url=triton.url) as llm:
        planner = llm.pipeline.planner
        early, late = map(
            statistics.median, zip(*(seconds_per_token(planner) for _ in range(200)), strict=True)
        )
        print(f"decoding and four stops: {early * 1e6:.2f} us at token 100, ", end="")
        print(f"{late * 1e6:.2f} us at token 8,000: ratio {late / early:.2f}")
        message = {"role": "user", "content": "Hello there."}
        for name, size, inputs in [
            ("prompt bytes", 8_000_000, lambda n: {"prompt": "word " * (n // 5)}),
            ("bytes of spaces", 8_000_000, lambda n: {"prompt": " " * n + "a"}),
            ("messages", 10_000, lambda n: {"messages": [message] * n}),
            (
                "stops",
                256,
                lambda n: {"prompt": "a", "stop": [f"{i:03}{n:04}" * 142 for i in range(n)]},
            ),
            (
                "schema fields",
                10_000,
                lambda n: {
                    "prompt": "a",
                    "json_schema": {"properties": {str(i): {"type": "string"} for i in range(n)}},
                },
            ),
        ]:
            tenth, _ = await timed(llm.generate(**inputs(size // 10), max_tokens=1))
            whole, pause = await timed(llm.generate(**inputs(size), max_tokens=1))
            print(
                f"{size:>9,} {name}: {whole:.2f} s, {whole / tenth:.1f} times a tenth as many; ",
                end="",
            )
            print(f"other streams paused {pause * 1e3:.0f} ms")


if __name__ == "__main__":
    asyncio.run(main())
