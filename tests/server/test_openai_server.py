"""The official SDK against the real server, on the CPU engine with the real model."""

import asyncio
import json
from typing import Literal

import httpx
import jsonschema
import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests import reference
from tests.support import SMOLLM2
from tests.support.processes import STUB, Server, descendants

pytestmark = pytest.mark.slow

GREEDY = reference.load("smollm2.json")
SKY, FRANCE = GREEDY["Why is the sky blue?"], GREEDY["What is the capital of France?"]
PARROTS = GREEDY["Repeat exactly: ok 🦜 鬱 naïve"]


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    metric: bool


@pytest.fixture(scope="module")
def server():
    with Server("--model", SMOLLM2, env={"COG_LLM_API_KEY": "secret"}) as running:
        yield running


@pytest.fixture
async def client(server):
    async with openai.AsyncOpenAI(
        base_url=f"{server.url}/v1", api_key="secret", max_retries=0
    ) as c:
        yield c


def ask(prompt, **options):
    return {"model": SMOLLM2, "messages": [{"role": "user", "content": prompt}]} | options


def greedy(row, **options):
    return ask(row["prompt"], temperature=0, max_completion_tokens=row["max_tokens"]) | options


def checked(kind, reply):
    """The SDK builds its objects without validating them."""
    return kind.model_validate(reply.to_dict(), strict=True)


async def chat(client, **options):
    return checked(ChatCompletion, await client.chat.completions.create(**options))


async def chunks(client, **options):
    stream = await client.chat.completions.create(**options, stream=True)
    return [checked(ChatCompletionChunk, chunk) async for chunk in stream]


@pytest.mark.parametrize("row", [FRANCE, PARROTS], ids=["stop", "length"])
async def test_chat_gives_the_same_streamed_or_not(client, row):
    whole = await chat(
        client, **greedy(row, user="me", metadata={"a": "b"}, stop=None, logit_bias={})
    )
    *pieces, last = await chunks(client, **greedy(row), stream_options={"include_usage": True})
    assert whole.choices[0].message.content == row["text"]
    assert "".join(piece.choices[0].delta.content or "" for piece in pieces) == row["text"]
    assert pieces[0].choices[0].delta.role == "assistant"
    assert (
        whole.choices[0].finish_reason
        == pieces[-1].choices[0].finish_reason
        == row["finish_reason"]
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    assert whole.usage.prompt_tokens == row["input_token_count"]
    assert whole.usage.completion_tokens == row["output_token_count"]


async def test_the_model_is_listed(client):
    assert [model.id async for model in client.models.list()] == [SMOLLM2]
    assert (await client.models.retrieve(SMOLLM2)).max_model_len == 8192


async def test_n_seeded_choices_differ_and_count_the_prompt_once(client):
    parts = [{"type": "text", "text": SKY["prompt"]}]
    reply = await chat(client, **ask(parts, n=3, seed=5, temperature=1.5, max_tokens=10))
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert len({choice.message.content for choice in reply.choices}) == 3
    assert reply.usage.prompt_tokens == SKY["input_token_count"]


async def test_vllms_extras(client):
    kept = await chat(
        client, **greedy(SKY, stop=" blue", extra_body={"include_stop_str_in_output": True})
    )
    assert kept.choices[0].message.content == "The sky is blue"
    by_id = {"stop_token_ids": [SKY["ids"][SKY["input_token_count"] + 2]], "top_k": 1}
    cut = await chat(client, **greedy(SKY, temperature=2, extra_body=by_id))
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ("The sky", "stop")
    endless = await chat(
        client, **greedy(FRANCE, max_completion_tokens=12, extra_body={"ignore_eos": True})
    )
    assert endless.usage.completion_tokens == 12


async def test_eight_chats_without_max_tokens_run_together(client):
    async def first_words(n):
        options = ask(f"Tell me story {n}.", stream=True, extra_body={"ignore_eos": True})
        stream = await client.chat.completions.create(**options)
        await anext(stream)
        return stream

    # Each would run for minutes, so all start only if none waits for another.
    streams = await asyncio.wait_for(asyncio.gather(*map(first_words, range(8))), 60)
    assert len(streams) == 8
    for stream in streams:
        await stream.close()


async def test_completions_take_strings_lists_and_ids(client):
    async def texts(prompt, **options):
        reply = await client.completions.create(model="x", prompt=prompt, temperature=0, **options)
        return [choice.text for choice in checked(Completion, reply).choices]

    ids = FRANCE["ids"][: FRANCE["input_token_count"]]
    assert await texts(ids) == await texts([ids]) == [FRANCE["text"]]
    one, other = await texts(["One, two,", "Roses are"], max_tokens=4)
    assert await texts("One, two,", max_tokens=4, echo=True, n=2) == ["One, two," + one] * 2
    stream = await client.completions.create(
        model="x", prompt="Roses are", temperature=0, max_tokens=4, echo=True, stream=True
    )
    assert "".join([chunk.choices[0].text async for chunk in stream]) == "Roses are" + other
    assert await texts("Roses are", max_tokens=0, echo=True) == ["Roses are"]


async def test_prompt_logprobs_are_those_of_transformers_as_lm_eval_asks_for_them(client):
    rows = [SKY, PARROTS, FRANCE, SKY]
    reply = await client.completions.create(
        model="x",
        prompt=[row["ids"] for row in rows],
        temperature=0,
        max_tokens=1,
        logprobs=1,
        echo=True,
    )
    for row, choice in zip(rows, reply.choices, strict=True):
        scores, start = choice.logprobs, row["input_token_count"]
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        assert scores.token_logprobs[1:-1] == pytest.approx(row["logprobs"], abs=2e-3)
        is_greedy = [
            own == max(top.values())
            for own, top in zip(scores.token_logprobs[1:], scores.top_logprobs[1:], strict=True)
        ]
        assert all(is_greedy[start - 1 :])
        assert not all(is_greedy)


async def test_offsets_point_at_their_tokens(client):
    prompt = "<|im_start|>One 🦜 two"
    reply = await client.completions.create(
        model="x", prompt=prompt, max_tokens=3, temperature=0, logprobs=0, echo=True
    )
    text, scores = reply.choices[0].text, reply.choices[0].logprobs
    pairs = zip(scores.tokens, scores.text_offset, strict=True)
    assert all(text.startswith(token, at) for token, at in pairs if not token.startswith("bytes:"))


@pytest.mark.parametrize("top", [0, 3])
async def test_chat_logprobs(client, top):
    options = greedy(PARROTS, logprobs=True, top_logprobs=top)
    whole = (await chat(client, **options)).choices[0].logprobs.content
    pieces = [piece.choices[0].logprobs for piece in await chunks(client, **options)]
    streamed = [entry for piece in pieces if piece for entry in piece.content]
    for entries in (whole, streamed):
        assert b"".join(bytes(entry.bytes) for entry in entries).decode() == PARROTS["text"]
        expected = PARROTS["logprobs"][PARROTS["input_token_count"] - 1 :]
        assert [entry.logprob for entry in entries] == pytest.approx(expected, abs=2e-3)
        assert {len(entry.top_logprobs) for entry in entries} == {top}
        assert all(
            best.token == entry.token for entry in entries for best in entry.top_logprobs[:1]
        )


async def test_samples_under_a_schema_are_valid_or_end_as_length(client):
    schema = {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"type": "integer", "minimum": 0}},
        "required": ["name", "age"],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "person", "schema": schema}}
    options = ask("Invent a person, as JSON.", n=16, seed=0, max_tokens=32, response_format=wanted)
    ended = [c for c in (await chat(client, **options)).choices if c.finish_reason != "length"]
    assert len(ended) > 8
    for choice in ended:
        jsonschema.validate(json.loads(choice.message.content), schema)


