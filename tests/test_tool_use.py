"""A real model, in real Triton, chooses a tool by itself and answers from its result."""

import json
import re

import httpx
import pytest

from cog_llm import LLM

from .support import GRANITE
from .support.processes import Server, reach_engine
from .support.stand_ins import openai_server
from .support.tool_use import (
    TOOLS,
    through_cog,
    through_messages,
    through_responses,
    through_the_sdk,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
async def engine():
    async with LLM(GRANITE, context_length=2048, defaults={"temperature": 0}) as llm:
        yield llm


@pytest.fixture(scope="module")
async def url(engine):
    async with openai_server(engine) as address:
        yield address


@pytest.fixture(scope="module")
async def granite(url):
    async with httpx.AsyncClient(base_url=f"{url}/v1", timeout=None, trust_env=False) as http:
        yield http


async def test_granite_uses_a_tool_through_cog(engine, monkeypatch):
    flags = ("--model", GRANITE, "--engine-url", reach_engine(engine, monkeypatch))
    with Server("--api", "cog", *flags) as server:
        called, _ = await through_cog(server.url, 100)
    assert (
        called == '<tool_call>{"name": "get_weather", "arguments": {"city": "Brest"}}</tool_call>'
    )


async def test_granite_uses_a_tool_through_each_dialects_sdk(url):
    called, answer = await through_the_sdk(url, 100)
    assert not called.content
    assert await through_responses(url) == answer.content
    assert await through_messages(url) == answer.content


CITIES = {"role": "user", "content": "What is the weather in Brest and in Dover?"}
WEATHER = {"Brest": '{"temperature_celsius": 17}', "Dover": '{"temperature_celsius": 4}'}
FUNCTIONS = [tool["function"] for tool in TOOLS]


async def post(http, path, **body):
    return (await http.post(path, json=body)).raise_for_status().json()


async def chat_after(http, order, **more):
    calls = [
        {"id": city, "function": {"name": "get_weather", "arguments": json.dumps({"city": city})}}
        for city in WEATHER
    ]
    results = [{"role": "tool", "tool_call_id": city, "content": WEATHER[city]} for city in order]
    messages = [CITIES, {"role": "assistant", "tool_calls": calls}, *results]
    reply = await post(http, "/chat/completions", messages=messages, tools=TOOLS, **more)
    return reply["choices"][0]["message"]


async def test_granite_gives_each_city_its_own_result_whichever_comes_first(granite):
    order = ["Dover", "Brest"]
    answer = (await chat_after(granite, order, max_tokens=60))["content"]
    assert re.search(r"Brest\D*17\D*Dover\D*4", answer), answer

    call = {"type": "function_call", "name": "get_weather"}
    items = [call | {"call_id": c, "arguments": json.dumps({"city": c})} for c in WEATHER]
    items += [{"type": "function_call_output", "call_id": c, "output": WEATHER[c]} for c in order]
    tools = [{"type": "function", **function} for function in FUNCTIONS]
    reply = await post(
        granite, "/responses", input=[CITIES, *items], tools=tools, max_output_tokens=60
    )
    assert reply["output"][0]["content"][0]["text"] == answer

    uses = [
        {"type": "tool_use", "id": c, "name": "get_weather", "input": {"city": c}} for c in WEATHER
    ]
    results = [{"type": "tool_result", "tool_use_id": c, "content": WEATHER[c]} for c in order]
    turns = [CITIES, {"role": "assistant", "content": uses}, {"role": "user", "content": results}]
    tools = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in FUNCTIONS
    ]
    reply = await post(granite, "/messages", messages=turns, tools=tools, max_tokens=60)
    assert reply["content"][0]["text"] == answer


def cities_in(message):
    return [json.loads(call["function"]["arguments"])["city"] for call in message["tool_calls"]]


async def test_granite_calls_a_tool_beside_a_schema_and_then_answers_in_it(granite):
    properties = {f"{city}_celsius": {"type": "integer"} for city in WEATHER}
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    asked = {
        "max_tokens": 100,
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
    }
    first = await post(granite, "/chat/completions", messages=[CITIES], tools=TOOLS, **asked)
    assert cities_in(first["choices"][0]["message"]) == [*WEATHER]
    second = await chat_after(granite, WEATHER, **asked)
    assert not second.get("tool_calls")
    assert json.loads(second["content"]) == {"Brest_celsius": 17, "Dover_celsius": 4}


async def test_granite_makes_two_calls_when_one_is_required(granite):
    asked = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 100}
    reply = await post(granite, "/chat/completions", messages=[CITIES], **asked)
    assert cities_in(reply["choices"][0]["message"]) == [*WEATHER]
    hello = {"role": "user", "content": "Hello!"}
    reply = await post(granite, "/chat/completions", messages=[hello], **asked)
    assert len(reply["choices"][0]["message"]["tool_calls"]) == 1
