"""Anthropic's Messages API, on the real server over a scripted Triton."""

import asyncio
import json

import anthropic
import pytest
from anthropic.types import ErrorResponse

from tests.support.scripted_triton import CUT, tokens
from tests.support.tiny_tokenizer import EOS

from ..dialects import (
    LONG,
    NUMBER,
    PORT,
    THOUGHT,
    as_message,
    call,
    claude,
    message_events,
    steps,
)
from ..support import CHAT, error_of, samples

PATH = "/v1/messages"
USER = {"role": "user", "content": "hi"}
HI = {"model": "any", "max_tokens": 1000, "messages": [USER]}
TIDE = {"name": "tide", "description": "The tide.", "input_schema": PORT}


def text(words):
    return {"type": "text", "text": words}


def shown(message):
    return [b.input if b.type == "tool_use" else getattr(b, b.type) for b in message.content]


async def ask(http, **body):
    return as_message(await http.post(PATH, json=HI | body))


async def both(http, **body):
    """A message, once the SDK is seen to make the same one from its stream."""
    whole = await ask(http, **body)
    async with http.claude.messages.stream(**HI, extra_body=body) as stream:
        final = await stream.get_final_message()
    ids = {"id": True, "content": {"__all__": {"id", "parsed_output"}}}
    assert whole.model_dump(exclude=ids) == final.model_dump(exclude=ids)
    assert message_events(await http.post(PATH, json=HI | body | {"stream": True}))
    return whole


async def test_reasoning_text_and_calls_are_blocks_with_every_event(http, speaker):
    speaker.text = f"{THOUGHT}Let me see.{call()}{call(LONG)}"
    counter = ("cog_llm_generations_total", "tool_calls")
    before = (await samples(http)).get(counter, 0)
    whole = await both(http, tools=[TIDE])
    assert shown(whole) == ["Hm. Né.", "Let me see.", {"port": "Brest"}, json.loads(LONG)]
    assert [block.type for block in whole.content] == ["thinking", "text", *["tool_use"] * 2]
    assert (whole.stop_reason, whole.stop_sequence) == ("tool_use", None)
    events = message_events(await http.post(PATH, json=HI | {"tools": [TIDE], "stream": True}))
    blocks = [f"content_block_{step}" for step in ("start", "delta", "stop")] * 4
    assert steps(events) == ["message_start", *blocks, "message_delta", "message_stop"]
    tokens_in = len(speaker.asked["input_ids"])
    assert whole.usage.input_tokens == events[0].message.usage.input_tokens == tokens_in
    assert whole.usage.output_tokens == len(speaker.pieces(speaker.text)) + 1
    assert whole.usage.output_tokens_details.thinking_tokens == len(speaker.pieces(THOUGHT))
    assert (await samples(http))[counter] == before + 4


async def test_blocks_give_the_prompt_of_the_same_chat(http, speaker):
    source = {"type": "text", "media_type": "text/plain", "data": "Tables"}
    uses = [{"type": "tool_use", "id": p, "name": "tide", "input": {"port": p}} for p in "AB"]
    results = [
        {"type": "tool_result", "tool_use_id": "A", "content": [text("noon")]},
        {"type": "tool_result", "tool_use_id": "B", "content": "no port", "is_error": True},
    ]
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "of another server"}
    body = {
        "system": [text("Be brief.") | {"cache_control": {"type": "ephemeral"}}, text("Or so.")],
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": source, "title": "T"}]},
            {"role": "user", "content": "When?"},
            {"role": "assistant", "content": [thought, text("Wait."), *uses]},
            {"role": "user", "content": [*results, text("Well?")]},
        ],
        "tools": [TIDE],
    }
    sampling = {"seed": 7, "top_p": 0.5, "top_k": 9, "temperature": 0.3, "max_tokens": 33}
    keeps = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    await ask(http, **body, **sampling, metadata={"user_id": "u"}, context_management=keeps)
    asked = speaker.asked
    made = [{"id": u["id"], "function": {"name": "tide", "arguments": u["input"]}} for u in uses]
    messages = [
        {"role": "system", "content": "Be brief.\nOr so."},
        {"role": "user", "content": "T\nTables\nWhen?"},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": made},
        {"role": "tool", "tool_call_id": "A", "content": "noon"},
        {"role": "tool", "tool_call_id": "B", "content": "Error:\nno port"},
        {"role": "user", "content": "Well?"},
    ]
    function = {"name": "tide", "description": "The tide.", "parameters": PORT}
    tools = [{"type": "function", "function": function}]
    await http.post(CHAT, json={"messages": messages, "tools": tools, **sampling})
    assert speaker.asked is not asked
    assert speaker.asked == asked
    counted = await http.claude.messages.count_tokens(model="any", **body)
    assert counted.input_tokens == len(asked["input_ids"])


