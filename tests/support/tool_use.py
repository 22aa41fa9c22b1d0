"""One exchange with a tool, in which the model must choose the tool and then use its result."""

import json

import openai

from .cog_client import CogClient


def _tool(name, description, **properties):
    properties = {key: {"type": "string", "description": text} for key, text in properties.items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    _tool("get_stock_price", "Get the price of a share.", ticker="The ticker symbol"),
    _tool("get_weather", "Get the current weather in a city.", city="The name of the city"),
]
QUESTION = {"role": "user", "content": "What is the weather in Brest right now?"}
ASKED = {"tools": TOOLS, "temperature": 0}


def _with_result(message):
    (call,) = message["tool_calls"]
    assert call["function"]["name"] == "get_weather"
    assert json.loads(call["function"]["arguments"]) == {"city": "Brest"}
    result = json.dumps({"temperature_celsius": 17, "sky": "foggy"})
    return [QUESTION, message, {"role": "tool", "tool_call_id": call["id"], "content": result}]


async def through_cog(url, max_tokens):
    """Returns the text of both replies."""
    cog, inputs = CogClient(url), ASKED | {"max_tokens": max_tokens}
    cog.http.timeout = None
    first = await cog.predict(messages=[QUESTION], **inputs)
    assert first["metrics"]["finish_reason"] == "tool_calls", first
    chat = _with_result({"role": "assistant", "tool_calls": first["metrics"]["tool_calls"]})
    answer = await cog.text(messages=chat, **inputs)
    assert "17" in answer.rpartition("</think>")[2], answer
    return "".join(first["output"]), answer


async def through_the_sdk(url, max_tokens):
    """Returns both messages. The first is streamed, and goes back as the SDK has it."""
    inputs = ASKED | {"model": "any", "max_tokens": max_tokens}
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="x", timeout=None) as client:
        async with client.chat.completions.stream(messages=[QUESTION], **inputs) as stream:
            (first,) = (await stream.get_final_completion()).choices
        assert first.finish_reason == "tool_calls", first
        chat = _with_result(first.message.model_dump())
        (second,) = (await client.chat.completions.create(messages=chat, **inputs)).choices
    assert (second.finish_reason, second.message.tool_calls) == ("stop", None)
    assert "17" in second.message.content
    return first.message, second.message
