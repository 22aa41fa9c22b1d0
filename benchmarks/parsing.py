"""The cost of parsing a reply: late tokens against early ones, and a plain reply against before.

python -m benchmarks.parsing [--against OTHER_CHECKOUT]
"""

import argparse
import asyncio
import json
import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path

from tests.support import ROOT
from tests.support.families import FAMILIES, TIDE
from tests.support.formats import TextModel

from .rounds import in_turns, ratios, spread

TEXT = "Plain prose, then the 🦜 and 鬱 # and\nUse of near stops at the very least. "
LATE = 100_000
DECLARED = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
        "content": {},
    },
}


def early_and_late(feed, span):
    """Seconds for a token, over the same tokens near the start and after LATE of them."""
    seconds = []
    for _ in range(LATE // len(span) + 10):
        started = time.perf_counter()
        for token in span:
            feed(token)
        seconds.append((time.perf_counter() - started) / len(span))
    return min(seconds[1:10]), min(seconds[-9:])


def report(name, runs):
    early, late = zip(*runs, strict=True)
    costs = " and ".join(f"{statistics.median(values) * 1e6:.1f}" for values in (early, late))
    print(f"{name:<34}{costs} us: {spread(ratios(late, early))}")


def growth():
    print(f"A token near the start and near token {LATE:,}, and their ratio")
    hermes, xml = (TextModel(FAMILIES[name].template) for name in ("hermes", "qwen-xml"))
    in_json, in_xml = (FAMILIES[name].call.partition("PORT")[0] for name in ("hermes", "qwen-xml"))
    for name, model, start, text, tools in [
        ("a plain answer", hermes, "", TEXT, []),
        ("a thought", hermes, "<think>", TEXT, []),
        ("an answer, with tools", hermes, "", TEXT, TIDE),
        ("an argument in JSON", hermes, in_json, json.dumps(TEXT, ensure_ascii=False)[1:-1], TIDE),
        ("an argument between tags", xml, in_xml, TEXT, TIDE),
    ]:
        runs = []
        for _ in range(5):
            reply = model.plan(tools=tools).new_reply()
            for token_id in model.ids(start):
                reply.feed(token_id)
            runs.append(early_and_late(reply.feed, model.ids(text) * 8))
        report(name, runs)
    transformers_parser(hermes)


def transformers_parser(model):
    from transformers.utils.chat_parsing import ResponseParser

    new = partial(ResponseParser, DECLARED, prefix="", tokenizer=model.tokenizer.pretrained)
    span = [[token_id] for token_id in model.ids(TEXT) * 8]
    report("transformers' parser, plain", [early_and_late(new().feed, span) for _ in range(3)])
    for name, arguments in (("broken JSON", "{"), ("its closing tag", '{"a": "</tool_call>"}')):
        try:
            new().feed(
                model.ids(f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>')
            )
            print(f"It takes a call with {name}.")
        except ValueError:
            print(f"It raises on a call with {name}.")


async def plain_replies(other, rounds):
    """Each checkout runs in a process of its own, which streams a reply when it is told to."""

    async def measure(process):
        process.stdin.write(b"\n")
        return float(await process.stdout.readline())

    for size in (1, 8):
        workers = {
            root: await asyncio.create_subprocess_exec(
                *(sys.executable, Path(__file__).with_name("parsing_worker.py"), str(size)),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": str(root)},
                cwd=root,
            )
            for root in (ROOT, other)
        }
        contenders = {root: partial(measure, process) for root, process in workers.items()}
        await in_turns(contenders, 2)
        ours, theirs = (await in_turns(contenders, rounds)).values()
        print(
            f"A plain chat, {size} tokens in a chunk: {statistics.median(ours) * 1e6:.2f}"
            f" us a token, {spread(ratios(ours, theirs))} of the other checkout's"
        )
        for process in workers.values():
            process.stdin.close()
            await process.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=lambda text: Path(text).resolve())
    parser.add_argument("--rounds", type=int, default=41)
    arguments = parser.parse_args()
    growth()
    if arguments.against:
        asyncio.run(plain_replies(arguments.against, arguments.rounds))
