"""What every engine must do. One real model is behind them all, so they must give the same text.

The stand-ins and `remote` relay the CPU engine, so they take only the tests in which their adapter
plays a part.

To add a real vLLM, name its program in COG_LLM_TEST_VLLM, and its engine_args, if it needs any,
in COG_LLM_TEST_VLLM_ARGS.
"""

import asyncio
import contextlib
import json
import os
import re
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from cog_llm import LLM, errors
from tests import reference
from tests.support import SMOLLM2
from tests.support.gguf_files import EXACT, llama_server, write_gguf
from tests.support.processes import descendants, engine_key, eventually, is_alive, logged_requests
from tests.support.stand_ins import SERVERS, StandIns, openai_server

REAL_VLLM = os.environ.get("COG_LLM_TEST_VLLM")
REAL = ["openvino", "llama.cpp", *(["real-vllm"] if REAL_VLLM else [])]
EXPECTED = reference.load("smollm2.json")
SKY = "Why is the sky blue?"
FRANCE = "What is the capital of France?"
CONTEXT = 384
ENDLESS = {"temperature": 0, "ignore_eos": True, "max_tokens": 320}
# The counter of its tokens, or of its steps, and the gauge of its requests.
METRICS = {
    "real-vllm": ("vllm:generation_tokens_total", "vllm:num_requests_running"),
    "llama.cpp": ("llamacpp:n_decode_total", "llamacpp:requests_processing"),
}
LACKS = {
    "openvino": {"logit_bias"},
    "llama.cpp": {"prompt_logprobs", "presence_penalty"},
    "trtllm-serve": {"logprobs", "alternatives", "prompt_logprobs"},
    "lmdeploy": {"alternatives", "prompt_logprobs", "presence_penalty", "logit_bias"}
    | {"repetition_penalty"},
    "remote": {
        "logprobs",
        "alternatives",
        "prompt_logprobs",
        "stop_token_ids",
        "max_reasoning_tokens",
    },
}


pytestmark = pytest.mark.slow


def on(*names):
    return pytest.mark.parametrize("subject", names, indirect=True)


on_every_engine = on(*REAL, *SERVERS, "remote")


@dataclass
class Subject:
    name: str
    llm: LLM
    worker: LLM  # whose engine runs the model

    async def greedy(self, prompt=SKY, **inputs):
        return await self.llm.generate(prompt, **{"temperature": 0, "max_tokens": 12} | inputs)

    def offers(self, feature):
        refused = pytest.raises(errors.UnsupportedOption, match=self.name)
        return refused if feature in LACKS.get(self.name, ()) else contextlib.nullcontext()

    async def metric(self, name):
        page = await self.llm._pipeline.supervisor.process.client.get("/metrics")
        return float(re.search(rf"\n{name}\S* (\S+)", page.text)[1])

    @contextlib.asynccontextmanager
    async def cancelling(self):
        """Waits for the engine to drop an ENDLESS request. The list then has its token count."""
        generated = []
        if self.name in METRICS:
            tokens, running = METRICS[self.name]
            before = await self.metric(tokens)
            yield generated
            while await self.metric(running):
                await asyncio.sleep(0.1)
            generated.append(await self.metric(tokens) - before)
            return
        lines = self.worker._pipeline.supervisor.process.child.lines
        lines.clear()
        yield generated
        length = ENDLESS["max_tokens"]
        generated += await eventually(
            lambda: logged_requests("\n".join(list(lines)), "cancelled", length)
        )


@pytest.fixture(scope="module")
async def cpu():
    async with LLM(SMOLLM2, context_length=CONTEXT, log_level="debug") as llm:
        yield llm


@pytest.fixture(scope="module")
async def started(cpu, tmp_path_factory):
    """Returns an engine's LLM, which starts at its first use and runs to the module's end."""
    running = {"openvino": cpu}

    async def settings_of(name):
        if name == "remote":
            url = await stack.enter_async_context(openai_server(cpu))
            return {"engine": name, "engine_url": url}
        if name == "real-vllm":
            args = os.environ.get("COG_LLM_TEST_VLLM_ARGS")
            return {"engine": "vllm", "engine_executable": REAL_VLLM, "engine_args": args}
        if name == "llama.cpp":
            checkpoint = Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.*"]))
            model = write_gguf(checkpoint, tmp_path_factory.mktemp("gguf") / "model.gguf")
            stack.callback(model.unlink)
            # More threads spin while they wait for a core that another test has.
            args = EXACT | {"metrics": True, "threads": 1}
            return {"model": model, "engine_executable": llama_server(), "engine_args": args}
        upstream = cpu._pipeline.supervisor.process.url
        folder = tmp_path_factory.mktemp("servers")
        return StandIns(folder, upstream, key=engine_key(cpu)).settings(name)

    async def llm_of(name):
        if name not in running:
            settings = {"model": SMOLLM2, "context_length": CONTEXT} | await settings_of(name)
            running[name] = await stack.enter_async_context(LLM(**settings))
        return running[name]

    async with contextlib.AsyncExitStack() as stack:
        yield llm_of


