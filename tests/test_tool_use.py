"""A real model, in real Triton, chooses a tool by itself and answers from its result."""

from .support import GRANITE
from .support.processes import Server
from .support.tool_use import through_cog, through_messages, through_responses, through_the_sdk

FLAGS = ("--model", GRANITE, "--context-length", 2048)


async def test_granite_uses_a_tool_through_cog():
    with Server("--api", "cog", *FLAGS) as server:
        called, _ = await through_cog(server.url, 100)
    assert (
        called == '<tool_call>{"name": "get_weather", "arguments": {"city": "Brest"}}</tool_call>'
    )


async def test_granite_uses_a_tool_through_each_dialects_sdk():
    with Server(*FLAGS) as server:
        called, answer = await through_the_sdk(server.url, 100)
        for dialect in (through_responses, through_messages):
            for stream in (False, True):
                assert await dialect(server.url, stream) == answer.content
    assert not called.content
