"""The TensorRT-LLM path, with everything real except the backend and the GPU."""

import json
import os
import shutil
import tarfile

import pytest

from cog_llm import LLM, errors
from cog_llm.engines.gpus import count_gpus
from cog_llm.engines.tensorrt.model_config import read_args
from cog_llm.weights.model import Kind, Model
from cog_llm.weights.tensorrt_build import EngineBuild
from tests.support.cog_client import CogClient, rest_of
from tests.support.file_server import FileServer
from tests.support.gpu_machine import GpuMachine, write_engine
from tests.support.processes import Server, descendants, is_alive, listening, run_cli, run_files
from tests.support.tiny_tokenizer import EOS, EOT

PACKED = {"context_fmha": True, "remove_input_padding": True}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return GpuMachine(tmp_path / "machine", gpus=2).use(monkeypatch)


@pytest.mark.parametrize("version", ["0.19.0", "1.2.1"])
@pytest.mark.slow
async def test_cog_streams_from_the_generated_model_under_either_set_of_names(tmp_path, version):
    machine = GpuMachine(tmp_path / "machine", version)
    engine = write_engine(tmp_path / "engine", version)
    env = machine.env | {"COG_WEIGHTS": str(engine)}
    with Server("--api", "cog", env=env) as server:
        cog = CogClient(server.url)
        async with cog.stream(prompt="red green 🦜", seed=2**63, min_tokens=2) as events:
            text, prediction = await rest_of(events)
        assert (text, prediction["metrics"]["finish_reason"]) == (" red green 🦜", "stop")
        understood = machine.last_request()
        assert (understood["seed"], understood["min_tokens"]) == (2**63, 2)

        for inputs, greedy in [
            ({"temperature": 0}, True),
            ({"temperature": 1.2, "top_p": 0, "top_k": -1, "min_tokens": -1}, False),
        ]:
            await cog.text(prompt="red", **inputs)
            assert machine.last_request()["greedy"] == greedy
        assert machine.last_request()["ends"] == [[EOS], [EOT]]
        await cog.text(prompt="red", logit_bias={"7": -100, "511": 2.5})
        assert machine.last_request()["biases"] == {"7": -100, "511": 2.5}
        assert "E1002" in (await cog.predict(prompt="red " * 200))["error"]
        assert "E1103" in (await cog.predict(prompt="red", json_schema={}))["error"]


async def test_two_ranks_start_and_stop_cleanly(tmp_path, machine):
    before = set(descendants(os.getpid()))
    async with LLM(write_engine(tmp_path / "engine", world_size=2)) as llm:
        assert (await llm.generate("red green")).text == " red green"
        processes = set(descendants(os.getpid())) - before
        ranks = [p for p in processes if p.name() == "tritonserver"]
        assert sorted(p.environ()["OMPI_COMM_WORLD_RANK"] for p in ranks) == ["0", "1"]
        assert listening(ranks) == {("tritonserver", "127.0.0.1")}
        files = run_files(processes)
    assert len(files) > 1
    assert not [path for path in files if path.exists()]
    assert not [process for process in processes if is_alive(process)]


async def test_engine_args_and_odd_paths_reach_the_backend_as_text(tmp_path, machine):
    paged = PACKED | {"use_paged_context_fmha": True}
    engine = write_engine(tmp_path / 'an "odd" \\ énginé } #', plugin_config=paged)
    (engine / "xgrammar_tokenizer_info.json").write_text("{}")
    args = {"kv_cache_free_gpu_mem_fraction": "0.5", "gpu_device_ids": [0, 1]}
    async with LLM(engine, engine_args=args) as llm:
        await llm.generate("1", json_schema={})  # the stand-in echoes
        # The stand-in does not chunk, so here it is the engine itself that refuses.
        with pytest.raises(errors.PromptTooLong, match=r"maximum input length \(128\)"):
            await llm.generate("🦜" * 40)
    assert (
        machine.parameters().items()
        >= {
            "gpt_model_path": str(engine),
            "kv_cache_free_gpu_mem_fraction": "0.5",
            "gpu_device_ids": "0,1",
            "enable_chunked_context": "true",
            "guided_decoding_backend": "xgrammar",
        }.items()
    )