@pytest.fixture
async def subject(request, started, cpu):
    return Subject(request.param, await started(request.param), cpu)


@on_every_engine
async def test_greedy_text_and_counts_are_those_of_transformers(subject):
    rows = list(EXPECTED.values()) if subject.name in REAL else [EXPECTED[SKY], EXPECTED[FRANCE]]
    replies = await asyncio.gather(
        *(subject.greedy(row["prompt"], max_tokens=row["max_tokens"]) for row in rows)
    )
    for reply, row in zip(replies, rows, strict=True):
        for name in ("text", "finish_reason", "input_token_count", "output_token_count"):
            assert getattr(reply, name) == row[name]


@on(*REAL, "vllm")
async def test_a_short_request_overtakes_a_long_one_and_a_dropped_stream_stops_the_engine(subject):
    async with subject.cancelling() as generated, subject.llm.stream(SKY, **ENDLESS) as long:
        await anext(long)
        assert (await subject.greedy(max_tokens=2)).text == "The sky"
        assert subject.llm.status.running == 1
    assert 0 < generated[0] < ENDLESS["max_tokens"]


@on(*REAL, "trtllm-serve", "remote")
async def test_text_streams_and_a_stop_cuts_it_inside_a_token(subject):
    async with subject.cancelling() as generated:
        stream = subject.llm.stream(SKY, stop=["scattering", "cess cal"], **ENDLESS)
        chunks = [chunk async for chunk in stream]
    assert "".join(chunks) == "The sky is blue because of a pro"
    assert len(chunks) > 1
    assert stream.result.finish_reason == "stop"
    assert stream.result.input_token_count == 36
    # An API counts the whole chunk in which the stop fell. test_remote.py has the exact count.
    most = generated[0] if subject.name == "remote" else 9
    assert 9 <= stream.result.output_token_count <= most < ENDLESS["max_tokens"]
    kept = await subject.greedy(stop=["s bl"], include_stop_str_in_output=True)
    assert kept.text == "The sky is bl"


@on("openvino", "remote")
async def test_text_held_back_for_a_stop_comes_at_the_end(subject):
    assert (await subject.greedy(FRANCE, stop=["Paris. And"])).text == EXPECTED[FRANCE]["text"]


@on(*REAL, "remote")
async def test_a_raw_prompt_is_continued(subject):
    reply = await subject.greedy("1, 2, 3,", prompt_template="{prompt}", max_tokens=6)
    assert (reply.text, reply.finish_reason) == (" 4, 5,", "length")


@on_every_engine
async def test_a_seed_repeats_and_another_differs(subject):
    texts = [
        (await subject.greedy(temperature=1.8, top_p=0, top_k=-1, seed=seed, max_tokens=6)).text
        for seed in (0, 0, 2**64 - 1, -1)
    ]
    assert texts[0] == texts[1] != texts[2] == texts[3]


@pytest.mark.parametrize("inputs", [{"min_tokens": 11}, {"ignore_eos": True}])
@on_every_engine
async def test_the_end_token_can_be_held_off(subject, inputs):
    reply = await subject.greedy(FRANCE, max_tokens=11, **inputs)
    assert reply.text.startswith(EXPECTED[FRANCE]["text"])
    assert (reply.output_token_count, reply.finish_reason) == (11, "length")


@on_every_engine
async def test_the_context_limits_the_prompt_and_cuts_the_reply(subject):
    raw = {"prompt_template": "{prompt}", "ignore_eos": True, "max_tokens": 10**6}
    with pytest.raises(errors.PromptTooLong):
        await subject.greedy(" red" * CONTEXT, **raw)
    reply = await subject.greedy(" red" * (CONTEXT - 3), **raw)
    assert (reply.output_token_count, reply.finish_reason) == (3, "length")


@on_every_engine
async def test_a_json_schema_is_enforced(subject):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    reply = await subject.greedy(
        json_schema=schema | {"additionalProperties": False}, max_tokens=30
    )
    assert json.loads(reply.text).keys() == {"ok"}


@pytest.mark.parametrize(
    ("subject", "pattern"),
    [
        *((name, r"^\d{3}-[^\Wa-z]{2}$") for name in (*REAL, *SERVERS, "remote")),
        *((name, r"(é🦜|[\]\-\\^]{3})\. .{2}\n") for name in REAL),
    ],
    indirect=["subject"],
)
async def test_a_regex_is_enforced_as_python_reads_it(subject, pattern):
    reply = await subject.greedy(regex=pattern, max_tokens=30)
    assert re.fullmatch(pattern, reply.text, re.ASCII)
    assert reply.finish_reason == "stop"


@on(*REAL)
async def test_the_model_picks_one_of_the_choices_as_bare_text(subject):
    choices = ["Oslo (or so)", "Paris", '"Rome"']
    assert (await subject.greedy(FRANCE, choices=choices)).text == "Paris"
    assert (await subject.greedy(FRANCE, choices=choices[2:])).text == '"Rome"'


