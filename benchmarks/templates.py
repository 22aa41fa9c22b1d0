"""How many chat templates in a folder carry a whole chat, and round-trip a call and reasoning.

    python -m benchmarks.templates FOLDER

Each runs twice: with a tokenizer that has its markers as special tokens, and with one that has not.
"""

import itertools
import json
import logging
import re
import sys
from collections import Counter
from functools import partial
from pathlib import Path

from cog_llm.config.files import read_text
from cog_llm.errors import CogLLMError
from cog_llm.system.log import logger
from tests.support.formats import TextModel

MARKER = re.compile(r"<\|[^<>\s]+>|<[^<>\s]+\|>|<｜[^<>\s]+｜>|\[/?[A-Z_]{4,}\]")  # noqa: RUF001
ARGUMENTS = {"port": "Saint-Malo, 7 km", "code": "0042", "days": 3, "units": ["m", "ft"]}
TYPES = {"port": "string", "code": "string", "days": "integer", "units": "array"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "tide", "description": "Heights.", "parameters": SCHEMA},
    },
    {"type": "function", "function": {"name": "moon_phase"}},
]
ASKED = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True, "thinking": True}}
QUESTION = {"role": "user", "content": "QUESTION"}


def calling(*arguments, **fields):
    calls = [
        {
            "id": f"call_{n:024x}",
            "type": "function",
            "function": {"name": "tide", "arguments": text},
        }
        for n, text in enumerate(map(json.dumps, arguments))
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls} | fields


def result(number, text):
    return {"role": "tool", "tool_call_id": f"call_{number:024x}", "content": text}


OPENING = [{"role": "system", "content": "SYSTEM"}, {"role": "developer", "content": "DEVELOPER"}]
CHATS = {
    "chat": [*OPENING, QUESTION, calling({"port": "BREST"}), result(0, "RESULT")],
    "hard chat": [
        *OPENING,
        {"role": "assistant", "content": "GREETING"},
        *(QUESTION, {"role": "user", "content": [{"type": "text", "text": "AGAIN"}]}),
        calling({"port": "BREST"}, {"port": "DOVER"}, content="PREAMBLE", reasoning="Hm."),
        *(result(0, "RESULT"), result(1, "OTHER"), {"role": "assistant", "content": "ANSWER"}),
        *({"role": "system", "content": "REMINDER"}, {"role": "user", "content": "THANKS"}),
    ],
}


def lost(model, messages):
    wanted = [*re.findall(r"[A-Z]{5,}", json.dumps(messages)), "moon_phase", "Heights.", "units"]
    text = model.prompt(messages, tools=TOOLS)
    return [word for word in wanted if word.lower() not in text.lower()]


def shared(first, second, step=1):
    """Return the words and tags that both begin with, or with a step of -1 end with."""
    words = [re.findall(r"<[^<>\s]+>|\w+|\W", text)[::step] for text in (first, second)]
    same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*words, strict=False))
    return "".join([word for word, _ in same][::step])


def written(model, message):
    """Return what follows the generation prompt when the template renders this as the reply."""
    opening = model.prompt([QUESTION], **ASKED).rpartition("QUESTION")[2]
    text = model.prompt([QUESTION, message], **ASKED, add_generation_prompt=False)
    text = text.rpartition("QUESTION")[2]
    return text.removeprefix(shared(opening, text)).strip()


def replied(model, message):
    """Return what the model would write, up to the end of its turn, and how we parse it."""
    ending = written(model, {"role": "assistant", "content": "ANSWER"}).partition("ANSWER")[2]
    text = written(model, message | {"reasoning_content": "REASONING"})
    # That end is one token to the model's own tokenizer, and may be text to this one.
    text = text.removesuffix(shared(ending, text, -1))
    plan = model.plan(**ASKED)
    reasoning = model.renderer.format.reasoning
    if plan.new_reply().is_thinking and "REASONING" not in text:
        text = f"REASONING{reasoning.closing}{text}"
    return text, model.parse(text, **ASKED)


def call_fault(model, count):
    one_turn, two_turns = (
        re.sub(r"[0-9a-f]{9,}", "", model.prompt([QUESTION, *chat], **ASKED))
        for chat in ([calling({}, {})], [calling({}), calling({})])
    )
    if count > 1 and one_turn == two_turns:
        return None  # the template takes one call a turn
    _, parsed = replied(model, calling(*[ARGUMENTS] * count))
    calls = [(call.name, json.loads(call.arguments)) for call in parsed.calls]
    # Hermes' markup, which we write if we know no other, would round-trip and prove nothing.
    is_right = model.renderer.format.has_own_calls and calls == [("tide", ARGUMENTS)] * count
    return "" if is_right and not MARKER.sub("", parsed.answer).strip() else parsed.whole


def reasoning_fault(model):
    """Return how reasoning fails to round-trip, or None if the template shows none."""
    text, parsed = replied(model, {"role": "assistant", "content": "ANSWER"})
    if "REASONING" not in text:
        return None
    return "" if parsed.whole == ("REASONING", "ANSWER", []) else parsed.whole


def judge(source):
    """Return the format in words, and for each check that applies, what failed or else ""."""
    verdicts = {}
    for specials in (sorted(set(MARKER.findall(source))), ()):
        model = TextModel(source, specials)
        checks = {name: partial(lost, model, messages) for name, messages in CHATS.items()}
        if model.renderer.capabilities.shows_tools or "tool_calls" in source:
            checks |= {
                "call": partial(call_fault, model, 1),
                "two calls": partial(call_fault, model, 2),
            }
        for name, check in (checks | {"reasoning": partial(reasoning_fault, model)}).items():
            try:
                fault = check()
            except CogLLMError as error:
                fault = error.detail[:100]
            if fault is not None:
                verdicts[name] = verdicts.get(name) or fault
    return str(model.renderer.format).partition(" (")[0], verdicts


def main(folder):
    logger.setLevel(logging.ERROR)
    tried = Counter()
    passed = Counter()
    for path in sorted(Path(folder).glob("*.jinja")):
        form, verdicts = judge(read_text(path))
        failures = {name: fault for name, fault in verdicts.items() if fault}
        print(f"{path.stem[:44]:<45}{form:<54}{failures or ''}")
        tried.update(verdicts.keys())
        passed.update(verdicts.keys() - failures.keys())
    for name, count in tried.items():
        print(f"{name}: {passed[name]} of {count}")


if __name__ == "__main__":
    main(*sys.argv[1:])
