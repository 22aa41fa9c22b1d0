"""The cost of parsing a reply: late tokens against early ones."""

import json
import statistics
import time
from functools import partial

from tests.support.families import FAMILIES, TIDE
from tests.support.formats import TextModel

from .rounds import ratios, spread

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
    """Time a token, over the same tokens near the start and after LATE of them."""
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


def main():
    print(f"A token near the start and near token {LATE:,}, and their ratio")
    hermes, xml = (TextModel(FAMILIES[name].template) for name in ("hermes", "qwen-xml"))
    in_json, in_xml = (FAMILIES[name].call.partition("PORT")[0] for name in ("hermes", "qwen-xml"))
    for name, model, start, text, tools in [
        ("a plain answer", hermes, "", TEXT, []),
        ("reasoning", hermes, "<think>", TEXT, []),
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


if __name__ == "__main__":
    main()
