"""Killing and freezing the real engine under real streams."""

import asyncio
import os
import shutil

import psutil
import pytest

from cog_llm import LLM, errors
from cog_llm.config import load_settings
from cog_llm.engines import resume
from cog_llm.engines.base import EngineRequest
from cog_llm.engines.registry import ENGINES
from cog_llm.limits import Limits
from cog_llm.loading.prepare import prepare_model
from cog_llm.request.options import SamplingParams
from cog_llm.structured_output.schemas import Grammar
from cog_llm.system.process import Child, RunFolder
from tests import reference
from tests.support import SMOLLM2
from tests.support.clock import StallClock
from tests.support.cog_client import CogClient, first_output, rest_of
from tests.support.processes import (
    STUB,
    Server,
    descendants,
    engine_process,
    eventually,
    is_alive,
    run_files,
)

GREEDY = reference.load("smollm2.json")
SKY = GREEDY["Why is the sky blue?"]
PARROTS = GREEDY["Repeat exactly: ok 🦜 鬱 naïve"]
LONG = {"prompt": "Tell me a story.", "max_tokens": 60, "min_tokens": 60}


@pytest.fixture(scope="module")
async def llm():
    async with LLM(SMOLLM2, launcher="mpirun", max_restarts=99) as running:
        yield running


@pytest.fixture(scope="module")
async def tiny(tiny_model):
    async with LLM(tiny_model, launcher="mpirun", max_restarts=99) as running:
        yield running


@pytest.fixture(autouse=True)
def _no_backoff(monkeypatch):
    monkeypatch.setattr("cog_llm.supervisor.replica._MAX_BACKOFF", 0.1)


def greedy(row):
    return {"prompt": row["prompt"], "temperature": 0, "max_tokens": row["max_tokens"]}


async def begun(llm, **inputs):
    """Starts a stream, and returns a task that gives all its text and its result."""
    stream = llm.stream(**inputs)
    first = await anext(stream)

    async def rest():
        return first + "".join([chunk async for chunk in stream]), stream.result

    return asyncio.create_task(rest())


async def freeze(llm):
    """Stop the stub, and let time pass until that is noticed."""
    engine_process(llm, STUB).suspend()
    await StallClock(llm).run_until_it_fails()


class Remains:
    """An engine's processes and files, of which a restart must leave none."""

    def __init__(self, llm):
        self.guardian = psutil.Process(llm._pipeline.supervisor.process.child.pid)
        self._processes = [self.guardian, *descendants(self.guardian.pid)]
        self._files = run_files(self._processes)
        assert any(path.parent.name == "shm" for path in self._files)

    def assert_gone(self):
        assert not [process for process in self._processes if is_alive(process)]
        assert not [path for path in self._files if path.exists()]


@pytest.mark.parametrize("fault", ["killed", "frozen"])
@pytest.mark.slow
async def test_streams_resume_where_they_were(llm, fault):
    supervisor = llm._pipeline.supervisor
    restarts = supervisor.restarts
    old = Remains(llm)
    streams = await asyncio.gather(*(begun(llm, **greedy(row)) for row in (SKY, PARROTS)))
    if fault == "frozen":
        await freeze(llm)
    else:
        engine_process(llm, STUB).kill()
    await eventually(lambda: supervisor.restarts > restarts)
    assert llm.healthy
    arrived_meanwhile = await llm.generate(**greedy(SKY))
    assert arrived_meanwhile.text == SKY["text"]
    for row, (text, result) in zip((SKY, PARROTS), await asyncio.gather(*streams), strict=True):
        assert text == row["text"]
        assert result.input_token_count == row["input_token_count"]
        assert result.output_token_count == row["output_token_count"]
    assert supervisor.restarts == restarts + 1
    old.assert_gone()


@pytest.mark.parametrize("victim", ["tritonserver", "mpirun", "guardian"])
@pytest.mark.slow
async def test_the_death_of_any_other_process_is_a_crash_too(tiny, victim):
    supervisor = tiny._pipeline.supervisor
    restarts = supervisor.restarts
    old = Remains(tiny)
    named = {"guardian": old.guardian, "mpirun": old.guardian.children()[0]}
    process = named.get(victim) or engine_process(tiny, victim)
    engine_process(tiny, STUB).suspend()  # so that the request is still there
    request = asyncio.create_task(tiny.generate("Hi", max_tokens=9, ignore_eos=True))
    await eventually(lambda: tiny.status.running)
    process.kill()
    assert (await request).output_token_count == 9
    assert supervisor.restarts == restarts + 1
    old.assert_gone()


@pytest.mark.slow
async def test_a_resume_that_would_break_a_promise_is_an_error(llm):
    schema = {"type": "array", "items": {"type": "string"}, "minItems": 40}
    doomed = {"schema": await begun(llm, prompt="List some fruits.", json_schema=schema)}
    doomed["seed"], doomed["penalties"], *fine = await asyncio.gather(
        begun(llm, **LONG, seed=1),
        begun(llm, **LONG, frequency_penalty=0.5),
        begun(llm, **LONG),
        begun(llm, **LONG, seed=1, temperature=0, repetition_penalty=1.1),
    )
    engine_process(llm, STUB).kill()
    for reason, task in doomed.items():
        with pytest.raises(errors.EngineCrashed, match=f"E2003.*{reason}"):
            await task
    assert [result.output_token_count for _, result in await asyncio.gather(*fine)] == [60, 60]


