"""For each line of input, prints the CPU seconds for a token of plain replies, without a network.

It uses little of the runtime, so that `parsing.py` can run it in another checkout.
"""

import asyncio
import sys
import time

from cog_llm import LLM
from cog_llm.engines.base import Chunk
from tests.support import SMOLLM2
from tests.support.scripted_triton import ScriptedTriton

TOKENS = 512
REPLIES = 20


async def main(size):
    async with ScriptedTriton() as triton, LLM(SMOLLM2, engine_url=triton.url, config=False) as llm:
        text = "Plain prose, as most replies are, with a list:\n- one\n- two. " * TOKENS
        ids = llm._pipeline.planner.tokenizer.encode(text)[:TOKENS]

        async def generate(request):
            for start in range(0, TOKENS, size):
                yield Chunk(ids[start : start + size])

        llm._pipeline.supervisor.generate = generate
        while sys.stdin.readline():
            started = time.process_time()
            for _ in range(REPLIES):
                async for _ in llm.stream("Hi", max_tokens=TOKENS):
                    pass
            print((time.process_time() - started) / TOKENS / REPLIES, flush=True)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
