"""Several engines behind one `LLM`."""

import asyncio
import os
import signal

import httpx
import psutil
import pytest

from cog_llm import LLM, errors
from cog_llm.config import load_settings
from cog_llm.engines import placement
from cog_llm.engines.placement import Share, gpu_shares
from tests import reference
from tests.support import SMOLLM2
from tests.support.processes import descendants, eventually, is_alive
from tests.support.scripted_triton import CUT, ScriptedTriton, tokens
from tests.support.stand_ins import for_stand_ins, openai_server
from tests.support.tiny_tokenizer import write_model, write_tokenizer

ROWS = list(reference.load("smollm2.json").values())
SHORT = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}


def states(llm):
    return [replica.state for replica in llm.status.replicas]


async def rest_of(stream):
    return "".join([chunk async for chunk in stream])


@pytest.mark.slow
async def test_streams_of_a_killed_replica_end_on_the_other_with_the_same_text(caplog):
    async with (
        LLM(SMOLLM2, replicas=2, max_restarts=0) as llm,
        openai_server(llm) as url,
        httpx.AsyncClient(base_url=url, trust_env=False) as http,
    ):
        first, second = (set(psutil.Process(pid).cpu_affinity()) for pid in llm.worker_pids())
        assert first.isdisjoint(second) or len(os.sched_getaffinity(0)) == 1
        rows = [row for row in ROWS if row["finish_reason"] == "length"][:2] * 2
        streams = [llm.stream(row["prompt"], temperature=0, max_tokens=40) for row in rows]
        begun = await asyncio.gather(*map(anext, streams))
        assert [replica.running for replica in llm.status.replicas] == [2, 2]
        caplog.clear()
        os.kill(llm.worker_pids()[0], signal.SIGKILL)
        ends = await asyncio.gather(*map(rest_of, streams))
        assert [a + b for a, b in zip(begun, ends, strict=True)] == [row["text"] for row in rows]
        crash, down = caplog.messages
        assert crash.startswith("The engine (replica 0) failed: triton_python_backend_stub died.")
        assert "2 running streams" in crash
        assert "log says" not in crash
        assert "E2004" in down
        health = (await http.get("/health")).json()
        assert [replica["state"] for replica in health["replicas"]] == ["down", "ready"]
        assert 'cog_llm_replica_ready{replica="0"} 0.0' in (await http.get("/metrics")).text


@pytest.fixture
async def pair(triton, tiny_model):
    async with (
        ScriptedTriton() as other,
        LLM(tiny_model, engine_url=[triton.url, other.url]) as llm,
    ):
        for server in (triton, other):
            server.requests.clear()
        yield llm, triton, other


async def test_a_prompt_goes_where_its_start_is_cached_unless_that_is_much_busier(pair):
    llm, *servers = pair
    go = asyncio.Event()
    prompts = [[300 + n] * 200 for n in range(2)]
    for server in servers:
        server.script = [*tokens(300), go, *tokens(300, 300, 300)]

    async def begin(prompt):
        before = len(servers[1].requests)
        stream = llm.stream(prompt_ids=prompt, **SHORT)
        await anext(stream)
        streams.append(stream)
        return len(servers[1].requests) - before

    streams = []
    assert [await begin(prompt) for prompt in prompts] == [0, 1]
    assert [await begin([*prompts[1][:130], 5, n]) for n in range(4)] == [1, 1, 1, 0]
    assert await begin([7] * 200) == 0
    go.set()
    await asyncio.gather(*map(rest_of, streams))


@pytest.mark.slow
async def test_a_listed_server_that_fails_is_left_out_until_it_answers_again(pair):
    llm, first, second = pair
    working = first.script
    first.script = lambda body: [*tokens(301)[: len(body["input_ids"]) - 1], CUT]
    reply = await llm.generate(prompt_ids=[5, 6], **SHORT)
    assert reply.output_token_count == 4
    assert second.requests[-1]["input_ids"] == [5, 6, 301]
    assert (states(llm), llm.healthy) == (["unreachable", "ready"], True)

    second.script = [CUT]
    with pytest.raises(errors.TritonStreamBroken):
        await llm.generate("Hi")
    assert not llm.healthy
    first.script = working
    await eventually(lambda: states(llm) == ["ready", "unreachable"])


