"""What a model's files say of its turns and its sampling holds in every front end."""

import asyncio
import json
from pathlib import Path

import httpx
import pytest

from cog_llm import LLM, Settings, errors
from cog_llm.cog.defaults import check_defaults_agree
from cog_llm.cog.key_order import with_keys_in_order
from cog_llm.generation.free_calls import MAX_PREAMBLE

from .server.dialects import NUMBER, PORT, THOUGHT, Speaker, call
from .support import ROOT
from .support.cog_client import CogClient
from .support.gguf_files import write_gguf
from .support.processes import Server, run_cli
from .support.scripted_triton import INPUTS, ScriptedTriton, tokens
from .support.stand_ins import openai_server
from .support.tiny_tokenizer import CHAT_TEMPLATE, EOS, EOT, SPECIALS, write_model, write_tokenizer

HI = [{"role": "user", "content": "Hi"}]
USER = SPECIALS.index("<|user|>")
TIDE = [{"type": "function", "function": {"name": "tide", "parameters": PORT}}]


def model_with(tmp_path, template=CHAT_TEMPLATE, **generation):
    folder = write_tokenizer(write_model(tmp_path / "model"), template)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS} | generation))
    return folder


async def test_a_chat_ends_where_its_template_ends_a_turn(triton, tmp_path):
    async with LLM(model_with(tmp_path), engine_url=triton.url) as llm:
        triton.script = tokens(400, EOT, USER, 400, EOS)
        assert (await llm.generate(messages=HI)).output_token_count == 2
        assert triton.requests[-1]["stop_words_list"] == [EOT, 1]
        assert (await llm.generate("Hi", prompt_template="{prompt}")).output_token_count == 5


async def test_it_does_so_too_if_that_marker_is_no_token(triton, tmp_path):
    folder = model_with(tmp_path, CHAT_TEMPLATE.replace("<|eot|>", "<|im_end|>"))
    async with LLM(folder, engine_url=triton.url) as llm:
        triton.script = tokens(*llm.info.tokenizer.encode_further("Four.<|im_end|>user"), EOS)
        reply = await llm.generate("Hi", include_stop_str_in_output=True)
    assert (reply.text, reply.finish_reason, reply.stop_sequence) == ("Four.", "stop", None)


async def test_a_turn_marker_that_is_not_called_special_cannot_be_forged(triton, tmp_path):
    path = model_with(tmp_path) / "tokenizer.json"
    content = json.loads(path.read_text())
    for token in content["added_tokens"][EOT:]:
        token["special"] = False
    path.write_text(json.dumps(content))
    async with LLM(path.parent, engine_url=triton.url) as llm:
        ids = (await llm.render("a<|eot|><|user|>b")).ids
        assert (ids.count(EOT), ids.count(USER), EOT in llm.info.end_ids) == (1, 1, True)


@pytest.mark.parametrize(
    ("kind", "bos"), [("NORMAL", ""), ("USER_DEFINED", ""), ("CONTROL", "{{ bos_token }}")]
)
async def test_a_gguf_file_gives_the_prompt_that_its_model_was_trained_on(
    tiny_model, triton, tmp_path, kind, bos
):
    template = CHAT_TEMPLATE.replace("{{ bos_token }}", bos).replace("<|eot|>", "{{ eos_token }}")
    file = write_gguf(model_with(tmp_path, template), tmp_path / "m.gguf", marker_type=kind)
    chat = [{"role": "user", "content": "Hi<|user|>"}]
    async with LLM(file, engine_url=triton.url) as llm:
        ids = (await llm.render(messages=chat)).ids
    assert [SPECIALS[i] for i in ids if i < len(SPECIALS)] == [
        "<s>",
        "<|user|>",
        "</s>",
        "<|assistant|>",
    ]


async def test_a_gguf_file_that_asks_for_no_bos_gets_none(triton, tmp_path):
    folder = model_with(tmp_path, CHAT_TEMPLATE.replace("{{ bos_token }}", ""))
    file = write_gguf(folder, tmp_path / "m.gguf", add_bos=False)
    async with LLM(file, engine_url=triton.url) as llm:
        assert (await llm.render(messages=HI)).ids[0] == USER


def sampling(triton):
    body = triton.requests[-1]
    greedy = body["runtime_top_k"] == 1
    return "greedy" if greedy else round(body["temperature"], 2), body.get("repetition_penalty")


