"""Formats that a tokenizer or the deployment declares."""

import asyncio
import json

import pytest

from cog_llm import LLM, errors
from cog_llm.config import load_settings
from cog_llm.text.formats.declared import read_template
from tests.support.families import FAMILIES, TIDE
from tests.support.formats import TextModel
from tests.support.processes import run_cli
from tests.support.scripted_triton import tokens
from tests.support.tiny_tokenizer import EOS, write_model

from .test_formats import BREST, FILE, call_for

AS_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
DECLARED = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "((\n", "close_pattern": r"\s*\)\)"},
        "tool_calls": {
            "open_pattern": r"\s*<\|(?:do|run)\|>(?P<name>\w+)",
            "close": "<|done|>",
            "repeats": True,
            "content": "kv-lines",
            "transform": AS_CALL,
        },
        "content": {"close": "<|im_end|>"},
    },
}
CALL = '<|run|>tide\nport: Brest\ndays: 2\nunits: ["m"]\n<|done|>'


@pytest.mark.parametrize("specials", [(), ("<|do|>", "<|run|>", "<|done|>")])
def test_a_response_template_splits_the_reply_and_types_its_arguments(specials):
    model = TextModel(None, specials, DECLARED)
    parsed = model.parse(f"((\nHm.\n))\nSo:\n{CALL}\n{CALL}", tools=TIDE)
    assert parsed.whole == ("Hm.", "So:", [BREST] * 2)
    assert parsed.text == "<think>\nHm.\n</think>\nSo:"
    for broken in (CALL.replace("tide", "moon"), CALL.removesuffix("<|done|>")):
        assert model.parse(broken, tools=TIDE).whole == ("", broken, [])


def test_arguments_still_stream_where_the_chat_template_agrees():
    family = FAMILIES["gemma-4"]
    quotes = [['<|"|>', '<|"|>']]
    field = {"open_pattern": r"<\|tool_call>call:(?P<name>\w+)", "close": "<tool_call|>"}
    field |= {"content": "json", "content_args": {"unquoted_keys": True, "string_delims": quotes}}
    declared = {"fields": {"tool_calls": field | {"transform": AS_CALL}}}
    for template, streams in ((family.template, True), (None, False)):
        parsed = TextModel(template, family.tokens, declared).parse(
            call_for(family, FILE), tools=TIDE
        )
        assert (json.loads(parsed.calls[0].arguments)["port"], bool(parsed.deltas)) == (
            FILE,
            streams,
        )


def test_reasoning_without_an_opening_starts_every_reply():
    model = TextModel(None, (), {"fields": {"reasoning": {}, "content": {"open": "FINAL:"}}})
    assert model.parse("Hm. FINAL: Four.").whole == ("Hm.", "Four.", [])


@pytest.fixture
def declaring(tmp_path):
    folder = write_model(tmp_path / "model")
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"response_template": DECLARED}))
    return folder


async def test_the_tokenizers_template_is_for_chats_and_the_setting_for_raw_prompts_too(
    declaring, triton, tokenizers
):
    encode = tokenizers["byte-fallback"].encode_further
    raw = {"prompt_template": "{prompt}"}
    async with LLM(declaring, engine_url=triton.url) as llm:
        triton.script = tokens(*encode("((Hm.))Four."), EOS)
        assert (await llm.generate("Hi")).answer == "Four."
        assert (await llm.generate("Hi", **raw)).answer.endswith("((Hm.))Four.")
    triton.script = tokens(*encode("Hm.[/THINK]Four."), EOS)
    async with LLM(declaring, engine_url=triton.url, response_template="mistral") as llm:
        assert (await llm.generate("Hi [THINK]", **raw)).text == "<think>Hm.</think>Four."


@pytest.mark.slow
async def test_doctor_names_the_format(declaring, triton):
    flags = ("--model", declaring, "--engine-url", triton.url)
    shown = (await asyncio.to_thread(run_cli, "doctor", *flags)).stdout
    assert "tool calls: declared; reasoning: declared (from the tokenizer's response_" in shown


def test_the_setting_is_a_name_a_template_or_a_file_beside_the_config(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "format.json").write_text(json.dumps(DECLARED, indent="\t"), encoding="utf-16")
    (folder / "config.yaml").write_text("response_template: format.json")
    assert load_settings(config=folder / "config.yaml").response_template == DECLARED
    assert load_settings({"response_template": json.dumps(DECLARED)}).response_template == DECLARED
    assert load_settings({"response_template": " GLM "}).response_template == "glm"
    with pytest.raises(errors.InvalidConfig, match=r"neither a file nor a format.*hermes"):
        load_settings({"response_template": "hermez"})


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({}, "fields"),
        ({"thinking": {"open_pattern": "("}}, "regex"),
        ({"thinking": {"open_pattern": 3}}, "wrong type"),
        ({"citations": {"open": "["}}, "citations"),
        ({"tool_calls": {"content": "json"}}, "need an `open`"),
    ],
)
async def test_a_bad_template_is_refused_by_its_fault(tiny_model, triton, fields, named):
    llm = LLM(tiny_model, engine_url=triton.url, response_template={"fields": fields})
    with pytest.raises(errors.InvalidConfig, match=f"response_template is invalid.*{named}"):
        await llm.inspect()


def test_calls_that_could_only_be_text_are_refused():
    with pytest.raises(ValueError, match="such as json"):
        read_template({"fields": {"tool_calls": {"open": "<use>", "close": "</use>"}}})
