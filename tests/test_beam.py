"""The Beam handlers: in real pipelines on the real engine, and over a scripted one for faults."""

import asyncio
import contextlib
import gzip
import io
import json
import os
import pickle
import runpy
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import apache_beam as beam
import grpc._server
import numpy as np
import psutil
import pytest
from apache_beam.io import fileio
from apache_beam.io.filesystems import FileSystems
from apache_beam.io.localfilesystem import LocalFileSystem
from apache_beam.metrics import MetricsFilter
from apache_beam.ml.inference.base import KeyedModelHandler, KeyModelMapping, RunInference
from apache_beam.ml.inference.vllm_inference import OpenAIChatMessage
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing.util import assert_that, equal_to

from cog_llm import LLM, errors
from cog_llm.beam import ChatModelHandler, CompletionModelHandler, SplitErrors
from cog_llm.beam.host import generate_row
from cog_llm.beam.rows import read_inference_args

from .support import ROOT
from .support.processes import (
    STUB,
    descendants,
    engine_process,
    eventually,
    is_alive,
    run_files,
    wait_for,
)
from .support.scripted_triton import CUT, HANG, ScriptedTriton, tokens
from .support.tiny_tokenizer import EOS

SLOTS = 8
TEMPLATE = "{% for m in messages %}{{ m.role }} says «{{ m.content }}»\n{% endfor %}"
TEMPLATE_URL = "bucket://templates/chat.jinja"


class Bucket(LocalFileSystem):
    """A file system that only Beam can read. Its one file was saved on Windows."""

    @classmethod
    def scheme(cls):
        return "bucket"

    def open(self, path, *options):
        return io.BytesIO({TEMPLATE_URL: TEMPLATE.replace("\n", "\r\n").encode("utf-16")}[path])


def echo(body):
    return tokens(*[i for i in body["input_ids"] if i > EOS], EOS)[: body["request_output_len"]]


def hosts():
    found = []
    for process in descendants(os.getpid()):
        with contextlib.suppress(psutil.Error):
            found += [process] if "cog_llm.beam.host" in process.cmdline() else []
    return found


def local_pipeline(**options):
    return beam.Pipeline("FnApiRunner", PipelineOptions([], **options))


def counters(pipeline):
    found = pipeline.result.metrics().query(MetricsFilter().with_namespace("cog_llm"))
    return {counter.key.metric.name: counter.result for counter in found["counters"]}


def read_lines(pattern):
    files = Path().glob(pattern)
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


@pytest.mark.slow
def test_two_workers_share_one_triton_and_outlive_its_death(tiny_model, tmp_path, monkeypatch):
    listen = grpc._server._Server.add_insecure_port  # Beam's runner asks for every interface
    monkeypatch.setattr(
        grpc._server._Server, "add_insecure_port", lambda self, _: listen(self, "127.0.0.1:0")
    )
    others = set(descendants(os.getpid()))
    rows = [(n, {"prompt": f"red {n % 8}", "temperature": 0}) for n in range(96)]
    rows[40] = (40, {"prompt": "red " * 5000})

    def meet(result):
        (tmp_path / f"worker-{os.getpid()}").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return result

    def new(program=None):
        return [process for process in descendants(os.getpid(), program) if process not in others]

    def kill_the_engine_under_load():
        try:
            wait_for(lambda: len(list(tmp_path.glob("worker-*"))) == 2)
            (triton,) = new("tritonserver")
            (stub,) = new(STUB)
            (host,) = set(hosts()) - others
            stub.suspend()
        finally:
            (tmp_path / "go").touch()
        # More than one batch holds, so both workers have rows in the engine.
        wait_for(lambda: len(host.net_connections()) >= 2 * SLOTS)
        seen = new()
        files = run_files(seen)
        assert files
        triton.kill()
        seen += wait_for(lambda: [p for p in new("tritonserver") if p != triton])
        return seen, files + run_files(seen)

    handler = CompletionModelHandler(tiny_model, return_errors=True, max_batch_size=SLOTS)
    with ThreadPoolExecutor() as pool:
        killer = pool.submit(kill_the_engine_under_load)
        with local_pipeline(direct_running_mode="multi_processing", direct_num_workers=2) as p:
            replies, failures = (
                p
                | beam.Create(rows)
                | RunInference(
                    KeyedModelHandler(handler), inference_args={"max_tokens": 6, "ignore_eos": True}
                )
                | beam.Map(meet)
                | SplitErrors()
            )
            codes = failures | beam.MapTuple(lambda n, r: (n, r.inference.code, r.inference.param))
            assert_that(codes, equal_to([(40, "E1002", "prompt")]))
            (
                replies
                | beam.MapTuple(
                    lambda n, r: json.dumps([n, r.inference.text, r.inference.input_token_count])
                )
                | beam.io.WriteToText(str(tmp_path / "replies"))
            )
        processes, files = killer.result()

    numbers, texts, sizes = zip(*sorted(read_lines("replies*")), strict=True)
    assert list(numbers) == [n for n in range(96) if n != 40]
    # Each of the eight prompts has one reply, before the crash, through it and after it.
    assert len({(n % 8, text) for n, text in zip(numbers, texts, strict=True)}) == 8
    assert len(set(texts)) > 1
    totals = {"input_tokens": sum(sizes), "output_tokens": 95 * 6, "failed_rows": 1}
    assert counters(p) == totals | {"truncated_rows": 95, "num_inferences": 96}
    wait_for(lambda: not any(map(is_alive, processes)))
    assert files
    assert not [path for path in files if path.exists()]


