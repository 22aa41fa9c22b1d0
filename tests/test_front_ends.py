"""An option reaches the engine, or is refused, whichever front end it is given to."""

import asyncio
import contextlib
import csv
import json
from pathlib import Path

import httpx
import pytest

from cog_llm import LLM, cli, errors
from cog_llm.beam import ChatModelHandler
from cog_llm.config.settings import ENGINES as ENGINE_NAMES
from cog_llm.engines.capabilities import Capabilities
from cog_llm.engines.registry import ENGINES
from cog_llm.limits import Limits
from cog_llm.request.inputs import Inputs
from cog_llm.request.options import OPTIONS, SAMPLING

from .batch.support import Batch, write
from .support.cog_client import CogClient
from .support.processes import Server, reach_engine
from .support.scripted_triton import INPUTS, ScriptedTriton
from .support.stand_ins import PNG, StandIns, for_stand_ins, openai_server

SAMPLED = {"temperature": 0.5, "top_p": 0.6, "top_k": 7, "min_p": 0.1, "logit_bias": {"9": -2.5}}
SAMPLED |= {"presence_penalty": 0.2, "frequency_penalty": 0.3, "repetition_penalty": 1.4}
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
OTHERS = {"seed": 1, "min_tokens": 1, "ignore_eos": True, "stop_token_ids": [1], "image": PNG}
OTHERS |= {"skip_special_tokens": False}
OTHERS |= {"prompt_ids": [1], "add_bos": False, "logprobs": 0, "prompt_logprobs": True}
OTHERS |= {"json_schema": {}, "regex": "a", "choices": ["a"], "chat_template_kwargs": {"a": 1}}
OTHERS |= {"add_generation_prompt": False, "continue_final_message": True}
OTHERS |= {"tools": [{"function": {"name": "f"}}]}
OTHERS |= {"reasoning_effort": "low", "max_reasoning_tokens": 5, "lora": "sql"}


def test_the_examples_and_the_engines_name_the_options_of_the_table():
    assert SAMPLED.keys() == set(SAMPLING)
    assert {*SAMPLED, *OTHERS} == {name for name in OPTIONS if not OPTIONS[name].any_engine}
    assert {"auto", *ENGINES} == set(ENGINE_NAMES)
    for engine in ENGINES.values():
        assert engine.supports.keys() <= {*SAMPLED, *OTHERS}


@pytest.mark.parametrize("name", [*SAMPLED, *OTHERS])
def test_an_option_that_an_engine_does_not_declare_is_refused(name):
    everything = ENGINES["vllm"].supports
    forgetful = {other: support for other, support in everything.items() if other != name}
    with pytest.raises(errors.UnsupportedOption, match=f"new engine cannot honour {name}") as error:
        Capabilities("new", Limits(9, 8), forgetful).check(
            Inputs.parse({name: (SAMPLED | OTHERS)[name]})
        )
    assert error.value.param == name


def test_neutral_values_and_filters_on_a_greedy_reply_ask_nothing_of_an_engine():
    neutral = {"temperature": 0, "top_k": 5, "min_p": 0.5, "seed": 1, "min_tokens": -1}
    neutral |= {"logit_bias": {}, "regex": "", "tools": [], "continue_final_message": False}
    assert list(Inputs.parse(neutral).options_in_use()) == []