async def test_a_prompt_too_long_to_run_can_still_be_counted(http):
    body = {"model": "any", "messages": [{"role": "user", "content": "🦜" * 2000}]}
    assert error_of(await http.post(PATH, json=body)) == (400, "E1002", "messages")
    assert 8000 < (await http.claude.messages.count_tokens(**body)).input_tokens < 8010


async def test_the_reason_for_stopping_and_the_stop_are_told(http, speaker, triton):
    speaker.text = "One, two<|user|>three"
    for body, ending in (
        ({}, ("One, twothree", "end_turn", None)),
        ({"stop_sequences": ["three", ", t"]}, ("One", "stop_sequence", ", t")),
        ({"stop_sequences": ["<|user|>"]}, ("One, two", "stop_sequence", "<|user|>")),
        ({"max_tokens": 1}, ("One", "max_tokens", None)),
    ):
        whole = await both(http, **body)
        assert (*shown(whole), whole.stop_reason, whole.stop_sequence) == ending
    speaker.text = ""
    assert shown(await both(http)) == [""]
    triton.script = lambda body: tokens(*[300] * body["request_output_len"])
    full = await ask(http, messages=[{"role": "user", "content": "🦜" * 1000}])
    assert full.stop_reason == "model_context_window_exceeded"


async def test_a_stop_of_the_deployments_is_the_end_of_the_turn(serve, speaker):
    async with serve(stop_sequences=" metres") as http:
        whole = await ask(http)
    assert (shown(whole), whole.stop_reason, whole.stop_sequence) == (["Four"], "end_turn", None)


async def test_a_reply_goes_on_from_the_assistants_last_message(http, speaker):
    speaker.text = " metres."
    for begun, ending in (("It is four", "It is four"), ("", ""), ([text("A"), text("B")], "A\nB")):
        whole = await both(http, messages=[USER, {"role": "assistant", "content": begun}])
        assert speaker.prompt.endswith(f"hi<|eot|><|assistant|>{ending}")
        assert shown(whole) == [" metres."]


async def test_thinking_is_switched_bounded_hidden_and_sent_back(http, speaker):
    speaker.text = THOUGHT + "Four metres."
    assert shown(await both(http, thinking={"type": "disabled"})) == ["Four."]
    assert "[False]" in speaker.prompt
    budget = {"type": "enabled", "budget_tokens": len(speaker.pieces("<think>\nHm."))}
    assert shown(await both(http, thinking=budget)) == ["Hm.", "Four."]
    assert "[True]" in speaker.prompt
    for display, thought in (("summarized", "Hm. Né."), ("omitted", "")):
        whole = await both(http, thinking={"type": "adaptive", "display": display})
        assert shown(whole) == [thought, "Four metres."]
        past = {"role": "assistant", "content": whole.to_dict()["content"]}
        await ask(http, messages=[USER, past, USER])
        assert "<think>Hm. Né.</think>Four metres." in speaker.prompt


async def test_formats_and_forced_calls_have_a_grammar(http, speaker):
    form = {"type": "json_schema", "schema": NUMBER}
    for body in ({"output_config": {"format": form}}, {"output_format": form}):
        assert shown(await both(http, **body)) == ['{"m": 4}']
    speaker.constrained = '{"name": "tide", "arguments": {"port": "Nice"}}'
    speaker.text = call() * 2
    for choice, expected in (
        ({"type": "any"}, [{"port": "Brest"}] * 2),
        ({"type": "any", "disable_parallel_tool_use": True}, [{"port": "Nice"}]),
        ({"type": "tool", "name": "tide"}, [{"port": "Nice"}]),
        ({"type": "auto", "disable_parallel_tool_use": True}, [{"port": "Brest"}]),
        ({"type": "none"}, [speaker.text]),
    ):
        assert shown(await both(http, tools=[TIDE], tool_choice=choice)) == expected
    await ask(http, tools=[TIDE | {"input_examples": [{"port": "Calais"}]}])
    assert "Calais" in speaker.prompt


async def test_only_an_eager_tool_streams_a_call_that_may_yet_break(http, speaker, triton):
    eager = [TIDE | {"eager_input_streaming": True}]
    speaker.text = call(LONG).replace('"}}', '" oops')
    assert shown(await both(http, tools=[TIDE])) == [speaker.text]
    async with http.claude.messages.stream(**HI, tools=eager) as stream:
        assert (await stream.get_final_message()).stop_reason == "end_turn"
    pieces, rest = speaker.pieces(call(LONG)), asyncio.Event()
    triton.script = [*pieces[:-20], rest, *pieces[-20:], *tokens(EOS)]
    async with http.claude.messages.stream(**HI, tools=eager) as stream:
        async for item in stream:
            if item.type == "input_json":
                rest.set()  # the call has not ended yet
        assert shown(await stream.get_final_message()) == [json.loads(LONG)]


