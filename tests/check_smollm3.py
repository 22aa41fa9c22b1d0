"""Opt-in: a real reasoning model. It is a download of 6 GB, and takes minutes on two cores.

scripts/test tests/check_smollm3.py
"""

import openai
import pydantic
import pytest

from .support.processes import Server
from .support.tool_use import through_cog, through_the_sdk

FLAGS = ("--model", "HuggingFaceTB/SmolLM3-3B", "--context-length", 4096)
SUM = {
    "model": "any",
    "messages": [{"role": "user", "content": "What is 17 + 25? Answer in JSON."}],
}

pytestmark = pytest.mark.timeout(3600)


class Sum(pydantic.BaseModel):
    total: int


async def test_it_thinks_and_uses_a_tool_through_cog():
    with Server("--api", "cog", *FLAGS) as server:
        called, _ = await through_cog(server.url, 1000)
    thought, _, call = called.removeprefix("<think>").partition("</think>")
    assert len(thought.split()) > 5
    assert call.strip().startswith('<tool_call>{"name": "get_weather"')


async def test_it_thinks_before_a_call_and_a_schema_through_the_openai_sdk():
    with Server(*FLAGS) as server:
        called, answered = await through_the_sdk(server.url, 1000)
        assert len(called.reasoning_content.split()) > 5
        assert "think>" not in f"{called.content}{answered.content}"
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="x") as client:

            async def reasoning_tokens(**more):
                parse = client.chat.completions.parse
                reply = await parse(**SUM, response_format=Sum, temperature=0, extra_body=more)
                assert reply.choices[0].message.parsed == Sum(total=42)
                return reply.usage.completion_tokens_details.reasoning_tokens

            assert await reasoning_tokens() > 30
            assert 20 <= await reasoning_tokens(max_reasoning_tokens=20) < 26
            assert await reasoning_tokens(reasoning_effort="none") == 0