async def test_json_object(client):
    options = ask('Repeat: {"name": "Tom", "age": 3}', temperature=0, max_tokens=100)
    reply = await chat(client, **options, response_format={"type": "json_object"})
    assert json.loads(reply.choices[0].message.content).keys()


async def test_the_sdks_parse_and_stream_helpers(client):
    options = ask(
        "The weather in Oslo, as JSON.", temperature=0, max_tokens=60, response_format=Weather
    )
    parsed = (await client.chat.completions.parse(**options)).choices[0].message.parsed
    assert isinstance(parsed, Weather)
    async with client.chat.completions.stream(**options) as stream:
        assert (await stream.get_final_completion()).choices[0].message.parsed == parsed


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "Weather"}}]
)
async def test_a_forced_tool_call_and_its_answer(client, choice):
    tools = [openai.pydantic_function_tool(Weather)]
    options = ask("What is the weather in Oslo?", temperature=0, max_tokens=60, tools=tools)
    whole = (await chat(client, **options, tool_choice=choice)).choices[0]
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    (call,) = whole.message.tool_calls
    async with client.chat.completions.stream(**options, tool_choice=choice) as stream:
        (streamed,) = (await stream.get_final_completion()).choices[0].message.tool_calls
    assert streamed.function.parsed_arguments == Weather.model_validate_json(
        call.function.arguments
    )

    options["messages"] += [
        whole.message,
        {"role": "tool", "tool_call_id": call.id, "content": "Rain"},
    ]
    answer = await chat(client, **options | {"max_tokens": 5}, tool_choice="none")
    assert answer.choices[0].message.content


@pytest.mark.parametrize("stream", [False, True])
async def test_the_engines_own_refusal_comes_before_any_stream(client, stream):
    schema = {"name": "n", "schema": {"type": "integer", "minimum": 5, "maximum": 1}}
    options = ask(
        "Hi", stream=stream, response_format={"type": "json_schema", "json_schema": schema}
    )
    with pytest.raises(openai.BadRequestError) as caught:
        await client.chat.completions.create(**options)
    assert caught.value.code == "E1008"


async def test_ruler(server):
    body = {"prompts": ["One, two, three,", "Roses are"], "tokens_to_generate": 6, "temperature": 0}
    body |= {"top_k": 32, "top_p": 1.0, "random_seed": 0, "stop_words_list": "five,."}
    body["repetition_penalty"] = 1.0
    headers = {"Authorization": "Bearer secret"}
    async with httpx.AsyncClient(headers=headers, trust_env=False, timeout=60) as http:
        reply = await http.put(
            f"{server.url}/generate", json=body | {"max_attention_window_size": 8192}
        )
    assert (reply.status_code, len(reply.json()), reply.json()[0]) == (200, 2, " four, ")


async def test_after_a_crash_a_stream_goes_on_or_the_sdk_raises(client, server):
    resumable, seeded = await asyncio.gather(
        client.chat.completions.create(**greedy(SKY), stream=True),
        client.chat.completions.create(
            **greedy(SKY, temperature=1, seed=1), stream=True, extra_body={"ignore_eos": True}
        ),
    )
    descendants(server.pid, STUB)[0].kill()
    assert (
        "".join([chunk.choices[0].delta.content or "" async for chunk in resumable]) == SKY["text"]
    )
    with pytest.raises(openai.APIError, match="E2003"):
        _ = [chunk async for chunk in seeded]
    metrics = httpx.get(
        f"{server.url}/metrics", headers={"Authorization": "Bearer secret"}, trust_env=False
    )
    assert "cog_llm_engine_restarts_total 1.0" in metrics.text