@pytest.mark.slow
async def test_what_cannot_be_honoured_is_refused_by_name(http, triton):
    def block(role="user", **fields):
        return {"messages": [{"role": role, "content": [fields]}]}

    place, pdf = "messages[0].content[0]", {"type": "base64", "data": "AA=="}
    prefilled = {"messages": [USER, {"role": "assistant", "content": "{"}]}
    for body, code, param, named in [
        ({"messages": []}, "E1006", "messages", "empty"),
        ({"messages": [USER] * 10_001}, "E1009", "messages", "10,000"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "E1006", "messages", "tool"),
        ({"messages": [USER | {"content": []}]}, "E1006", "messages[0].content", "empty"),
        (block(type="text"), "E1006", place, "text"),
        (block(type="search_result"), "E1103", place, "search_result"),
        (block(type="tool_result"), "E1006", place, "tool_use_id"),
        (block(type="tool_result", status="running"), "E1103", place, "running"),
        (block(type="document", source=pdf), "E1103", f"{place}.source", "plain text"),
        (block(type="document", source=pdf, citations={"enabled": True}), "E1103", place, "cit"),
        (block(type="image", source={"type": "file"}), "E1103", f"{place}.source", "file"),
        (block(type="image", source=pdf), "E1103", "messages", "image"),
        (block("assistant", type="server_tool_use"), "E1103", place, "server_tool_use"),
        (block("assistant", type="tool_use", id="a", name="b", input={}), "E1006", "messages", "_"),
        (prefilled | {"tools": [TIDE], "tool_choice": {"type": "any"}}, "E1005", "messages", "pre"),
        ({"tools": [{"type": "web_search_20250305"}]}, "E1103", "tools[0]", "web_search_20250305"),
        ({"tools": [{"name": "tide"}]}, "E1100", "tools[0]", "input_schema"),
        ({"tool_choice": {"type": "tool"}}, "E1100", "tool_choice", "name"),
        ({"thinking": {"type": "between_tools"}}, "E1100", "thinking", "adaptive"),
        ({"thinking": {"type": "adaptive", "dispaly": 1}}, "E1100", "thinking", "'display'"),
        ({"output_config": {"task_budget": 1}}, "E1103", "output_config", "task_budget"),
        ({"output_config": {"format": {}}}, "E1100", "output_config.format", "json_schema"),
        ({"stop_sequences": ["a"] * 300}, "E1009", "stop_sequences", "256"),
        ({"mcp_servers": [{}]}, "E1103", "mcp_servers", "mcp_servers"),
        ({"context_management": {"edits": [{}]}}, "E1103", "context_management", "honour"),
        ({"max_tokens": 0}, "E1100", "max_tokens", "max_tokens"),
        ({"sistem": "a"}, "E1100", "sistem", "'system'"),
    ]:
        response = await http.post(PATH, json=HI | {"stream": True} | body)
        assert error_of(response) == (400, code, param), body
        assert ErrorResponse.model_validate(response.json()).error.type == "invalid_request_error"
        assert named in response.text, response.text
    assert not triton.requests


async def test_the_key_the_name_and_failures_come_as_the_sdks_errors(serve, speaker, triton):
    async def error_type(kind, work):
        with pytest.raises(kind) as raised:
            await work
        error = ErrorResponse.model_validate(raised.value.body).error
        assert error.message.startswith(error.code)
        return error.type

    async def read(sdk):
        return [item async for item in await sdk.messages.create(**HI, stream=True)]

    async with (
        serve(api_key="secret", served_model_name="any") as http,
        claude(http, "secret") as sdk,
        claude(http, "wrong") as stranger,
    ):
        assert shown(await sdk.beta.messages.create(**HI)) == ["Four metres."]
        assert await error_type(anthropic.AuthenticationError, read(stranger)) == (
            "authentication_error"
        )
        other = sdk.messages.count_tokens(model="other", messages=[USER])
        assert await error_type(anthropic.NotFoundError, other) == "not_found_error"
        triton.script = [b'data: {"error": "no"}\n\n']
        assert await error_type(anthropic.InternalServerError, read(sdk)) == "api_error"
        triton.script = [*speaker.pieces("Four"), CUT]
        assert await error_type(anthropic.APIStatusError, read(sdk)) == "api_error"