@pytest.mark.parametrize(
    "written",
    ["http://a:1, b:2/", "a:1 b:2", '["http://a:1", "http://b:2"]', "[a:1, b:2]", ["a:1", "b:2"]],
)
def test_engine_url_takes_a_list_however_it_is_written(written):
    assert load_settings({"engine_url": written}).engine_urls == ["http://a:1", "http://b:2"]


@pytest.mark.parametrize("written", ["http://a:1?x=1,2", "http://[::1]:8", "[::1]"])
def test_one_url_stays_one(written):
    assert load_settings({"engine_url": written}).engine_url.endswith(written)


def test_each_replica_gets_gpus_of_its_own():
    assert [share.gpus for share in gpu_shares(2, 2, list("4567"))] == [["4", "5"], ["6", "7"]]
    with pytest.raises(errors.WorldSizeMismatch, match="need 6, and 4"):
        gpu_shares(3, 2, list("4567"))


@pytest.mark.slow
async def test_a_reload_goes_one_at_a_time_and_no_request_waits(
    stand_ins, triton, tiny_model, tmp_path
):
    other = write_tokenizer(write_model(tmp_path / "other"), "{{ messages[0].content }}")
    settings = {"replicas": 2, "engine_args": {"devices": [5, 7]}, **stand_ins.settings("vllm")}
    async with LLM(tiny_model, **settings) as llm:
        old = [psutil.Process(pid) for pid in llm.worker_pids()]
        assert [process.environ()["CUDA_VISIBLE_DEVICES"] for process in old] == ["5", "7"]
        with pytest.raises(errors.UnexpectedEngineArg):
            await llm.reload(other, engine_args={"no_such": 1})
        assert states(llm) == ["ready", "ready"]

        holds = [asyncio.Event(), asyncio.Event()]
        held = iter(holds)
        triton.script = lambda body: [
            *for_stand_ins(body)[:1],
            *([next(held)] if body["request_output_len"] == 9 else []),
            *for_stand_ins(body)[1:],
        ]
        streams = [llm.stream("Hi", **SHORT | {"max_tokens": 9}) for _ in holds]
        for stream in streams:
            await anext(stream)
        reloading = asyncio.create_task(llm.reload(other))
        await eventually(lambda: llm._pipeline.replicas[0].is_draining)
        before = await llm.generate("Hi", **SHORT)
        holds[0].set()
        while llm.info.name != str(other):
            assert (await llm.generate("Hi", **SHORT)).output_token_count == 4
        # The new weights serve, while the other replica still has a stream of the old ones.
        after = await llm.generate("Hi", **SHORT)
        assert after.input_token_count != before.input_token_count
        assert (is_alive(old[1]), reloading.done(), states(llm)) == (True, False, ["ready"] * 2)
        holds[1].set()
        await asyncio.gather(reloading, *map(rest_of, streams))
        assert [stream.result.output_token_count for stream in streams] == [9, 9]
        assert (states(llm), any(map(is_alive, old))) == (["ready", "ready"], False)
        everything = descendants(os.getpid(), "VLLM::EngineCore")
        assert len(everything) == 2
    assert not any(map(is_alive, everything))


@pytest.mark.parametrize(
    ("quota", "parts", "threads"),
    [
        (None, [], None),
        (6, [], 6),
        (None, [Share(cores=[0, 1, 2])] * 2, 3),
        (5, [Share(cores=range(32))] * 2, 2),
        (1, [Share(cores=range(32))] * 2, 1),
        (None, [Share(gpus=["0"])] * 2, None),
    ],
)
def test_replicas_divide_a_containers_quota_or_else_the_cores(monkeypatch, quota, parts, threads):
    monkeypatch.setattr(placement, "cpu_quota", lambda: quota)
    assert placement.threads_each(parts) == threads