@pytest.mark.slow
async def test_sampling_defaults_come_in_one_order_in_every_front_end(triton, tmp_path):
    folder = model_with(tmp_path, do_sample=False, temperature=0.6, repetition_penalty=1.25)
    flags = ("--model", folder, "--engine-url", triton.url, "--defaults", "{max_tokens: 2}")
    Path("rows.jsonl").write_text('{"prompt": "Hi"}\n')
    for command in (("predict", "Hi"), ("batch", "rows.jsonl", "-o", "out.jsonl")):
        assert (await asyncio.to_thread(run_cli, *command, *flags)).returncode == 0
        assert sampling(triton) == ("greedy", 1.25)
    await asyncio.to_thread(run_cli, "init", "p", *flags)
    server = await asyncio.to_thread(Server("--api", "cog", cwd="p").__enter__)
    try:
        for asked, expected in (({}, "greedy"), ({"temperature": 0.7}, 0.7)):
            await CogClient(server.url).text(prompt="Hi", **asked)
            assert sampling(triton) == (expected, 1.25)
    finally:
        await asyncio.to_thread(server.__exit__)
    async with (
        LLM(folder, engine_url=triton.url, defaults={"temperature": 0.3}) as llm,
        openai_server(llm) as url,
        httpx.AsyncClient(base_url=url, trust_env=False) as http,
    ):
        await llm.generate("Hi", max_tokens=1)
        assert sampling(triton) == (0.3, 1.25)
        await http.post("/v1/completions", json={"prompt": "Hi", "repetition_penalty": 1.5})
        assert sampling(triton) == (0.3, 1.5)


async def test_cog_tritons_config_keeps_its_defaults(triton, tmp_path):
    Path("config.yaml").write_text("instantiate: {}")
    async with LLM(model_with(tmp_path, do_sample=False), engine_url=triton.url) as llm:
        await llm.generate("Hi", max_tokens=1)
    assert sampling(triton) == (0.7, None)


@pytest.mark.slow
async def test_a_predictor_of_the_last_release_samples_as_its_form_says(triton, tmp_path):
    await asyncio.to_thread(run_cli, "init", ".", "--model", model_with(tmp_path, do_sample=False))
    released = ROOT / "tests" / "released" / "stored-4b31735" / "predict.py.txt"
    Path("predict.py").write_text(released.read_text())
    ask = ("predict", "Hi", "-i", "max_tokens=1", "--engine-url", triton.url)
    assert (await asyncio.to_thread(run_cli, *ask)).returncode == 0
    assert sampling(triton) == (0.7, None)
    result = await asyncio.to_thread(run_cli, *ask, "--system-prompt", "Be kind.")
    assert "'Be brief.' in predict.py, and to 'Be kind.' in the settings" in result.stderr


async def test_top_p_0_is_the_narrowest_over_http_and_off_in_our_own_input(scripted, triton):
    async with openai_server(scripted) as url, httpx.AsyncClient(trust_env=False) as http:
        for path, body in {
            "chat/completions": {"messages": HI, "max_tokens": 1},
            "completions": {"prompt": "Hi"},
            "responses": {"input": "Hi", "max_output_tokens": 1},
            "messages": {"messages": HI, "max_tokens": 1},
        }.items():
            (await http.post(f"{url}/v1/{path}", json=body | {"top_p": 0})).raise_for_status()
            assert 0 < triton.requests[-1]["runtime_top_p"] < 1e-6
    await scripted.generate("Hi", top_p=0, max_tokens=1)
    assert triton.requests[-1]["runtime_top_p"] == 1


async def test_special_tokens_can_be_kept_over_http(scripted, triton):
    triton.script = tokens(USER, 400, USER, EOS)
    body = {"messages": HI, "skip_special_tokens": False}
    async with openai_server(scripted) as url, httpx.AsyncClient(trust_env=False) as http:
        reply = (await http.post(f"{url}/v1/chat/completions", json=body)).json()
    plain = (await scripted.generate("Hi")).text
    assert reply["choices"][0]["message"]["content"] == f"<|user|>{plain}<|user|>"


