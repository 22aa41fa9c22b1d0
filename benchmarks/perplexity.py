"""What int8 costs: perplexity on Python's own reference manual, which every Python has."""

import asyncio
import math
import statistics
from pydoc_data.topics import topics

from cog_llm import LLM
from tests.support import SMOLLM2

PASSAGES, TOKENS = 20, 512


async def scores(precision):
    async with LLM(SMOLLM2, config=False, precision=precision) as llm:
        ids = llm.pipeline.planner.tokenizer.encode("\n".join(topics.values()))
        tokens = []
        for start in range(0, len(ids), len(ids) // PASSAGES)[:PASSAGES]:
            passage = ids[start : start + TOKENS]
            reply = await llm.generate(
                prompt_ids=passage, max_tokens=1, logprobs=1, prompt_logprobs=True
            )
            tokens += reply.prompt_logprobs[1:]
        return tokens


async def main():
    results = {precision: await scores(precision) for precision in ("f16", "int8")}
    for precision, tokens in results.items():
        print(f"{precision}: {math.exp(-statistics.fmean(t.logprob for t in tokens)):.3f}")
    same = statistics.fmean(
        a.top[0][0] == b.top[0][0] for a, b in zip(*results.values(), strict=True)
    )
    print(f"the likeliest token is the same at {same:.1%} of {len(results['f16']):,} places")


if __name__ == "__main__":
    asyncio.run(main())