@pytest.mark.slow
async def test_a_cog_triton_deployment_works_unchanged(tmp_path, machine, monkeypatch, caplog):
    with tarfile.open("engine.tar", "w") as archive:
        archive.add(write_engine(tmp_path / "engine"), ".")
    old_folder = "/src/triton_model_repo/tensorrt_llm/1/"
    server = {
        "preprocessing": {"args": {"tokenizer_dir": old_folder, "tokenizer_type": "auto"}},
        "tensorrt_llm": {
            "args": {"engine_dir": old_folder, "decoupled_mode": True, "triton_max_batch_size": 64}
            | {"batch_scheduler_policy": "max_utilization", "max_attention_window_size": 4096}
        },
    }
    (tmp_path / "config.yaml").write_text(json.dumps({"instantiate": {"server": server}}))
    with FileServer({"/engine.tar": (tmp_path / "engine.tar").read_bytes()}) as files:
        monkeypatch.setenv("COG_WEIGHTS", f"{files.url}/engine.tar")
        monkeypatch.setenv("END_ID", "4")
        async with LLM() as llm:
            assert (await llm.generate("red green")).text == " red green"
    assert 1 not in machine.last_request()["input_ids"]
    assert machine.last_request()["ends"] == [[4], [EOS], [EOT]]
    assert machine.parameters()["max_attention_window_size"] == "4096"
    assert caplog.text.count("preprocessing.tokenizer_type") == 1


@pytest.mark.slow
async def test_a_packed_engine_uses_the_chat_template(tmp_path, machine):
    engine = write_engine(tmp_path / "engine")
    (tmp_path / "tokenizer").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.move(engine / name, tmp_path / "tokenizer")
    # Packing needs no GPU.
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    packing = run_cli("pack", engine, "--tokenizer", "tokenizer", "-o", "e.tar.zst", env=no_gpu)
    assert "--dockerfile Dockerfile.gpu" in packing.stdout, packing.stderr
    async with LLM("e.tar.zst") as llm:
        await llm.generate("red")
    assert machine.last_request()["input_ids"][:2] == [1, 4]
    assert machine.last_request()["ends"] == [[EOS], [EOT]]


@pytest.mark.parametrize(
    ("build", "remove", "settings", "env", "message"),
    [
        ({}, None, {"world_size": 2}, {}, "E1311.*world_size is 2.*built for 1"),
        ({"world_size": 4}, None, {}, {}, "E1311.*built for 4 GPUs, and 2"),
        ({"world_size": 2}, "rank1.engine", {}, {}, "E1311.*has 1 .engine"),
        ({}, "rank0.engine", {}, {}, "E1304.*no .engine"),
        ({}, "config.json", {}, {}, "E1304.*no config.json"),
        ({}, "tokenizer.json", {}, {}, "E1305"),
        ({}, "*", {}, {}, "E1000.*is empty"),
        ({"version": "0.9.0"}, None, {}, {}, "E1310.*0.9.0.*1.2.1. Rebuild"),
        ({"version": "1.2.0"}, None, {}, {}, "E1310.*Rebuild"),
        ({}, None, {}, {"CUDA_VISIBLE_DEVICES": ""}, "E2000.*No NVIDIA GPU"),
        ({}, None, {}, {"TRITONSERVER_BACKEND_DIR": "/"}, "E2000.*tensorrtllm backend"),
        ({}, None, {}, {"COG_LLM_TRITONSERVER": "/nowhere"}, "E2000.*no tritonserver"),
        ({}, None, {"launcher": "direct"}, {}, "E1300.*mpirun"),
        ({}, None, {"precision": "int8"}, {}, "E1300.*precision"),
        ({}, None, {"engine": "openvino"}, {}, "E1303.*TensorRT-LLM engine"),
        ({}, None, {"engine_args": {"enable_kv_reuse": 1}}, {}, "E1201.*enable_kv_cache_reuse"),
        ({}, None, {"engine_args": {"kv_cache_free_gpu_mem_fraction": "90%"}}, {}, "E1201"),
        ({}, None, {"engine_args": {"lora_prefetch_dir": "/"}}, {}, "E1201.*do nothing.*Merge"),
        (
            {},
            None,
            {"engine_args": {"batch_scheduler_policy": "static_batch"}},
            {},
            "E1201.*nothing",
        ),
    ],
)
async def test_what_cannot_work_fails_by_name_before_anything_starts(
    tmp_path, machine, monkeypatch, build, remove, settings, env, message
):
    engine = write_engine(tmp_path / "engine", **build)
    for path in engine.glob(remove) if remove else ():
        path.unlink()
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(errors.CogLLMError, match=message):
        await LLM(engine, **settings).start()
    assert not list(machine.folder.glob("parameters-*"))


