"""One exchange with a tool, in which the model must choose the tool and then use its result."""

import json

import anthropic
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
RESULT = json.dumps({"temperature_celsius": 17, "sky": "foggy"})
ASKED = {"tools": TOOLS, "temperature": 0}


def _with_result(message):
    (call,) = message["tool_calls"]
    assert call["function"]["name"] == "get_weather"
    assert json.loads(call["function"]["arguments"]) == {"city": "Brest"}
    return [QUESTION, message, {"role": "tool", "tool_call_id": call["id"], "content": RESULT}]


async def through_cog(url, max_tokens):
    """Hold the exchange with a Cog server, and return the text of both replies."""
    cog = CogClient(url)
    inputs = ASKED | {"max_tokens": max_tokens}
    cog.http.timeout = None
    first = await cog.predict(messages=[QUESTION], **inputs)
    assert first["metrics"]["finish_reason"] == "tool_calls", first
    chat = _with_result({"role": "assistant", "tool_calls": first["metrics"]["tool_calls"]})
    answer = await cog.text(messages=chat, **inputs)
    assert "17" in answer.rpartition("</think>")[2], answer
    return "".join(first["output"]), answer


async def through_the_sdk(url, max_tokens):
    """Hold it as chat completions, of which the first is streamed, and return both messages."""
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


async def through_responses(url):
    """Hold it as streamed responses. The second names the first, and sends only the result."""

    async def ask(**inputs):
        tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
        inputs |= {"model": "any", "tools": tools, "temperature": 0, "max_output_tokens": 100}
        async with client.responses.stream(**inputs) as events:
            return await events.get_final_response()

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="x", timeout=None) as client:
        first = await ask(input=QUESTION["content"])
        (call,) = first.output
        assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Brest"})
        result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
        second = await ask(input=[result], previous_response_id=first.id)
    assert (second.status, [item.type for item in second.output]) == ("completed", ["message"])
    return second.output_text


async def through_messages(url):
    """Hold it as streamed messages of Anthropic's API, and return the answer."""

    async def ask(*messages):
        tools = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in (tool["function"] for tool in TOOLS)
        ]
        inputs = {"model": "any", "messages": messages, "tools": tools, "max_tokens": 100}
        async with client.messages.stream(**inputs, extra_body={"temperature": 0}) as events:
            return await events.get_final_message()

    async with anthropic.AsyncAnthropic(base_url=url, api_key="x") as client:
        first = await ask(QUESTION)
        (call,) = first.content
        assert (call.name, call.input) == ("get_weather", {"city": "Brest"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        past = {"role": "assistant", "content": first.content}
        second = await ask(QUESTION, past, {"role": "user", "content": [result]})
    assert (first.stop_reason, second.stop_reason) == ("tool_use", "end_turn")
    (answer,) = second.content
    return answer.text