@pytest.mark.slow
async def test_a_request_is_resumed_only_once(llm):
    supervisor = llm._pipeline.supervisor
    task = await begun(llm, prompt="Tell me a story.", max_tokens=2000, min_tokens=2000)
    first = supervisor.process
    engine_process(llm, STUB).kill()
    await eventually(lambda: supervisor.process is not first)
    await llm.generate("Hi", max_tokens=2)
    engine_process(llm, STUB).kill()
    with pytest.raises(errors.EngineCrashed, match="through a crash already"):
        await task


@pytest.mark.slow
async def test_an_engine_that_freezes_while_idle_is_found_and_restarted(tiny):
    supervisor = tiny._pipeline.supervisor
    restarts = supervisor.restarts
    await freeze(tiny)
    await eventually(lambda: supervisor.restarts > restarts)
    assert (await tiny.generate("Hi", max_tokens=1)).output_token_count == 1


@pytest.mark.slow
async def test_an_engine_that_cannot_come_back_fails_those_who_wait(tiny_model, tmp_path):
    before = descendants(os.getpid())
    model = await prepare_model(load_settings({"model": tiny_model}))
    export = shutil.copytree(model.folder, tmp_path / "export")
    async with LLM(export, max_restarts=2) as llm:
        (export / "openvino_model.xml").unlink()
        engine_process(llm, "tritonserver").kill()
        with pytest.raises(errors.EngineUnhealthy, match=r"E2004.*2 restarts"):
            await llm.generate("Hi")
        assert not llm.healthy
        assert set(descendants(os.getpid())) <= set(before)


@pytest.mark.slow
async def test_through_cog_a_stream_survives_and_a_crash_loop_shows_in_the_health_check():
    with Server("--api", "cog", "--model", SMOLLM2, "--max-restarts", 1) as server:
        cog = CogClient(server.url)
        async with cog.stream(**greedy(SKY)) as events:
            first = await first_output(events)
            descendants(server.pid, STUB)[0].kill()
            rest, prediction = await rest_of(events)
        assert first + rest == SKY["text"]
        assert "Resuming after" in prediction["logs"]
        assert await cog.health() == "READY"

        descendants(server.pid, STUB)[0].kill()
        assert "E2004" in (await cog.predict(prompt="Hi"))["error"]
        assert await cog.health() == "UNHEALTHY"


def test_the_budgets_shrink_by_what_was_generated():
    rest = resume.remainder(EngineRequest([1, 2], max_tokens=9, min_tokens=4), [7, 8, 9])
    assert (rest.prompt_ids, rest.max_tokens, rest.min_tokens) == ([1, 2, 7, 8, 9], 6, 1)


def test_the_engines_input_limit_can_forbid_a_resume():
    request = EngineRequest([1, 2], max_tokens=9)
    assert resume.obstacle(request, [7, 8], Limits(99, 4)) is None
    assert "input limit" in resume.obstacle(request, [7, 8, 9], Limits(99, 4))


def test_a_request_without_a_token_yet_can_always_start_over():
    request = EngineRequest(
        [1],
        9,
        sampling=SamplingParams(1.0),
        seed_is_callers=True,
        grammar=Grammar("json_schema", "{}"),
    )
    assert resume.obstacle(request, [], Limits(99, 4)) is None


async def cause_of(*lines, engine="openvino"):
    aftermath = ENGINES[engine].log_patterns.aftermath
    child = Child(["printf", "%s\\n", *lines], RunFolder(), aftermath=aftermath)
    await child.wait(30)
    await child.stop()
    return child.recent_cause(60)


async def test_what_a_start_said_does_not_silence_a_later_crash(tmp_path):
    script = 'echo Stub process x is unhealthy; until [ -e "$0" ]; do sleep 0.05; done; echo Fatal'
    child = Child(["sh", "-c", script, str(tmp_path / "go")], RunFolder(), aftermath="unhealthy")
    await eventually(lambda: child.lines)
    child.forget_log()
    (tmp_path / "go").touch()
    await child.wait(30)
    await child.stop()
    assert child.recent_cause(60) == "\n  Fatal"


async def test_a_warning_is_not_quoted_as_a_crashs_cause():
    warnings = (
        "(APIServer pid=7) WARNING 12-26 12:25:38 [detokenizer.py:250] A detokenization error",
        "2026-12-26 10:34:44,214 - lmdeploy - WARNING - engine.py:5 - A request failed",
        "W1226 10:40:34.861000 7 loader.cc:140] Failed to find a library",
        "INFO: 0 errors",
    )
    fatal = "(Worker pid=8) ERROR 12-26 12:25:39 [core.py:1] RuntimeError: see the WARNING above"
    assert await cause_of(*warnings) == ""
    assert await cause_of(*warnings, fatal) == f"\n  {fatal}"


@pytest.mark.parametrize(
    ("engine", "first"),
    [
        ("openvino", "terminate called after throwing 'boost::interprocess::lock_exception'"),
        ("vllm", "WARNING [core_client.py:702] MPClient: engine core exited unexpectedly"),
        ("vllm", "ERROR [multiproc_executor.py:284] Worker proc VllmWorker-0 died unexpectedly"),
        ("lmdeploy", "lmdeploy - ERROR - zmq_rpc.py:62 - PyTorch ZMQ engine process is not alive."),
    ],
)
async def test_what_a_server_says_once_its_worker_is_dead_does_not_hide_the_cause(engine, first):
    aftermath = (first, *(f"Error in session {number}" for number in range(400)))
    assert await cause_of(*aftermath, engine=engine) == ""
    assert await cause_of("RuntimeError: no", *aftermath, engine=engine) == "\n  RuntimeError: no"
