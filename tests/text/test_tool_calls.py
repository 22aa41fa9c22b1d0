import json
import random

import jsonschema
import pytest

from cog_llm import errors
from cog_llm.request.constraints import constraint_of
from cog_llm.request.inputs import Inputs
from cog_llm.text.formats.reply_format import ReplyFormat
from cog_llm.text.tool_calls import ToolCall
from cog_llm.text.tool_parser.parser import ToolCallParser

from .test_prompts import builder, specials, user

CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "$defs": {"city": {"type": "string"}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
CALL = ToolCall("weather", '{"city": "Oslo"}')
ANY_MODEL = ReplyFormat(None)


def tools(**inputs):
    return Inputs.parse({"tools": TOOLS} | inputs).tools


def new_parser(items, offered=None):
    return ToolCallParser(
        ANY_MODEL.readers, offered or tools(), ANY_MODEL.special_tokens, items.append
    )


def parse(pieces, offered=None):
    items = []
    parser = new_parser(items, offered)
    for piece in pieces:
        parser.feed(piece)
    parser.finish()
    calls = [item for item in items if isinstance(item, ToolCall)]
    return "".join(item for item in items if isinstance(item, str)), calls


@pytest.mark.parametrize(
    ("reply", "content", "calls"),
    [
        (f"<tool_call>\n{OSLO}\n</tool_call>", "", [CALL]),
        (f"Let me see.\n\n<tool_call>{OSLO}</tool_call>\n", "Let me see.", [CALL]),
        (f"<tool_call>{OSLO}</tool_call>\n<tool_call>{OSLO}</tool_call> Done", " Done", [CALL] * 2),
        (f"<<tool_call>{OSLO}", "<", [CALL]),
        ('<tool_call>{"name": "time"}</tool', "", [ToolCall("time", "{}")]),
        (' {"name": "weather", "parameters": {"city": "Oslo"}}', "", [CALL]),
        (f"{OSLO}; {OSLO}", "", [CALL] * 2),
        ('{"name": "weather", "arguments": "{\\"city\\": \\"Oslo\\"}"}', "", [CALL]),
        (
            '<tool_call>{"name": "weather", "arguments": {"city": "}\\"</tool_call>"}}</tool_call>',
            "",
            [ToolCall("weather", '{"city": "}\\"</tool_call>"}')],
        ),
    ],
)
def test_calls_are_found_whole_or_character_by_character(reply, content, calls):
    assert parse([reply]) == parse(reply) == (content, calls)


@pytest.mark.parametrize(
    "reply",
    [
        "Plain text, with a < and a {brace}.\n",
        "<tool_call>not JSON</tool_call>",
        '<tool_call>{"name": "weather", "arguments": {"city": }}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"city": "cut sho',
        '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
        '{"name": "weather", "arguments": {"city": NaN}}',
        '{"name": "weather", "arguments": {"city": "\\ud800"}}',
        '{"name": "time"}',
        f"For example: {OSLO}",
        "ends with <tool_ca",
    ],
)
def test_what_is_not_a_call_comes_back_as_content(reply):
    assert parse([reply]) == parse(reply) == (reply, [])


def test_content_streams_at_once():
    items = []
    parser = new_parser(items)
    for piece in ("Hi", " you", ' {"a'):
        parser.feed(piece)
    assert items == ["Hi", " you", ' {"a']


def test_without_a_call_no_character_is_ever_lost():
    rng = random.Random(11)
    parts = ["<tool_call>", "</tool_call>", "<", "{", "}", '"', "\\", " ", "\n", "a", ";", "{}"]
    for _ in range(3000):
        pieces = rng.choices(parts, k=rng.randrange(10))
        assert parse(pieces) == ("".join(pieces), [])


def test_a_strict_tool_is_called_only_with_arguments_that_fit():
    strict = tools(tools=[{"function": {"name": "weather", "parameters": CITY, "strict": True}}])
    wrong = OSLO.replace('"Oslo"', "7")
    assert (parse([OSLO], strict), parse([wrong], strict)) == (("", [CALL]), (wrong, []))


@pytest.mark.parametrize(
    ("inputs", "fits"),
    [
        ({"tool_choice": "required"}, [True, True, False, False]),
        (
            {"tool_choice": {"type": "function", "function": {"name": "time"}}},
            [False, True, False, False],
        ),
        ({"tool_choice": "weather"}, [True, False, False, False]),
        ({"tool_choice": "auto"}, [True, True, False, True]),
        ({"tool_choice": "none"}, [False, False, False, True]),
    ],
)
def test_the_schema_allows_exactly_what_tool_choice_does(inputs, fits):
    asked = Inputs.parse({"tools": TOOLS, "json_schema": {"type": "array"}} | inputs)
    constraint = constraint_of(asked, is_hosted=False, takes_all=False)
    schema = json.loads(constraint.grammar.text)
    replies = [OSLO, '{"name": "time", "arguments": {}}', OSLO.replace('"Oslo"', "7"), "[]"]
    assert [
        jsonschema.Draft202012Validator(schema).is_valid(json.loads(r)) for r in replies
    ] == fits
    assert [not constraint.problem(reply) for reply in replies] == fits


@pytest.mark.parametrize(
    "inputs",
    [
        {"tool_choice": "missing"},
        {"tool_choice": {"type": "function"}},
        {"tools": [], "tool_choice": "required"},
        {"tools": [{"type": "web_search"}]},
        {"tools": [{"function": {"name": "has space"}}]},
        {"tools": TOOLS * 2},
        {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": [{"name": "x"}]}}},
    ],
)
def test_bad_tools_are_refused(inputs):
    with pytest.raises(errors.InvalidArgument):
        tools(**inputs)


def test_a_template_that_knows_tools_gets_them_and_arguments_as_objects(tokenizers):
    template = (
        "{% for t in tools %}{{ t.function.values() | join(' ') }};{% endfor %}"
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        " {{ c.function.name }} {{ c.function.arguments.values() | join }}"
        "{% endfor %}{% endfor %}"
    )
    llama = tokenizers["byte-fallback"]
    history = [user("hi"), {"role": "assistant", "content": None, "tool_calls": [CALL.as_openai()]}]
    offered = [{"function": {"name": "a", "description": "<|eot|>"}}]
    prompt = builder(llama, template)(messages=history, tools=offered)
    assert (prompt.text, specials(llama, prompt.ids)) == ("a <|eot|>;hi weather Oslo", [])


def test_a_template_that_does_not_gets_them_as_text(tokenizers):
    history = [user("hi"), {"role": "assistant", "tool_calls": [CALL.as_openai()]}]
    history += [{"role": "tool", "tool_call_id": CALL.id, "content": "Rain"}]
    text = builder(tokenizers["byte-level"])(
        messages=history, tools=TOOLS, system_prompt="Be kind."
    ).text
    assert text.startswith('<|im_start|>system\nBe kind.\n\nYou can call these functions:\n{"name"')
    assert f"assistant\n<tool_call>{OSLO}</tool_call><|im_end|>" in text
    assert "user\n<tool_response>\nRain\n</tool_response>" in text
