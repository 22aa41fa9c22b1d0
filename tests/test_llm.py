"""The Python API over the real model, in real Triton."""

import asyncio
import json
import math

import jsonschema
import pytest

from cog_llm import LLM, errors

from . import reference
from .support import SMOLLM2
from .support.processes import reach_engine

pytestmark = pytest.mark.slow

GREEDY = reference.load("smollm2.json")
SKY = GREEDY["Why is the sky blue?"]
STORY = "Tell me a story."
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "adult": {"type": "boolean"}},
    "required": ["name", "adult"],
    "additionalProperties": False,
}


async def texts(llm, *requests):
    replies = [llm.generate(STORY, **{"max_tokens": 12} | inputs) for inputs in requests]
    return [reply.text for reply in await asyncio.gather(*replies)]


async def sky(llm, **inputs):
    return await llm.generate(SKY["prompt"], temperature=0, max_tokens=SKY["max_tokens"], **inputs)


@pytest.mark.parametrize("row", GREEDY.values(), ids=GREEDY)
async def test_greedy_text_is_that_of_transformers(llm, row):
    stream = llm.stream(row["prompt"], temperature=0, max_tokens=row["max_tokens"])
    assert "".join([chunk async for chunk in stream]) == row["text"]
    for name in ("text", "finish_reason", "input_token_count", "output_token_count"):
        assert getattr(stream.result, name) == row[name]


async def test_a_stop_cuts_inside_a_token(llm):
    stop = SKY["text"][22:26]
    reply = await sky(llm, stop=[stop])
    assert (reply.text, reply.finish_reason) == (SKY["text"].partition(stop)[0], "stop")


async def test_a_seed_repeats_and_zero_is_a_seed(llm):
    seeds = (0, 0, 2**32, -1)
    replies = [(await texts(llm, {"seed": seed, "temperature": 1.5}))[0] for seed in seeds]
    assert replies[0] == replies[1]
    assert len(set(replies)) == 3


async def test_without_a_seed_one_is_drawn_and_reported(llm):
    first, second = [await llm.generate(STORY, temperature=2, max_tokens=12) for _ in range(2)]
    assert first.text != second.text
    assert await texts(llm, {"temperature": 2, "seed": first.seed}) == [first.text]


async def test_each_way_of_asking_for_greedy_gives_it(llm):
    ways = [{"temperature": 0}, {"temperature": 1e-40}, {"temperature": 3, "top_k": 1}]
    assert len(set(await texts(llm, *ways, {"temperature": 1, "top_p": 1e-60}))) == 1


@pytest.mark.parametrize("top_k", [0, -1, 10**30])
async def test_temperature_works_alone(llm, top_k):
    hot = {"temperature": 2, "top_p": 0, "top_k": top_k}
    assert len(set(await texts(llm, hot | {"seed": 1}, hot | {"seed": 2}))) == 2


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
async def test_each_penalty_changes_the_text(llm, name):
    assert (await sky(llm, **{name: 2})).text != SKY["text"]


async def test_min_p_is_a_share_of_the_likeliest_tokens_probability(llm):
    ask = {"prompt_template": "{prompt}", "max_tokens": 1, "temperature": 1, "top_p": 1}
    top = (await llm.generate("My favourite colour is", logprobs=20, **ask)).logprobs[0].top
    share = math.exp((top[2][1] + top[3][1]) / 2 - top[0][1])  # between the third and the fourth
    request = ask | {"prompt": "My favourite colour is", "min_p": share, "logprobs": 0, "seed": 0}
    replies = await (await llm.prepare([request], n=60)).results()
    assert {reply.logprobs[0].id for reply in replies} == {token_id for token_id, _ in top[:3]}


async def test_a_penalty_that_the_engine_cannot_honour_is_refused(llm):
    with pytest.raises(errors.UnsupportedOption, match="presence_penalty"):
        await sky(llm, presence_penalty=3)


@pytest.mark.parametrize("inputs", [{"min_tokens": 20}, {"min_tokens": 999}, {"ignore_eos": True}])
async def test_the_end_token_can_be_held_off(llm, inputs):
    short = GREEDY["What is the capital of France?"]
    assert short["output_token_count"] < 20
    reply = await llm.generate(short["prompt"], temperature=0, max_tokens=20, **inputs)
    assert (reply.output_token_count, reply.finish_reason) == (20, "length")


async def test_nul_and_huge_numbers_get_an_answer(llm):
    reply = await llm.generate("Say\0 hi.", temperature=0, max_tokens=10**30, stop=[" ", "\0"])
    assert reply.finish_reason == "stop"


async def test_output_follows_a_json_schema(llm):
    asked = [
        llm.generate("Invent a person, as JSON.", json_schema=PERSON, seed=n) for n in range(4)
    ]
    for reply in await asyncio.gather(*asked):
        jsonschema.validate(json.loads(reply.text), PERSON)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "nope"},
        {"type": "string", "pattern": "(a"},
        {"type": "integer", "minimum": 5, "maximum": 1},
    ],
    ids=["invalid", "broken pattern", "empty range"],
)
async def test_a_bad_schema_fails_alone(llm, schema):
    bad = llm.generate("Hi", json_schema=schema)
    before, refused, after = await asyncio.gather(sky(llm), bad, sky(llm), return_exceptions=True)
    assert isinstance(refused, errors.InvalidSchema)
    assert before.text == after.text == SKY["text"]
    assert llm._pipeline.supervisor.restarts == 0


async def test_prompts_are_not_logged_unless_asked(llm, triton, tiny_model, caplog):
    await llm.generate("my secret", max_tokens=1, log_performance_metrics=True)
    assert "tokens per second" in caplog.text
    assert "my secret" not in caplog.text
    async with LLM(tiny_model, engine_url=triton.url, log_prompts=True) as telling:
        await telling.generate("my secret\nE9999 Forged: line", max_tokens=1)
    assert "my secret\\nE9999" in caplog.text


async def test_engine_url_uses_a_triton_that_already_runs(llm, monkeypatch):
    url = reach_engine(llm, monkeypatch)
    async with LLM(SMOLLM2, engine_url=url) as attached:
        assert (await sky(attached)).text == SKY["text"]
    assert (await sky(llm)).text == SKY["text"]
