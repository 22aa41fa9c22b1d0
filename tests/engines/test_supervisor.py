"""The supervisor's states, its verdicts on silence, and several servers of one engine."""

import asyncio

import pytest

from cog_llm import LLM, errors
from cog_llm.engines.base import EngineRequest
from cog_llm.supervisor.replica import TRANSITIONS, State
from cog_llm.supervisor.supervisor import Supervisor
from tests.support.clock import StallClock
from tests.support.processes import descendants, eventually, is_alive
from tests.support.scripted_triton import HANG, event, tokens
from tests.support.stand_ins import for_stand_ins


def test_every_state_can_be_stopped_and_reached():
    assert TRANSITIONS.keys() == set(State)
    assert [state for state in State if State.STOPPED not in TRANSITIONS[state]] == [State.STOPPED]
    assert set().union(*TRANSITIONS.values()) == set(State) - {State.STARTING}


@pytest.mark.slow
async def test_a_long_prefill_and_a_canary_queued_behind_it_are_not_a_stall(scripted, triton):
    beats = [asyncio.Event() for _ in range(6)]
    prefill = [step for beat in beats for step in (beat, event({"output_ids": []}))]
    triton.script = lambda body: [HANG] if body["input_ids"] == [0] else [*prefill, *tokens(300)]
    clock = StallClock(scripted)
    process = scripted._pipeline.supervisor.process
    reply = asyncio.create_task(scripted.generate("A long prompt", max_tokens=1))
    await eventually(lambda: triton.open_streams == 1)

    async def beat_after(seconds):
        await clock.advance(seconds)
        if seconds > 60:
            await eventually(lambda: triton.open_streams == 2)
            await clock.advance(59)
        heard = process.last_sign
        beats.pop(0).set()
        await eventually(lambda: process.last_sign != heard and triton.open_streams < 2)

    for _ in range(4):
        await beat_after(59)
    assert len(triton.requests) == 1
    for _ in range(2):
        await beat_after(61)
    assert (await reply).output_token_count == 1
    assert len(triton.requests) == 3
    assert scripted._pipeline.supervisor.process is process


@pytest.mark.slow
async def test_a_silent_server_times_out_and_health_follows_it(scripted, triton):
    (replica,) = scripted._pipeline.supervisor.replicas
    working = triton.script
    triton.script = [HANG]
    request = asyncio.create_task(scripted.generate("hi"))
    await eventually(lambda: triton.open_streams == 1)
    await StallClock(scripted).run_until_it_fails()
    with pytest.raises(errors.TritonTimeout, match="E2101"):
        await request
    assert (replica.state, scripted.healthy) == (State.UNREACHABLE, False)
    triton.script = working
    assert (await scripted.generate("hi", max_tokens=2)).finish_reason == "length"
    await eventually(lambda: replica.state is State.READY and scripted.healthy)


@pytest.mark.slow
async def test_one_engine_runs_two_servers_and_a_stream_moves_between_them(
    stand_ins, triton, tiny_model
):
    async with LLM(tiny_model, max_restarts=0, **stand_ins.settings("vllm")) as llm:
        supervisor = Supervisor(llm._pipeline.supervisor.engine, llm.settings, count=2)
    await supervisor.start()
    try:
        first, second = supervisor.replicas
        names = {replica.process.connection.served_name for replica in supervisor.replicas}
        assert len(names) == 2
        go = asyncio.Event()
        triton.script = lambda body: [*for_stand_ins(body)[:1], go, *for_stand_ins(body)[1:]]
        streams = [supervisor.generate(EngineRequest([5], max_tokens=4)) for _ in range(2)]
        for stream in streams:
            assert (await anext(stream)).ids == [400]
        assert (first.streams, second.streams) == (1, 1)

        processes = descendants(first.process.child.pid)
        for process in processes:
            process.kill()
        await eventually(lambda: not any(map(is_alive, processes)))
        go.set()
        for stream in streams:
            assert [i async for chunk in stream for i in chunk.ids] == [400] * 3
        await eventually(lambda: first.state is State.DOWN)
        assert (second.state, supervisor.healthy) == (State.READY, True)
    finally:
        await supervisor.stop()
    with pytest.raises(errors.EngineStopped):
        await anext(supervisor.generate(EngineRequest([5], max_tokens=1)))