@pytest.mark.slow
def test_the_example_runs_and_stops_its_engine(tiny_model, capsys):
    others = set(descendants(os.getpid(), "tritonserver"))
    questions = (ROOT / "examples" / "questions.txt").read_text().splitlines()
    Path("in.txt").write_text("\r\n".join([*questions[1:], "", "red " * 5000]), "utf-8-sig")
    Path("wide.txt").write_text(questions[0], "utf-16")
    main = runpy.run_path(str(ROOT / "examples" / "beam_pipeline.py"))["main"]
    main(["--input", "*.txt", "--output", "out/a", "--model", str(tiny_model), "--max_tokens=4"])
    assert set(descendants(os.getpid(), "tritonserver")) == others
    assert sorted(row["prompt"] for row in read_lines("out/a-*")) == sorted(questions)
    assert [row["error"][:5] for row in read_lines("out/a.failed-*")] == ["E1002"]
    assert "failed_rows: 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "saved_as", "encoding"),
    [
        ("in.txt", "utf-8", "utf-8"),
        ("in.txt.gz", "utf-16", "utf-8"),
        ("in.txt", "utf-16-le", "utf-16-le"),
        ("in.txt", "mac-roman", "mac-roman"),
    ],
)
def test_the_example_reads_text_however_it_was_saved(name, saved_as, encoding):
    data = "Où est “Paris”?\r\n\r\n5 €\rthree\n".encode(saved_as)
    Path(name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    prompts_in = runpy.run_path(str(ROOT / "examples" / "beam_pipeline.py"))["prompts_in"]
    file = fileio.ReadableFile(FileSystems.match([name])[0].metadata_list[0])
    assert list(prompts_in(file, encoding)) == ["Où est “Paris”?", "5 €", "three"]
    if encoding != "utf-8":
        with pytest.raises(ValueError, match=r"line 1 is not utf-8\. See --encoding"):
            list(prompts_in(file, "utf-8"))


class Scripted:
    """A real host over a scripted engine, which echoes each prompt."""

    def __init__(self, triton, model):
        self.triton = triton
        self.settings = {"model": model, "chat_template": TEMPLATE_URL, "engine_url": triton.url}
        self.settings |= {"max_concurrency": SLOTS, "max_queue": 0}
        self.engine = None

    async def run(self, batch, kind=CompletionModelHandler, return_errors=True, **inference_args):
        handler = kind(**self.settings, return_errors=return_errors)
        results = await asyncio.to_thread(handler.run_inference, batch, self.engine, inference_args)
        assert all(result.example is row for result, row in zip(results, batch, strict=True))
        outcomes = [result.inference for result in results]
        return [getattr(outcome, "code", None) or outcome.text.strip() for outcome in outcomes]


@pytest.fixture(scope="module")
async def _scripted(tiny_model):
    async with ScriptedTriton() as triton:
        scripted = Scripted(triton, tiny_model)
        with ChatModelHandler(**scripted.settings) as handler:
            scripted.engine = await asyncio.to_thread(handler.load_model)
            yield scripted


@pytest.fixture
def scripted(_scripted):
    _scripted.triton.script = echo
    _scripted.triton.requests.clear()
    return _scripted


@pytest.mark.slow
async def test_rows_run_together_and_return_in_order(scripted):
    turns = [asyncio.Event() for _ in range(SLOTS)]
    scripted.triton.script = lambda body: [turns[len(scripted.triton.requests) - 1], *echo(body)]
    prompts = [f"row {n}" for n in range(SLOTS)]
    batch = asyncio.create_task(scripted.run(prompts))
    for still_open in range(SLOTS, 0, -1):  # all are open at once, and the last ends first
        await eventually(lambda count=still_open: scripted.triton.open_streams == count)
        turns[still_open - 1].set()
    assert await batch == prompts


@pytest.mark.slow
async def test_batches_may_be_larger_than_the_queue(scripted):
    batches = [[f"{side} {n}" for n in range(5 * SLOTS)] for side in ("left", "right")]
    assert await asyncio.gather(*map(scripted.run, batches)) == batches
    assert len(scripted.triton.requests) == 10 * SLOTS


@pytest.mark.slow
async def test_a_bad_row_neither_fails_nor_repeats_its_neighbours(scripted):
    rows = [
        ("red", "red"),
        (" ", "E1001"),
        (None, "E1001"),
        (float("nan"), "E1100"),
        (b"red", "E1100"),
        ("\ud800", "E1100"),
        ("red " * 5000, "E1002"),
        ({"prompt": "red", "temprature": 1}, "E1100"),
        ({"prompt": "red", "stop": object()}, "E1100"),
        ({"prompt": "red", "max_tokens": 0}, "E1100"),
        ({"prompt": "red green", "stop": ["green"], "seed": np.int64(3)}, "red"),
        (beam.Row(prompt="blue", prompt_template="{prompt} light"), "blue light"),
    ]
    batch, expected = zip(*rows, strict=True)
    assert await scripted.run(batch) == list(expected)
    assert len(scripted.triton.requests) == 3
    with pytest.raises(errors.PromptRequired, match="return_errors"):
        await scripted.run(["red", " "], return_errors=False)


@pytest.mark.slow
async def test_conversations_take_the_template_from_a_beam_file_system(scripted):
    hello = [{"role": "user", "content": "Hello"}]
    rows = [
        [OpenAIChatMessage("system", "Be red"), OpenAIChatMessage(role="user", content="Hello")],
        *(hello, "Hello", {"messages": hello}, [beam.Row(**hello[0])], np.array(hello)),
        *(hello[0], [], ["Hello"], [OpenAIChatMessage("robot", "Hello")], 7, ""),
    ]
    assert await scripted.run(rows, ChatModelHandler, max_completion_tokens=99) == [
        "system says «Be red»\nuser says «Hello»",
        *["user says «Hello»"] * 5,
        *["E1006"] * 5,
        "E1001",
    ]
    assert {body["request_output_len"] for body in scripted.triton.requests} == {99}


@pytest.mark.slow
async def test_an_engine_failure_fails_the_batch_and_cancels_the_rest(scripted):
    steps = [[HANG], [HANG], [CUT]]  # the canary that follows is answered
    scripted.triton.script = lambda body: steps.pop(0) if steps else echo(body)
    with pytest.raises(errors.TritonStreamBroken):
        await scripted.run(["red", "green", "blue"])
    await eventually(lambda: not scripted.triton.open_streams)
    scripted.triton.script = echo
    assert await scripted.run(["red"]) == ["red"]


@pytest.mark.slow
async def test_a_killed_host_is_replaced_and_only_unfinished_rows_run_again(scripted):
    requests = scripted.triton.requests
    scripted.triton.script = lambda body: echo(body) if len(requests) <= 3 else [HANG]
    prompts = [f"row {n}" for n in range(SLOTS + 3)]
    batch = asyncio.create_task(scripted.run(prompts, max_tokens=77))
    await eventually(lambda: len(requests) == len(prompts))  # so three slots have been freed
    (host,) = hosts()
    requests.clear()
    scripted.triton.script = echo
    host.kill()
    assert await batch == prompts
    assert sum(body["request_output_len"] == 77 for body in requests) == SLOTS


@pytest.mark.slow
async def test_handlers_share_an_engine_only_if_their_settings_agree(scripted):
    (first,) = hosts()
    same = CompletionModelHandler(**scripted.settings)
    other = CompletionModelHandler(**scripted.settings, prompt_template="{prompt} light")
    by_key = KeyedModelHandler([KeyModelMapping(["a"], same), KeyModelMapping(["b"], other)])

    def run():
        with same, other:
            with local_pipeline() as p:
                results = p | beam.Create([("a", "red"), ("b", "red")]) | RunInference(by_key)
                texts = results | beam.MapTuple(lambda key, r: (key, r.inference.text.strip()))
                assert_that(texts, equal_to([("a", "red"), ("b", "red light")]))
            return hosts()

    assert len(await asyncio.to_thread(run)) == 2
    await eventually(lambda: hosts() == [first])


@pytest.mark.slow
def test_the_engine_outlives_the_worker_that_started_it_but_not_its_restarts(tiny_model):
    handler = CompletionModelHandler(tiny_model, max_restarts=0, return_errors=True)
    start = (
        "import pickle, sys; from cog_llm.beam.shared_engine import SharedEngine; "
        "engine = SharedEngine(*pickle.load(sys.stdin.buffer)); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with handler, subprocess.Popen([sys.executable, "-c", start], **pipes) as first:
        first.stdin.write(pickle.dumps(handler._options.resolve()))
        assert first.stdout.readline()
        processes = descendants(first.pid)
        (triton,) = descendants(first.pid, "tritonserver")
        engine = handler.load_model()
        first.kill()
        first.wait()
        (result,) = handler.run_inference(["red"], engine, {"max_tokens": 2, "ignore_eos": True})
        assert result.inference.output_token_count == 2
        triton.kill()  # the same one, or this raises
        with pytest.raises(errors.EngineUnhealthy):
            handler.run_inference(["red"], engine)
        wait_for(lambda: not any(map(is_alive, processes)))  # making way for the runner's retry


@pytest.mark.slow
async def test_a_row_that_cannot_be_resumed_starts_over(tiny_model):
    inputs = {"prompt": "red", "seed": 1, "max_tokens": 300, "ignore_eos": True}
    async with LLM(tiny_model) as llm:
        instance, triton = llm._pipeline.supervisor.process, engine_process(llm, "tritonserver")
        quiet_since = instance.last_sign
        row = asyncio.create_task(generate_row(llm, json.dumps(inputs)))
        while instance.last_sign == quiet_since:
            await asyncio.sleep(0)
        triton.kill()
        assert (await row).text == (await llm.generate(**inputs)).text
        assert llm._pipeline.supervisor.restarts == 1


def test_only_a_rows_own_faults_set_it_aside():
    own = [errors.PromptTooLong, errors.UnsupportedOption, errors.KVCacheTooSmall]
    others = [errors.Unauthorized, errors.ModelNotFound, errors.InvalidConfig, errors.EngineCrashed]
    assert [kind for kind in own + others if kind.fault == "request"] == own


@pytest.mark.slow
def test_a_failed_start_names_its_cause_and_leaves_nothing(tiny_model):
    others = hosts()
    Path("bad.jinja").write_text("fine\n{% for m in %}")
    with pytest.raises(errors.InvalidConfig, match=r": bad\.jinja, line 2"):
        ChatModelHandler(tiny_model, "bad.jinja").load_model()
    wait_for(lambda: hosts() == others)


@pytest.mark.parametrize(
    "path", ["absent.jinja", "empty.jinja", "bucket://no", "no://x", "{{ x }}"]
)
def test_a_template_that_cannot_be_used_is_named(path):
    Path("empty.jinja").write_text("\n")
    handler = ChatModelHandler("model", path)  # only the workers need to reach it
    with pytest.raises(errors.InvalidConfig, match=r"chat.template"):
        handler.load_model()


def test_settings_and_secrets_come_from_the_worker(monkeypatch):
    monkeypatch.setenv("COG_LLM_API_KEY", "of-the-laptop")
    monkeypatch.setenv("COG_LLM_MAX_QUEUE", "1")
    Path("token").write_text("of-the-worker")
    sent = pickle.dumps(ChatModelHandler("./m", env_vars={"HF_TOKEN": Path("token").read_text}))
    assert b"of-the" not in sent
    assert bytes(Path.cwd()) not in sent
    monkeypatch.setenv("COG_LLM_MAX_QUEUE", "2")
    handler = pickle.loads(sent)
    handler.set_environment_vars()
    spec, environ = handler._options.resolve()
    assert (spec.settings.max_queue, environ["HF_TOKEN"]) == (2, "of-the-worker")
    assert os.environ.get("HF_TOKEN") != "of-the-worker"
    handler.update_model_path("org/newer")
    assert handler._options.resolve()[0].settings.model == "org/newer"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_concurency": 2}, "E1300.*max_concurrency"),
        ({"model_name": "m"}, "E1300.*`model`"),
        ({"vllm_server_kwargs": {}}, "E1300.*engine_args"),
        ({"chat_template": {}}, "E1300.*path"),
        ({"env_vars": {"N": 1}}, "E1300.*text"),
        ({"max_batch_size": 0}, "E1100.*max_batch_size"),
        ({"min_batch_size": 9, "max_batch_size": 8}, "E1300.*min_batch_size"),
        ({"api_key": "s3cret"}, "E1451.*COG_LLM_API_KEY"),
        ({"engine_args": {"hf-token": "s3cret"}}, "E1451"),
        ({"env_vars": {"HF_TOKEN": "s3cret"}}, "E1451.*HF_TOKEN"),
        ({"model": "https://h.invalid/m.tar?a=1&X-Amz-Signature=s3cret"}, "E1451.*COG_LLM_MODEL"),
        ({"engine_url": "http://me:s3cret@h.invalid"}, "E1451"),
    ],
)
def test_bad_arguments_are_refused_before_the_pipeline_runs(arguments, message):
    with pytest.raises(errors.UserError, match=message) as caught:
        ChatModelHandler(**arguments)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "smallest"),
    [
        ({}, 256),
        ({"max_concurrency": 8}, 32),
        ({"max_batch_size": 5}, 5),
        ({"min_batch_size": 2}, 2),
    ],
)
def test_batches_are_large_enough_to_fill_the_engine(arguments, smallest):
    assert ChatModelHandler(**arguments).batch_elements_kwargs()["min_batch_size"] == smallest


