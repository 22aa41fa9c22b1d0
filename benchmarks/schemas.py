"""A plain stream's speed beside a costly schema, as a share of its speed beside another stream.

Each schema is new to the engine, so the time that it takes to compile counts too.
"""

import asyncio
import contextlib
import time

from cog_llm import LLM, errors
from tests.support import SMOLLM2

from .rounds import spread

ROUNDS = 3
PLAIN = {"temperature": 0, "ignore_eos": True, "max_tokens": 4000}
TEXT = {"type": "string"}


def fields(schemas, required=True):
    return {"type": "object", "properties": schemas, "required": [*schemas] if required else []}


# Each takes a number, which makes it differ from round to round.
SCHEMAS = {
    "a string of 60 to 300": lambda n: TEXT | {"minLength": 60, "maxLength": 300 + n},
    "a string of 300 to 100,000": lambda n: TEXT | {"minLength": 300 + n, "maxLength": 100_000},
    "a pattern with counts": lambda n: TEXT | {"pattern": f"^[a-zA-Z ,.]{{200,{250 + n}}}$"},
    "an ambiguous pattern": lambda n: TEXT | {"pattern": f"^(.*a){{20}}.{{{30 + n}}}$"},
    "1,000 optional fields": lambda n: fields({f"f{n}_{k}": TEXT for k in range(1000)}, False),
    "48 objects that begin alike": lambda n: {
        "anyOf": [fields({"a": TEXT | {"minLength": 99}, f"b{n}_{k}": TEXT}) for k in range(48)]
    },
    "1,000 objects that begin alike": lambda n: {
        "anyOf": [fields({"a": TEXT, f"b{n}_{k}": TEXT}) for k in range(1000)]
    },
    "1,000 tagged objects": lambda n: {
        "anyOf": [fields({"a": {"const": f"{n} {k}"}, "b": TEXT}) for k in range(1000)]
    },
    "an enum of 15,000": lambda n: {"enum": [f"{k * 7919} {n}" for k in range(15_000)]},
    "50 to 1,000 numbers": lambda n: {
        "items": {"type": "integer", "minimum": 17, "maximum": 98765 + n, "multipleOf": 7},
        "minItems": 50,
        "maxItems": 1000,
    },
}


async def speed_beside(llm, **inputs):
    """Measure a stream's tokens/s while this request repeats, and its first run's seconds."""
    replies = await llm.prepare([{"prompt": "Count upwards from one.", **PLAIN}])
    async with contextlib.aclosing(replies.events()) as events:
        await anext(events)
        before = replies.usage()["completion_tokens"]
        started = time.monotonic()
        first = 0
        while not first or time.monotonic() - started < first + 2:
            with contextlib.suppress(errors.SchemaViolated):
                await llm.generate("Describe a harbour in JSON.", max_tokens=64, **inputs)
            first = first or time.monotonic() - started
        return (replies.usage()["completion_tokens"] - before) / (time.monotonic() - started), first


async def main():
    async with LLM(SMOLLM2, config=False) as llm:
        await speed_beside(llm, json_schema=TEXT)
        for name, make in SCHEMAS.items():
            shares = []
            waits = []
            for turn in range(ROUNDS):
                usual, _ = await speed_beside(llm, ignore_eos=True)
                speed, wait = await speed_beside(llm, json_schema=make(turn))
                shares.append(speed / usual)
                waits.append(wait)
            print(f"{name}: {spread(shares)} of its speed; first reply in {spread(waits, 1)} s")


if __name__ == "__main__":
    asyncio.run(main())
