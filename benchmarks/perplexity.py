"""What each precision costs: perplexity on the reference manual that every Python has."""

import argparse
import asyncio
import math
import statistics
from pydoc_data.topics import topics

from cog_llm import LLM
from tests.support import SMOLLM2

PASSAGES = 20
TOKENS = 512


async def scores(model, precision):
    async with LLM(model, config=False, precision=precision) as llm:
        ids = llm._pipeline.planner.tokenizer.encode("\n".join(topics.values()))
        tokens = []
        for start in range(0, len(ids), len(ids) // PASSAGES)[:PASSAGES]:
            passage = ids[start : start + TOKENS]
            reply = await llm.generate(
                prompt_ids=passage, max_tokens=1, logprobs=1, prompt_logprobs=True
            )
            tokens += reply.prompt_logprobs[1:]
        return tokens


async def main(model):
    exact = None
    for precision in ("f16", "int8"):
        tokens = await scores(model, precision)
        exact = exact or tokens
        same = statistics.fmean(
            a.top[0][0] == b.top[0][0] for a, b in zip(tokens, exact, strict=True)
        )
        perplexity = math.exp(-statistics.fmean(token.logprob for token in tokens))
        print(f"{precision}: {perplexity:.3f}, and f16's likeliest token at {same:.1%} of places")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    asyncio.run(main(parser.parse_args().model))
