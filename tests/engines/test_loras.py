"""Several adapters over one base, on vLLM. COG_LLM_TEST_VLLM adds a real one."""

import asyncio
import os

import openai
import pytest

from cog_llm import LLM, errors
from cog_llm.engines.gpus import count_gpus
from tests import reference
from tests.support import SMOLLM2
from tests.support.processes import reach_engine, run_cli
from tests.support.stand_ins import openai_server
from tests.support.tiny_adapters import ADAPTERS, write_adapter, write_smollm2_adapter
from tests.support.tiny_tokenizer import write_model

from .test_conformance import REAL_VLLM

ODD = "a=b, --c"
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}


@pytest.fixture
def settings(stand_ins, tiny_model, tmp_path):
    loras = {"sql": write_adapter(tmp_path / "sql"), ODD: write_adapter(tmp_path / ODD, salt="b")}
    return {"model": tiny_model, "loras": loras, "engine_executable": stand_ins.folder}


@pytest.mark.slow
async def test_a_request_chooses_one_by_lora_or_by_model(
    settings, stand_ins, triton, tmp_path, monkeypatch
):
    async with LLM(**settings) as llm, openai_server(llm) as url:
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="x")
        cards = [card async for card in client.models.list()]
        base = llm.info.name
        assert stand_ins.started_with()["max_loras"] == ("2" if count_gpus() else "3")
        assert [(c.id, getattr(c, "parent", None)) for c in cards] == [
            (base, None),
            ("sql", base),
            (ODD, base),
        ]
        for model, lora, name in [(ODD, None, ODD), (base, "sql", "sql"), (base, None, None)]:
            reply = await client.chat.completions.create(
                model=model, **HI, extra_body={"lora": lora}
            )
            assert reply.model == (name or base)
            assert stand_ins.last_request()["model"] == (name or stand_ins.started_with()["name"])
        await llm.generate("red", lora="sql", max_tokens=1, logprobs=0, prompt_logprobs=True)
        assert stand_ins.last_request().items() >= {"model": "sql", "echo": True}.items()

        for model, lora, code in [("sqk", None, "E1301"), ("sql", ODD, "E1005")]:
            with pytest.raises(openai.APIStatusError, match=code):
                await client.chat.completions.create(model=model, **HI, extra_body={"lora": lora})
        with pytest.raises(errors.UnknownAdapter):
            await llm.generate("red", lora=str(tmp_path / "sql"))

        running = {"engine": "vllm", "engine_url": reach_engine(llm, monkeypatch)}
        async with LLM(**settings | running) as reached:
            await reached.generate("red", lora=ODD, max_tokens=1)
            assert stand_ins.last_request()["model"] == ODD
        with pytest.raises(errors.ModelNotFound, match="'other'"):
            await LLM(**settings | running | {"loras": {"other": "x"}}).start()


@pytest.mark.slow
async def test_a_batch_does_not_resume_over_a_retrained_adapter(settings, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,lora\nred,sql\n")
    flags = ["--model", settings["model"], "--engine-executable", settings["engine_executable"]]
    flags += ["--loras", "{sql: ./sql}", "-o", "out.jsonl", "-i", "max_tokens=1"]
    assert (await asyncio.to_thread(run_cli, "batch", "rows.csv", *flags)).returncode == 0
    write_adapter(tmp_path / "sql", salt="c")
    (tmp_path / "rows.csv").write_text("prompt,lora\nred,sql\nblue,\n")
    assert "E1404" in (await asyncio.to_thread(run_cli, "batch", "rows.csv", *flags)).stderr


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        ("rslora and patterns", "rank_pattern"),
        ("saved modules", "modules_to_save"),
        ("dora", "use_dora"),
        ("head, tied", "lm_head"),
    ],
)
async def test_what_vllm_would_not_apply_is_refused(settings, tmp_path, kind, named):
    model = write_model(tmp_path / "base", ADAPTERS[kind][0])
    lora = write_adapter(tmp_path / "x", kind)
    with pytest.raises(errors.UnsupportedModel, match=f"{named}.*merge it with `lora`"):
        await LLM(**settings | {"model": model, "loras": {"x": lora}}).weights()


async def test_a_wrong_base_and_an_engine_without_adapters_are_refused(
    settings, scripted, tmp_path
):
    with pytest.raises(errors.AdapterMismatch):
        await LLM(**settings | {"model": write_model(tmp_path / "base", "mistral")}).weights()
    for other in ({"engine": "lmdeploy"}, {"engine_executable": None}):
        with pytest.raises(errors.InvalidConfig, match="engine: vllm"):
            await LLM(**settings | other).weights()
    with pytest.raises(errors.UnsupportedOption, match="lora"):
        await scripted.generate("red", lora="sql")


if REAL_VLLM:

    @pytest.mark.timeout(900)
    async def test_on_the_real_vllm_each_gives_the_text_of_peft(tmp_path):
        rows = [reference.load("lora.json")[f"smollm2-{salt}"] for salt in (0, 1)]
        loras = {f"n={n}": write_smollm2_adapter(tmp_path / str(n), SMOLLM2, n) for n in (0, 1)}
        vllm = {"engine": "vllm", "engine_executable": REAL_VLLM, "context_length": 512}
        vllm["engine_args"] = os.environ.get("COG_LLM_TEST_VLLM_ARGS")
        prompt = rows[0]["prompt"]
        asked = {"temperature": 0, "max_tokens": rows[0]["max_tokens"]}
        async with LLM(SMOLLM2, loras=loras, **vllm) as llm:
            items = [{"prompt": prompt, "lora": name} for name in [*loras, ""]]
            *tuned, plain = [reply.text for reply in await llm.generate_many(items, **asked)]
        assert tuned == [row["text"] for row in rows]
        assert reference.load("smollm2.json")[prompt]["text"].startswith(plain)