@on("openvino", "remote")
async def test_the_final_message_is_continued(subject):
    begun, rest = EXPECTED[FRANCE]["text"].split(" France")
    chat = [{"role": "user", "content": FRANCE}, {"role": "assistant", "content": begun}]
    reply = await subject.greedy(None, messages=chat, continue_final_message=True)
    assert (reply.text, reply.finish_reason) == (f" France{rest}", "stop")


@on_every_engine
async def test_a_logit_bias_forces_its_token_or_is_refused_by_name(subject):
    (red,) = subject.worker.info.tokenizer.encode(" red")
    passed_on = pytest.raises(errors.RequestRefused, match=r"openvino.*logit_bias")
    with passed_on if subject.name == "remote" else subject.offers("logit_bias"):
        assert (await subject.greedy(logit_bias={red: 100}, max_tokens=3)).text == " red" * 3


@on_every_engine
async def test_min_p_leaves_only_tokens_near_the_likeliest(subject):
    hot = {"temperature": 2, "top_p": 1, "seed": 1, "max_tokens": 6}
    likeliest = "The sky is blue because of"
    assert (await subject.greedy(**hot, min_p=1)).text == likeliest
    assert (await subject.greedy(**hot, min_p=0.001)).text != likeliest


@on_every_engine
async def test_penalties_and_stop_ids_work_or_are_refused_by_name(subject):
    echo = {"prompt": "red red red red", "prompt_template": "{prompt}", "max_tokens": 6}
    plain = (await subject.greedy(**echo)).text
    with subject.offers("repetition_penalty"):
        assert (await subject.greedy(**echo, repetition_penalty=10)).text != plain
    with subject.offers("presence_penalty"):
        assert (await subject.greedy(**echo, presence_penalty=2, frequency_penalty=2)).text != plain
    with subject.offers("stop_token_ids"):
        blue = subject.worker._pipeline.planner.tokenizer.encode(" blue")
        assert (await subject.greedy(stop_token_ids=blue)).text == "The sky is"


@pytest.mark.parametrize(
    ("feature", "inputs"),
    [
        ("logprobs", {"logprobs": 0}),
        ("alternatives", {"logprobs": 1}),
        ("prompt_logprobs", {"logprobs": 0, "prompt_logprobs": True}),
    ],
)
@on_every_engine
async def test_logprobs_are_the_models_or_are_refused_by_name(subject, feature, inputs):
    def flat(reply):
        tokens = [*reply.prompt_logprobs[1:], *reply.logprobs]
        return [n for t in tokens for pair in [(t.id, t.logprob), *t.top] for n in pair]

    with subject.offers(feature):
        reply = await subject.greedy(FRANCE, **inputs)
        expected = await subject.worker.generate(FRANCE, temperature=0, **inputs)
        assert len(reply.logprobs) == 8
        assert flat(reply) == pytest.approx(flat(expected), abs=0.01)


@on(*REAL, "remote")
async def test_bad_input_gets_a_code_and_harms_nothing(subject):
    image = "data:image/png;base64,iVBORw0KGgo="
    for inputs, code in [
        ({"prompt": " "}, "E1001"),
        ({"json_schema": {"type": "nope"}}, "E1008"),
        ({"image": image}, "E1103"),
        ({"presence_penalty": 3, "logprobs": 0}, "E1103"),
    ]:
        with pytest.raises(errors.UserError, match=code):
            await subject.greedy(**inputs)
    assert (await subject.greedy(max_tokens=2)).text == "The sky"


@on(*REAL[1:], "vllm")  # test_crashes.py has the CPU engine
async def test_a_stream_survives_a_crash_of_the_engine(subject):
    supervisor = subject.llm._pipeline.supervisor
    restarts = supervisor.restarts
    processes = descendants(supervisor.process.child.pid)
    stream = subject.llm.stream(SKY, temperature=0, max_tokens=40)
    text = await anext(stream)
    os.kill(*subject.llm.worker_pids(), signal.SIGKILL)
    text += "".join([chunk async for chunk in stream])
    assert text == EXPECTED[SKY]["text"]
    assert supervisor.restarts == restarts + 1
    assert not any(map(is_alive, processes))


@on(*REAL, "remote")
async def test_reasoning_is_closed_and_the_answer_follows_its_grammar(subject):
    chat = [{"role": "user", "content": FRANCE}, {"role": "assistant", "content": "<think>Well,"}]
    inputs = {"messages": chat, "continue_final_message": True, "temperature": 0}
    inputs |= {"max_reasoning_tokens": 5, "choices": ["Paris", "Lyon"]}
    with subject.offers("max_reasoning_tokens"):
        reply = await subject.llm.generate(**inputs)
        assert reply.text == (await subject.worker.generate(**inputs)).text
        assert re.fullmatch(r"<think>[\w ]+\n</think>\n\n(Paris|Lyon)", reply.text)