def test_the_arguments_of_openais_client_become_inputs():
    given = {"max_completion_tokens": 5, "n": 1, "user": "me", "logprobs": True, "top_logprobs": 2}
    given |= {"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}}
    given |= {"continue_final_message": True}
    given |= {"extra_body": {"top_k": 3, "chat_template_kwargs": {"mood": "calm"}}}
    assert read_inference_args(given, chat=True) == {
        "max_tokens": 5,
        "top_k": 3,
        "logprobs": 2,
        "json_schema": {},
        "chat_template_kwargs": {"mood": "calm"},
        "continue_final_message": True,
    }


@pytest.mark.parametrize(
    ("inference_args", "message"),
    [
        ({"system_promt": ""}, "E1100.*system_prompt"),
        ({"temperature": 9}, "E1100.*temperature"),
        ({"prompt": "red"}, "E1100.*each row"),
        ({"response_format": "json"}, "E1100.*response_format"),
        ({"n": 2}, "E1103.*repeat the row"),
        ({"extra_body": {"bad_words": ["red"]}}, "E1103"),
    ],
)
def test_bad_inference_args_are_refused_before_the_pipeline_runs(inference_args, message):
    prompts = local_pipeline() | beam.Create(["red"])
    with pytest.raises(errors.UserError, match=message):
        prompts | RunInference(CompletionModelHandler(), inference_args=inference_args)


def test_every_error_survives_pickling():
    for kind in errors.BY_CODE.values():
        error = pickle.loads(pickle.dumps(kind("Mend it.", "prompt")))
        assert (type(error), error.detail, error.param) == (kind, "Mend it.", "prompt")


def test_without_beam_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "apache_beam", None)
    monkeypatch.delitem(sys.modules, "cog_llm.beam")
    with pytest.raises(ImportError, match=r"E1450.*\[beam\]"):
        __import__("cog_llm.beam")
