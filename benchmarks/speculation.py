"""One greedy stream's tokens/s with each kind of speculative decoding, against without it."""

import argparse
import asyncio
import contextlib
from functools import partial

from cog_llm import LLM

from .rounds import in_turns, ratios, spread

CODE = """\
def total_price(items, tax_rate):
    total = 0
    for item in items:
        if item.quantity <= 0:
            raise ValueError("quantity must be positive")
        total += item.price * item.quantity
    if total > 100:
        total -= total * 0.05
    total += total * tax_rate
    return round(total, 2)
"""
NEWS = (
    "The town council met on Tuesday to discuss the old harbour bridge. Engineers said that the "
    "bridge needs new steel cables before the winter storms. The repairs will cost two million "
    "pounds and will take about nine months. During the work, a free ferry will carry people "
    "across the river every twenty minutes."
)
TASKS = {
    "an edit": f"Rename `total` to `amount` and give the whole function again.\n\n{CODE}",
    "a summary": f"Summarise this in two sentences.\n\n{NEWS}",
    "a question": "Why is the sky blue?",
}


async def run(llm, prompt):
    reply = await llm.generate(prompt, temperature=0, max_tokens=80)
    return (reply.output_token_count - 1) / (
        reply.total_time - reply.time_to_first_token
    ), reply.text


async def main(arguments):
    ways = {"plain": {}, "prompt_lookup": {"prompt_lookup": True}}
    if arguments.draft:
        flags = {"spec_type": "draft-simple", "model_draft": arguments.draft, "spec_draft_n_max": 4}
        ways["a draft model"] = {"engine_args": flags}
    shared = {"precision": arguments.precision, "engine_executable": arguments.program}
    shared |= {"config": False, "context_length": 511, "max_concurrency": 1}
    async with contextlib.AsyncExitStack() as stack:
        llms = {
            n: await stack.enter_async_context(LLM(arguments.model, **shared, **own))
            for n, own in ways.items()
        }
        for task, prompt in TASKS.items():
            runs = await in_turns(
                {n: partial(run, llm, prompt) for n, llm in llms.items()}, arguments.rounds
            )
            usual, texts = zip(*runs.pop("plain"), strict=True)
            for name, results in runs.items():
                speeds, own = zip(*results, strict=True)
                same = "the same text" if own == texts else "another text"
                gain = spread(ratios(speeds, usual))
                print(f"{task}, {name}: {gain} of {spread(usual, 0)} tokens/s, {same}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--precision")
    parser.add_argument("--program", help="llama-server, for a GGUF file")
    parser.add_argument("--draft", help="a smaller GGUF file")
    parser.add_argument("--rounds", type=int, default=3)
    asyncio.run(main(parser.parse_args()))
