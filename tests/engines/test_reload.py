"""Swapping the weights under a running LLM."""

import asyncio

import httpx
import pytest

from cog_llm import LLM, errors
from tests.support.processes import descendants, eventually, is_alive
from tests.support.scripted_triton import HANG
from tests.support.stand_ins import for_stand_ins, openai_server
from tests.support.tiny_tokenizer import write_model, write_tokenizer

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


def processes_of(llm):
    processes = descendants(llm._pipeline.supervisor.process.child.pid)
    assert processes
    return processes


@pytest.mark.slow
async def test_the_cpu_engine_swaps_weights_between_requests(tiny_model, other_model):
    async with LLM(tiny_model) as llm:
        old_processes = processes_of(llm)
        before = await llm.generate("Hi", **GREEDY)
        running = llm.stream("Hi", **GREEDY | {"max_tokens": 200})
        first = await anext(running)
        reloading = asyncio.create_task(llm.reload(other_model))
        await eventually(lambda: llm._pipeline.limiter.is_shut)
        waiting = asyncio.create_task(llm.generate("Hi", **GREEDY))
        assert llm.healthy
        text = first + "".join([chunk async for chunk in running])
        await reloading
        assert text.startswith(before.text.rstrip("\ufffd"))
        assert running.result.output_token_count == 200
        assert (await waiting).text == (await llm.generate("Hi", **GREEDY)).text != before.text
        assert not any(map(is_alive, old_processes))


@pytest.mark.slow
async def test_weights_that_fail_to_load_give_way_to_the_old(stand_ins, tiny_model, other_model):
    async with LLM(tiny_model, **stand_ins.settings("vllm")) as llm:
        with pytest.raises(errors.UnexpectedEngineArg):
            await llm.reload(other_model, engine_args={"no_such": 1})
        assert stand_ins.started_with()["weights"] == str(tiny_model) == str(llm.settings.model)
        assert (await llm.generate("Hi", **GREEDY)).output_token_count == 8
        await llm.reload(other_model)
        assert stand_ins.started_with()["weights"] == str(other_model) == str(llm.settings.model)


@pytest.mark.slow
async def test_the_tokenizer_and_the_end_tokens_go_with_the_old_weights(
    stand_ins, tiny_model, tmp_path, caplog
):
    own = {
        "tokenizer": write_tokenizer(tmp_path / "own", "Own {{ messages[-1].content }}"),
        "end_ids": [400],
        "pad_id": 0,
    }
    other = write_model(tmp_path / "other")
    (other / "generation_config.json").write_text('{"top_k": 9}')
    async with (
        LLM(tiny_model, **own, system_prompt="Kept", **stand_ins.settings("vllm")) as llm,
        openai_server(llm) as url,
        httpx.AsyncClient(base_url=url, trust_env=False) as http,
    ):
        await llm.reload(tiny_model)  # the same weights keep them
        assert ((await llm.render("Hi")).text, llm.info.end_ids) == ("Own Kept\n\nHi", (400, 2, 3))
        await http.post("/v1/completions", json={"prompt": "Hi"})
        await llm.reload(other)
        assert (await llm.render("Hi")).text.startswith("<s><|system|>Kept")
        assert (llm.info.end_ids, llm.settings.pad_id) == ((2, 3), None)
        assert "tokenizer was for the old weights" in caplog.text
        await http.post("/v1/completions", json={"prompt": "Hi"})
        assert stand_ins.last_request()["top_k"] == 9
        await llm.reload(tiny_model, end_ids=[401])
        assert llm.info.end_ids == (401, 2, 3)


async def test_a_mistaken_reload_does_not_touch_the_engine(stand_ins, tiny_model, tmp_path):
    async with LLM(tiny_model, **stand_ins.settings("vllm")) as llm:
        processes = processes_of(llm)
        with pytest.raises(errors.UserError, match="nothing at"):
            await llm.reload(tmp_path / "nowhere")
        with pytest.raises(errors.InvalidConfig, match="max_queue"):
            await llm.reload(tiny_model, max_queue=1)
        assert all(map(is_alive, processes))


async def test_a_server_at_engine_url_is_not_ours_to_reload(scripted, tiny_model):
    with pytest.raises(errors.InvalidConfig, match="engine_url"):
        await scripted.reload(tiny_model)


async def test_closing_during_a_reload_ends_everything(stand_ins, triton, tiny_model):
    async with LLM(tiny_model, **stand_ins.settings("vllm")) as llm:
        processes = processes_of(llm)
        triton.script = lambda body: [*for_stand_ins(body)[:1], HANG]
        work = [asyncio.create_task(llm.generate("Hi", **GREEDY))]
        await eventually(lambda: triton.open_streams)
        work.append(asyncio.create_task(llm.reload(tiny_model)))
        await eventually(lambda: llm._pipeline.limiter.is_shut)
        work.append(asyncio.create_task(llm.generate("Hi", **GREEDY)))
        await asyncio.sleep(0)
    ends = await asyncio.gather(*work, return_exceptions=True)
    assert [type(end) for end in ends] == [errors.EngineStopped] * 3
    assert not any(map(is_alive, processes))


async def test_a_chat_template_goes_with_the_old_weights(
    stand_ins, tiny_model, other_model, tmp_path
):
    (tmp_path / "own.jinja").write_text("Own {{ messages[0].content }}")
    async with LLM(tiny_model, chat_template="own.jinja", **stand_ins.settings("vllm")) as llm:
        assert (await llm.render("Hi")).text == "Own Hi"
        await llm.reload(other_model)
        assert (await llm.render("Hi")).text.startswith("<s><|user|>Hi")


async def test_a_reload_can_be_cancelled_while_it_waits_for_a_request(
    stand_ins, triton, tiny_model
):
    async with LLM(tiny_model, **stand_ins.settings("vllm")) as llm:
        processes = processes_of(llm)
        go = asyncio.Event()
        triton.script = lambda body: [go, *for_stand_ins(body)]
        running = asyncio.create_task(llm.generate("Hi", **GREEDY))
        await eventually(lambda: llm.status.running)
        reloading = asyncio.create_task(llm.reload(tiny_model))
        await eventually(lambda: llm._pipeline.limiter.is_shut)
        reloading.cancel()
        await eventually(reloading.cancelled)
        go.set()
        for reply in (await running, await llm.generate("Hi", **GREEDY)):
            assert reply.output_token_count == 8
        assert all(map(is_alive, processes))