class FrontEnds:
    """Each sends the inputs, with CHAT as the prompt, to the stand-in for vLLM behind `llm`."""

    def __init__(self, llm, triton, url, cog):
        self._llm = llm
        self._triton = triton
        self._url = url
        self._cog = cog

    async def python(self, inputs):
        await self._llm.generate(messages=CHAT, **inputs)

    async def cog(self, inputs):
        await self._cog.text(messages=CHAT, **inputs)

    async def command(self, inputs):
        words = ["predict", *flags_for(self._llm), *as_flags(inputs | {"messages": CHAT})]
        assert await cli.predict.run(*cli._parse(words)) == 0

    async def chat(self, inputs, path="/v1/chat/completions"):
        async with httpx.AsyncClient(trust_env=False) as http:
            prompt = {} if "prompt" in inputs else {"messages": CHAT}
            (await http.post(self._url + path, json=inputs | prompt)).raise_for_status()

    async def completions(self, inputs):
        assert inputs.pop("continue_final_message")
        await self.chat(
            inputs | {"prompt": "<s><|user|>Hi<|eot|><|assistant|>Well"}, "/v1/completions"
        )

    async def _batch(self, source, *flags):
        batch = Batch(self._triton, self._llm)
        self._triton.script = for_stand_ins
        (line,) = await batch(source, *flags, output=f"{len(list(Path().iterdir()))}.out")
        assert not line.get("error")

    async def batch_row(self, inputs):
        await self._batch(write("a.jsonl", [inputs | {"messages": CHAT}]))

    async def batch_flags(self, inputs):
        await self._batch(write("a.jsonl", [{"messages": CHAT}]), *as_flags(inputs))

    async def batch_table(self, inputs):
        row = inputs | {"messages": CHAT}
        with Path("a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([row, map(as_text, row.values())])
        await self._batch("a.csv")

    async def batch_openai(self, inputs):
        line = {
            "custom_id": "a",
            "url": "/v1/chat/completions",
            "body": inputs | {"messages": CHAT},
        }
        await self._batch(write("a.jsonl", [line]))

    async def beam(self, inputs):
        def run():
            url = self._llm._pipeline.supervisor.process.url
            with ChatModelHandler(self._llm.info.name, engine="vllm", engine_url=url) as handler:
                row = {"messages": CHAT, "logit_bias": {9: -2.5}}
                handler.run_inference([row], handler.load_model(), inputs)

        await asyncio.to_thread(run)


def as_text(value):
    return value if isinstance(value, str) else json.dumps(value)


def as_flags(inputs):
    return [f"--input={name}={as_text(value)}" for name, value in inputs.items()]


def flags_for(llm):
    url = llm._pipeline.supervisor.process.url
    return "--model", llm.info.name, "--engine", "vllm", "--engine-url", url


@pytest.fixture(scope="module")
async def deployment(tiny_model, tmp_path_factory):
    async with contextlib.AsyncExitStack() as stack:
        names = [*INPUTS, "min_p", "guided_decoding_guide", "guided_decoding_guide_type"]
        triton = await stack.enter_async_context(ScriptedTriton(names))
        triton.script = for_stand_ins
        stand_ins = StandIns(tmp_path_factory.mktemp("servers"), triton.url)
        llm = await stack.enter_async_context(LLM(tiny_model, **stand_ins.settings("vllm")))
        reach_engine(llm, stack.enter_context(pytest.MonkeyPatch.context()))
        url = await stack.enter_async_context(openai_server(llm))
        server = Server("--api", "cog", *flags_for(llm))
        stack.push(await asyncio.to_thread(server.__enter__))
        yield FrontEnds(llm, triton, url, CogClient(server.url)), stand_ins, llm


@pytest.mark.parametrize("front_end", [name for name in vars(FrontEnds) if name[0] != "_"])
@pytest.mark.slow
async def test_options_reach_the_engine_from_every_front_end(deployment, front_end):
    front_ends, stand_ins, llm = deployment
    constraints = [{"regex": "a|bc"}, {"choices": ["a", "bc"]}]
    if front_end != "cog":
        constraints += [{"guided_regex": "a|bc"}, {"structured_outputs": {"choice": ["a", "bc"]}}]
    if front_end == "beam":  # each call starts a process
        constraints = constraints[-1:]
    for constraint in constraints:
        (stand_ins.folder / "requests.jsonl").unlink()
        inputs = SAMPLED | constraint | {"continue_final_message": True, "max_tokens": 2}
        await getattr(front_ends, front_end)(inputs)
        sent = stand_ins.last_request()
        assert sent.items() >= SAMPLED.items()
        assert sent["structured_outputs"]["regex"].strip("()") == "a|bc"
        assert sent["prompt"] == llm.info.tokenizer.encode("<s><|user|>Hi<|eot|><|assistant|>Well")