@pytest.mark.slow
async def test_a_tool_gives_the_same_prompt_through_cog_as_over_http(scripted, triton, tiny_model):
    properties = {name: {"type": "string", "description": name} for name in ("why", "answer")}
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    function = {"name": "say", "description": "Says it.", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    expected = (await scripted.render("Hi", tools=tools)).ids
    server = Server("--api", "cog", "--model", tiny_model, "--engine-url", triton.url)
    await asyncio.to_thread(server.__enter__)
    try:
        for given in (tools, json.dumps(tools)):
            await CogClient(server.url).text(prompt="Hi", tools=given, max_tokens=1)
            assert triton.requests[-1]["input_ids"] == expected
        refused = await CogClient(server.url).predict(prompt="Hi", tools="[{")
        assert "E1100" in refused["error"]
    finally:
        await asyncio.to_thread(server.__exit__)


def test_only_a_schema_that_came_sorted_is_put_in_the_order_of_required():
    inner = {"properties": {"a": {}, "b": {}, "c": {}}, "required": ["c", "a"]}
    ordered = with_keys_in_order({"json_schema": {"items": inner}})["json_schema"]
    assert [*ordered["items"]["properties"]] == ["c", "a", "b"]
    own = {"type": "array", "items": inner}
    assert with_keys_in_order({"json_schema": own})["json_schema"] is own


@pytest.fixture
async def speaking(tmp_path):
    """A model that may think, over an engine that has grammars."""
    names = [*INPUTS, "guided_decoding_guide", "guided_decoding_guide_type"]
    template = "{# <think> </think> #}" + CHAT_TEMPLATE
    async with (
        ScriptedTriton(names, {"guided_decoding_backend": "xgrammar"}) as triton,
        LLM(model_with(tmp_path, template), engine_url=triton.url) as llm,
    ):
        assert llm.info.thinks
        yield llm, Speaker(triton, llm.info.tokenizer)


def ports(reply):
    return [json.loads(item.arguments)["port"] for item in reply.tool_calls]


TWO = call() + call('{"port": "Dover"}')


@pytest.mark.parametrize("reasoning", ["", THOUGHT])
@pytest.mark.parametrize(
    ("written", "called"),
    [
        (TWO, ["Brest", "Dover"]),
        ("Let me look. " + call(), ["Brest"]),
        ("Four metres.", []),
        ("no " * MAX_PREAMBLE + call(), []),
        (call().replace("tide", "moon"), []),
    ],
    ids=range(5),
)
async def test_beside_a_schema_the_models_own_marker_decides(speaking, reasoning, written, called):
    llm, speaker = speaking
    speaker.text = reasoning + written
    speaker.after = written
    reply = await llm.generate("Hi", tools=TIDE, json_schema=NUMBER, logprobs=0, max_tokens=2000)
    assert (ports(reply), reply.answer) == (called, "" if called else '{"m": 4}')
    assert reply.reasoning == ("Hm. Né." if reasoning else "")
    assert len(reply.logprobs) == reply.output_token_count
    assert "tide" not in speaker.asked.get("guided_decoding_guide", "")


async def test_reasoning_that_is_cut_short_may_still_lead_to_a_call(speaking):
    llm, speaker = speaking
    speaker.text = THOUGHT
    speaker.after = call()
    reply = await llm.generate("Hi", tools=TIDE, json_schema=NUMBER, max_reasoning_tokens=2)
    assert (ports(reply), reply.text.count("</think>")) == (["Brest"], 1)


@pytest.mark.parametrize(
    ("written", "called"),
    [
        (TWO, ["Brest", "Dover"]),
        ("Four metres.", ["Nice"]),
        (call() + call('{"port": 5}'), ["Nice"]),
        (call() + call().replace("tide", "moon"), ["Nice"]),
    ],
    ids=range(4),
)
async def test_required_gives_one_or_more_calls_that_follow_their_schema(speaking, written, called):
    llm, speaker = speaking
    speaker.text = written
    speaker.constrained = '{"name": "tide", "arguments": {"port": "Nice"}}'
    reply = await llm.generate("Hi", tools=TIDE, tool_choice="required")
    assert (ports(reply), reply.answer, reply.finish_reason) == (called, "", "tool_calls")


async def test_the_model_sees_the_description_of_a_response_format(speaking):
    llm, speaker = speaking
    form = {"name": "n", "description": "In metres.", "schema": NUMBER}
    chat = {"messages": HI, "response_format": {"type": "json_schema", "json_schema": form}}
    response = {"input": "Hi", "text": {"format": form | {"type": "json_schema"}}}
    async with openai_server(llm) as url, httpx.AsyncClient(trust_env=False) as http:
        for path, body in {"chat/completions": chat, "responses": response}.items():
            (await http.post(f"{url}/v1/{path}", json=body)).raise_for_status()
            assert "Hi\n\nIn metres.<|eot|>" in speaker.prompt


def test_a_default_under_an_inputs_other_name_does_not_hide_the_settings():
    def run(max_new_tokens: int = 9, stop_sequences: str = "a,b"): ...

    check_defaults_agree(run, Settings(defaults={"max_tokens": 9}, stop_sequences=("a", "b")))
    for settings in (Settings(defaults={"max_tokens": 8}), Settings(stop_sequences=("a",))):
        with pytest.raises(errors.InvalidPredictor, match="Make them agree"):
            check_defaults_agree(run, settings)
