"""The estimate of memory and hardware: by arithmetic, and against real engines' own logs."""

import json
import re
import subprocess

import pytest

from cog_llm import LLM
from cog_llm.config import load_settings
from cog_llm.engines.openvino.capacity import kv_values_per_token
from cog_llm.sizing.estimate import describe, estimate
from cog_llm.weights.model import Kind, Model

from .support import ROOT, SMOLLM2
from .support.gguf_files import write_gguf

MIB = 1 << 20


def shape(kind, layers, heads, kv_heads, hidden, **more):
    config = {"model_type": kind, "num_hidden_layers": layers, "num_attention_heads": heads}
    config |= {"num_key_value_heads": kv_heads, "hidden_size": hidden, "dtype": "bfloat16"}
    return config | {"max_position_embeddings": 131072} | more


LLAMA_8B = shape("llama", 32, 32, 8, 4096)
LLAMA_70B = shape("llama", 80, 64, 8, 8192)
AWQ = {"quantization_config": {"quant_method": "awq"}}


@pytest.fixture
def sized(tmp_path):
    def size(config, gigabytes=1, engine="vllm", **settings):
        (tmp_path / "config.json").write_text(json.dumps(config))
        model = Model("m", Kind.CHECKPOINT, tmp_path, tmp_path, engine=engine)
        settings = load_settings({"context_length": 8192} | settings)
        found = estimate(model, int(gigabytes * 1e9), settings)
        return found, "\n".join(text for _, text in describe(found, settings))

    return size


@pytest.mark.parametrize(
    ("config", "settings", "mebibytes"),
    [
        (LLAMA_8B, {}, 1024),
        (LLAMA_8B, {"engine_args": {"kv-cache-dtype": "fp8"}}, 512),
        (LLAMA_8B, {"engine_args": {"max_model_len": 2048}, "context_length": None}, 256),
        (LLAMA_8B, {"engine": "lmdeploy", "engine_args": {"quant_policy": 4}}, 256),
        (LLAMA_8B, {"engine": "openvino"}, 2048),
        (shape("qwen3_moe", 48, 32, 4, 2048, head_dim=128), {}, 768),
        (shape("mistral", 32, 32, 8, 4096, sliding_window=4096), {}, 512),
        (shape("mistral", 32, 32, 8, 4096, sliding_window=4096), {"engine": "lmdeploy"}, 1024),
        (shape("qwen2", 28, 28, 4, 3584, sliding_window=4096, use_sliding_window=False), {}, 448),
        # Five layers in six slide, which only the family's defaults say: 40 x 8 + 8 x 64.
        (
            {"model_type": "gemma3", "max_position_embeddings": 131072}
            | {"text_config": shape("gemma3_text", 48, 16, 8, 3840, sliding_window=1024)},
            {},
            832,
        ),
        (shape("deepseek_v3", 61, 128, 128, 7168, kv_lora_rank=512, qk_rope_head_dim=64), {}, 549),
        (shape("x", 4, 32, 8, 4096, layer_types=["mamba", "attention"] * 2), {}, 64),
        ({"model_type": "gpt2", "n_positions": 1024}, {"context_length": None}, 36),
    ],
    ids=range(13),
)
def test_the_kv_cache_of_one_request(sized, config, settings, mebibytes):
    assert sized(config, **settings)[0].kv_bytes() == mebibytes * MIB


@pytest.mark.parametrize(
    ("config", "args", "gigabytes"),
    [
        ({}, {}, 16),
        ({"dtype": "float32"}, {}, 8),
        ({}, {"dtype": "float32"}, 32),
        ({}, {"quantization": "fp8"}, 8),
        (AWQ, {}, 16),
    ],
    ids=str,
)
def test_the_weights_are_as_the_server_holds_them(sized, config, args, gigabytes):
    assert sized(LLAMA_8B | config, 16, engine_args=args)[0].weights == gigabytes * 1e9


@pytest.mark.parametrize(
    ("config", "gigabytes", "settings", "advice"),
    [
        (LLAMA_8B, 16, {}, "\ngpu-l40s, which.*\nfor all 64 at full length: gpu-a100-large-2x"),
        (LLAMA_8B | AWQ, 5.7, {"max_concurrency": 4}, "\ngpu-t4, which[^\n]*$"),
        (LLAMA_8B, 16, {"replicas": 2}, "\ngpu-l40s-2x, which"),
        (LLAMA_8B, 16, {"world_size": 2}, "\ngpu-l40s-2x, with `world_size: 2`"),
        (LLAMA_70B | AWQ, 40, {}, "\ngpu-a100-large, which"),
        (LLAMA_70B, 141, {}, "\ngpu-a100-large-2x, with `world_size: 2`"),
        (LLAMA_70B, 141, {"context_length": None}, "\ngpu-a100-large-4x, .*4`.*only by contract"),
        (shape("llama", 80, 6, 6, 768), 200, {}, "none of Replicate's fits"),  # 4 and 8 split no 6
        (
            LLAMA_8B | {"intermediate_size": 14336},
            16,
            {"engine": "openvino"},
            "none.*--engine vllm",
        ),
    ],
    ids=range(9),
)
def test_the_smallest_hardware_that_fits(sized, config, gigabytes, settings, advice):
    report = sized(config, gigabytes, **settings)[1]
    assert report.startswith("an estimate")
    assert re.search(advice, report), report


@pytest.mark.slow
async def test_it_agrees_with_the_cpu_engine(llm):
    size = (await LLM(SMOLLM2).survey()).estimate
    weights = (await llm.weights()).folder / "openvino_model.bin"
    assert size.weights == pytest.approx(weights.stat().st_size, rel=0.01)
    assert size.kv_bytes() / size.context == 4 * kv_values_per_token(weights.with_suffix(".xml"))


@pytest.mark.slow
async def test_it_agrees_with_the_log_of_llama_server(tiny_model, tmp_path, caplog):
    program = subprocess.check_output([ROOT / "scripts/llama-server"], text=True).strip()
    settings = {"engine": "llama.cpp", "engine_executable": program, "max_concurrency": 64}
    llm = LLM(
        write_gguf(tiny_model, tmp_path / "m.gguf"), engine_args={"verbose": True}, **settings
    )
    size = (await llm.survey()).estimate
    caplog.set_level("DEBUG", "cog_llm")
    async with llm:
        pattern = r"kv_cache.*size = +([\d.]+) MiB \( *(\d+) cells.* (\d+)/\d+ seqs"
        mebibytes, cells, slots = map(float, re.findall(pattern, caplog.text)[-1])
    per_token = mebibytes * MIB / cells / slots
    assert size.kv_bytes() / size.context == pytest.approx(per_token, rel=0.01)
