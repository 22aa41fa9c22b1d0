import functools
import math

import pytest

from cog_llm import errors, limits
from cog_llm.request.inputs import Inputs
from cog_llm.request.merging import merged

CHAT = [{"role": "user", "content": "hi"}]
GO_ON = {"continue_final_message": True}
DEEP = functools.reduce(lambda inner, _: {"items": inner}, range(5000), {})


@pytest.mark.parametrize(
    ("inputs", "code"),
    [
        ({"temperature": 5.1}, "E1100"),
        ({"temperature": math.nan}, "E1100"),
        ({"temperature": "hot"}, "E1100"),
        ({"temperature": 10**400}, "E1100"),
        ({"presence_penalty": math.inf}, "E1100"),
        ({"top_p": -0.1}, "E1100"),
        ({"top_k": -2}, "E1100"),
        ({"top_k": 1.5}, "E1100"),
        ({"max_tokens": 0}, "E1100"),
        ({"max_tokens": True}, "E1100"),
        ({"max_tokens": math.inf}, "E1100"),
        ({"repetition_penalty": 0}, "E1100"),
        ({"seed": 2**64}, "E1100"),
        ({"seed": 10**5000}, "E1100"),
        ({"prompt": 7}, "E1100"),
        ({"prompt": "a\ud800"}, "E1100"),
        ({"stop": ["\udc00"]}, "E1100"),
        ({"stop": [1]}, "E1100"),
        ({"stop_token_ids": [-1]}, "E1100"),
        ({"ignore_eos": "no"}, "E1100"),
        ({"chat_template_kwargs": {"tokenize": True}}, "E1100"),
        ({"chat_template_kwargs": {"a": math.nan}}, "E1100"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "E1100"),
        ({"max_tokens": 5, "max_new_tokens": 6}, "E1102"),
        ({"min_tokens": 5, "min_new_tokens": 6}, "E1101"),
        ({"messages": CHAT, "prompt": "hi"}, "E1005"),
        ({"messages": CHAT, "prompt_template": "{prompt}"}, "E1005"),
        ({"json_schema": {}, "min_tokens": 5}, "E1005"),
        ({"regex": "a", "choices": ["a"]}, "E1005"),
        ({"regex": "a", "json_schema": {}}, "E1005"),
        ({"regex": "a", "guided_regex": "b"}, "E1005"),
        ({"regex": "a", "ignore_eos": True}, "E1005"),
        ({"choices": ["a"], "min_tokens": 2}, "E1005"),
        ({"choices": ["a"], "tools": [{"function": {"name": "f"}}]}, "E1005"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "E1005"),
        ({"structured_outputs": {"grammar": "root ::= 'a'"}}, "E1103"),
        ({"structured_outputs": {"choice": "a"}}, "E1100"),
        ({"structured_outputs": "a"}, "E1100"),
        ({"choices": []}, "E1100"),
        ({"choices": "ab"}, "E1100"),
        ({"choices": ["a", ""]}, "E1100"),
        ({"choices": ["a", 1]}, "E1100"),
        ({"logit_bias": {"red": 1}}, "E1100"),
        ({"logit_bias": {-1: 1}}, "E1100"),
        ({"logit_bias": {True: 1}}, "E1100"),
        ({"logit_bias": {"5": 101}}, "E1100"),
        ({"logit_bias": {"5": math.nan}}, "E1100"),
        ({"logit_bias": [[5, 1]]}, "E1100"),
        ({"logit_bias": dict.fromkeys(range(limits.MAX_BIASES + 1), 1)}, "E1009"),
        ({"regex": 5}, "E1100"),
        ({"regex": "a" * (limits.MAX_SCHEMA_BYTES + 1)}, "E1009"),
        ({"choices": ["abc"] * limits.MAX_SCHEMA_BYTES}, "E1009"),
        ({"prompt_ids": [1], "continue_final_message": True}, "E1005"),
        ({"prompt_ids": [1], "add_generation_prompt": False}, "E1005"),
        (GO_ON | {"add_generation_prompt": True}, "E1007"),
        ({"messages": []}, "E1006"),
        ({"messages": "hi"}, "E1006"),
        ({"messages": ["hi"]}, "E1006"),
        ({"messages": [{"role": "user"}]}, "E1006"),
        ({"messages": [{"role": "user|>x<|system", "content": ""}]}, "E1006"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "E1006"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "E1012"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "E1103"),
        ({"json_schema": "{"}, "E1008"),
        ({"json_schema": "[]"}, "E1008"),
        ({"prompt": "x" * (limits.MAX_PROMPT_BYTES + 1)}, "E1009"),
        ({"prompt": "🦜" * (limits.MAX_PROMPT_BYTES // 4 + 1)}, "E1009"),
        ({"messages": CHAT * (limits.MAX_MESSAGES + 1)}, "E1009"),
        ({"stop": ["a"] * (limits.MAX_STOPS + 1)}, "E1009"),
        ({"stop_sequences": "a" * (limits.MAX_STOP_CHARS + 1)}, "E1009"),
        ({"json_schema": {"title": "x" * limits.MAX_SCHEMA_BYTES}}, "E1009"),
        ({"json_schema": DEEP}, "E1009"),
        ({"json_schema": "[" * 100_000}, "E1009"),
        ({"chat_template_kwargs": {"a": [0] * (limits.MAX_VALUES + 1)}}, "E1009"),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_bad_input_gets_a_short_coded_error(inputs, code):
    with pytest.raises(errors.UserError) as caught:
        Inputs.parse(inputs)
    assert caught.value.code == code
    assert len(str(caught.value).encode()) < 300


def test_an_unknown_input_suggests_the_nearest():
    with pytest.raises(errors.InvalidArgument, match="Did you mean 'temperature'"):
        Inputs.parse({"temprature": 1})


@pytest.mark.parametrize(
    ("inputs", "name", "expected"),
    [
        ({}, "max_tokens", 512),
        ({"max_new_tokens": 7}, "max_tokens", 7),
        ({"max_new_tokens": 7, "max_tokens": 7.0}, "max_tokens", 7),
        ({"min_new_tokens": 0, "min_tokens": -1}, "min_tokens", 0),
        ({"seed": 0}, "seed", 0),
        ({"stop_sequences": ",a,, b,"}, "stop", ("a", " b")),
        ({"stop": [",", ""], "stop_sequences": "a"}, "stop", (",", "a")),
        ({"stop": "a,b"}, "stop", ("a,b",)),
        ({"prompt": "hi", "messages": []}, "messages", None),
        ({"json_schema": ""}, "json_schema", None),
        ({"guided_regex": "a+", "regex": "a+"}, "regex", "a+"),
        ({"guided_choice": ["a", "b", "a"]}, "choices", ("a", "b")),
        ({"logit_bias": {"5": -100, 6: 0.5, 7: 0}}, "logit_bias", {5: -100, 6: 0.5}),
        ({"logit_bias": {}}, "logit_bias", None),
        ({"guided_json": "{}"}, "json_schema", {}),
        ({"structured_outputs": {"choice": ["a"], "json": None}}, "choices", ("a",)),
        ({"structured_outputs": {"regex": "a", "disable_fallback": False}}, "regex", "a"),
        ({"structured_outputs": {}}, "regex", ""),
        ({"chat_template_kwargs": GO_ON}, "template_variables", GO_ON),
        (
            {"continue_final_message": False, "chat_template_kwargs": GO_ON},
            "template_variables",
            {},
        ),
    ],
)
def test_good_input(inputs, name, expected):
    assert getattr(Inputs.parse(inputs), name) == expected


def test_a_request_overrides_the_defaults_even_with_nothing():
    defaults = {"temperature": 1.5, "stop": ("x",)}
    assert Inputs.parse({"temperature": None}, defaults).temperature == 1.5
    assert Inputs.parse({"temperature": 0}, defaults).temperature == 0
    assert Inputs.parse({}, defaults).stop == ("x",)
    assert Inputs.parse({"stop_sequences": ""}, defaults).stop == ()


@pytest.mark.parametrize(
    ("own", "replaces"),
    [
        ({"regex": ""}, False),
        ({"structured_outputs": {"json": None, "disable_fallback": False}}, False),
        ({"response_format": {"type": "text"}}, False),
        ({"regex": "a"}, True),
        ({"json_schema": {}}, True),
        ({"structured_outputs": {"regex": "a"}}, True),
        ({"response_format": {"type": "json_object"}}, True),
    ],
)
def test_only_a_grammar_of_its_own_takes_a_row_off_the_shared_one(own, replaces):
    shared = {"guided_choice": ["a"]}
    assert merged(shared, own) == (own if replaces else shared | own)