async def test_a_checkpoint_is_not_an_engine(machine, tiny_model):
    with pytest.raises(errors.UnsupportedModel, match="trtllm-build"):
        await LLM(tiny_model, engine="tensorrt-llm").start()


@pytest.mark.parametrize("version", ["0.15.0", "1.3.0rc2"])
async def test_an_unsupported_image_is_refused(tmp_path, monkeypatch, version):
    GpuMachine(tmp_path / "machine", version).use(monkeypatch)
    with pytest.raises(errors.EngineUnavailable, match=r"only 0\.16 to 1\.2"):
        await LLM(write_engine(tmp_path / "engine", version)).start()


@pytest.mark.parametrize(("visible", "count"), [("1", 1), ("0,-1,1", 1), ("-1", 0), ("0,1,2", 2)])
def test_gpus_are_counted_as_cuda_sees_them(machine, monkeypatch, visible, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert count_gpus() == count


def modern(**build):
    network = {
        "max_position_embeddings": 99999,
        "mapping": {"tp_size": 2, "pp_size": 2, "cp_size": 2},
    }
    return {
        "version": "1.0.0",
        "pretrained_config": network,
        "build_config": {"max_batch_size": 1} | build,
    }


SIZES = {"max_seq_len": 900, "max_input_len": 100, "max_num_tokens": 500}
OLDEST = {"tensor_parallel": 2, "pipeline_parallel": 4, "max_batch_size": 1}


@pytest.mark.parametrize(
    ("config", "context", "prompt"),
    [
        (modern(**SIZES), 900, 100),
        (modern(**SIZES, plugin_config=PACKED), 900, 500),
        (modern(**SIZES | {"max_num_tokens": 8192}, plugin_config=PACKED), 900, 899),
        (modern(**SIZES, plugin_config=PACKED | {"use_paged_context_fmha": True}), 900, 899),
        (modern(max_input_len=100, max_output_len=50), 150, 100),
        ({"builder_config": OLDEST | {"max_input_len": 10, "max_output_len": 5}}, 15, 10),
    ],
)
def test_the_real_limits_are_read_from_each_layout(tmp_path, config, context, prompt):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert Kind.of(tmp_path, ["config.json"]) is Kind.TENSORRT
    build = EngineBuild.read(Model("engine", Kind.TENSORRT, tmp_path, tmp_path))
    limits = build.limits(chunked_context=True)
    assert (build.world_size, limits.context_length, limits.max_prompt) == (8, context, prompt)


@pytest.mark.parametrize(
    ("key", "given", "written"),
    [
        ("medusa_choices", [[0], [0, 1]], "{0}, {0,1}"),
        ("medusa_choices", "{0}, {0, 1}", "{0}, {0,1}"),
        ("eagle_choices", "[[0], [0, 1]]", "{0}, {0,1}"),
        ("gpu_device_ids", ["0", "1"], "0,1"),
        ("gpu_device_ids", [[0, 1], [2, 3]], "0,1;2,3"),
        ("gpu_device_ids", "0,1;2,3", "0,1;2,3"),
        ("max_attention_window_size", 4096, "4096"),
        ("decoding_mode", "Medusa", "medusa"),
    ],
)
def test_a_list_is_written_as_the_backend_reads_it(key, given, written):
    assert read_args({key: given}) == {key: written}


@pytest.mark.parametrize(
    "given",
    [{"decoding_mode": "meduza"}, {"medusa_choices": [["a"]]}, {"max_attention_window_size": "4k"}],
)
def test_a_value_that_the_backend_would_ignore_is_refused(given):
    with pytest.raises(errors.UnexpectedEngineArg):
        read_args(given)
