"""The engine starts while the weights download, and serves only what an ordinary start would."""

import asyncio
import contextlib
import hashlib
import json
import os
import re
import tempfile
from pathlib import Path

import httpx
import pytest
from safetensors.numpy import load_file

from cog_llm import LLM, create_app, errors
from cog_llm.config import load_settings
from cog_llm.engines.servers.vllm import VllmEngine
from cog_llm.system.process.run_folder import PREFIX
from cog_llm.weights.model import Kind, Model
from cog_llm.weights.pack import pack
from tests.support import SMOLLM2
from tests.support.file_server import FileServer
from tests.support.hub import publish
from tests.support.in_process import call_cli, resolve
from tests.support.processes import (
    STUB,
    assert_refused,
    descendants,
    engine_process,
    eventually,
    run_cli,
)
from tests.support.tiny_tokenizer import write_model
from tests.weights.test_tarballs import tarball

WEIGHTS = "model.safetensors"
GREEDY = {"temperature": 0, "max_tokens": 8, "min_tokens": 8}
ANEW = "could not start beside the download"


@pytest.fixture
def server(monkeypatch, tmp_path_factory):
    """Serves weights, and has the run folders made where a test can see them."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path_factory.mktemp("run")))
    with FileServer() as running:
        yield running


def run_folders():
    return list(Path(tempfile.gettempdir()).glob(f"{PREFIX}*"))


def serve_held(server, data, checksum=None):
    """Serve a tarball whose last bytes wait for `server.release`, and return its pinned URL."""
    server.files["/w.tar"] = data
    server.ranges = False  # a part is unpacked only once it is whole, and this is all one part
    server.hold_from = len(data) - 12_000
    return f"{server.url}/w.tar#sha256={checksum or hashlib.sha256(data).hexdigest()}"


def checkpoint_tarball(folder, after_weights=None):
    small = {p.name: p.read_bytes() for p in folder.iterdir() if p.name != WEIGHTS}
    return tarball(small | {WEIGHTS: (folder / WEIGHTS).read_bytes()} | (after_weights or {}))


def checkpoint(folder, **config):
    return write_model(folder, **{"dtype": "float32"} | config)


@contextlib.asynccontextmanager
async def starting(llm):
    task = asyncio.create_task(llm.start())
    try:
        yield task
    finally:
        await llm.close()
        await asyncio.gather(task, return_exceptions=True)


async def health(llm):
    transport = httpx.ASGITransport(create_app(llm))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
        return await http.get("/health")


def waiting_stubs(others):
    """The stubs that run a model, less the one that Triton runs on trial."""
    found = []
    for stub in descendants(os.getpid(), STUB):
        with contextlib.suppress(Exception):
            found += [stub] if stub not in others and len(stub.cmdline()) > 1 else []
    return found


@pytest.mark.slow
@pytest.mark.parametrize("is_converted", [True, False], ids=["packed", "checkpoint"])
async def test_triton_comes_up_during_the_download(server, tiny_model, caplog, is_converted):
    data = checkpoint_tarball(tiny_model)
    if is_converted:
        pack(resolve(tiny_model), Path("w.tar"))
        data = Path("w.tar").read_bytes()
    others = descendants(os.getpid(), STUB)
    llm = LLM(serve_held(server, data), cache_dir="cold")
    async with starting(llm) as start:
        (stub,) = await eventually(lambda: waiting_stubs(others))
        await eventually(lambda: "Tokenizer ready" in caplog.text)
        loading = await health(llm)
        assert (loading.status_code, loading.json()["status"]) == (503, "loading")
        assert loading.json()["phase"] == "downloading the weights, and starting openvino"
        with pytest.raises(errors.EngineStopped):
            await llm.generate("Hi")
        server.release.set()
        await start
        assert engine_process(llm, STUB) == stub
        assert caplog.text.count("Tokenizer ready") == 1
        assert re.search(
            r"Timeline.*#[#.]*  downloading the weights.*tokenizer.*warming", caplog.text, re.S
        )
        assert (await health(llm)).json() == {"status": "ok"}
        early = await llm.generate("Hi", **GREEDY)
        stub.kill()  # the restart is an ordinary start, and waits for nothing
        await eventually(lambda: llm.status.restarts)
        assert (await llm.generate("Hi", **GREEDY)).text == early.text
    assert not run_folders()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["checksum", "closed"])
async def test_a_download_that_fails_stops_the_engine_and_is_the_error(server, tiny_model, ending):
    others = descendants(os.getpid())
    llm = LLM(serve_held(server, checkpoint_tarball(tiny_model), "0" * 64), cache_dir="cold")
    async with starting(llm) as start:
        await eventually(lambda: waiting_stubs(others))
        if ending == "closed":
            await llm.close()
        server.release.set()
        with pytest.raises(errors.EngineStopped if ending == "closed" else errors.ChecksumMismatch):
            await start
    assert set(descendants(os.getpid())) <= set(others)
    assert not run_folders()
    assert llm.loading_phase is None


async def start_vllm(server, stand_ins, model, *, starts_early=True, **settings):
    """Return the flags of the vLLM that serves in the end."""
    llm = LLM(model, cache_dir="cold", **stand_ins.settings("vllm"), **settings)
    async with starting(llm) as start:
        if starts_early:
            await eventually((stand_ins.folder / "loading").exists)
        server.release.set()
        await start
        assert (await llm.generate("Hi", **GREEDY)).output_token_count == 8
        started = stand_ins.started_with()
        assert started["weights"] == str((await llm.weights()).folder.resolve())
    assert (stand_ins.folder / "loading").exists() == starts_early
    assert not run_folders()
    return started


@pytest.mark.slow
async def test_vllm_waits_in_its_loader(server, stand_ins, tmp_path):
    url = serve_held(server, checkpoint_tarball(checkpoint(tmp_path / "model")))
    started = await start_vllm(server, stand_ins, url)
    assert started["load_format"] == "cog_llm_waiting"


@pytest.mark.slow
async def test_vllm_waits_for_the_hub_too(server, stand_ins, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.delenv("HF_HUB_CACHE")
    folder = checkpoint(tmp_path / "model")
    (folder / "trainer_state.json").write_text("{}")
    publish(server, folder)
    server.hold_from = 0
    server.held_path = WEIGHTS
    assert (await start_vllm(server, stand_ins, "org/name"))["load_format"]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["a late file", "a head of its own", "no plugins"])
async def test_a_vllm_that_the_preview_misled_or_that_failed_on_it_starts_anew(
    server, stand_ins, tmp_path, monkeypatch, caplog, case
):
    folder = checkpoint(tmp_path / "model", tie_word_embeddings=case == "a head of its own")
    assert "lm_head.weight" in load_file(folder / WEIGHTS)
    late = {"generation_config.json": b'{"top_k": 7}'} if case == "a late file" else {}
    (folder / "generation_config.json").unlink(missing_ok=True)
    if case == "no plugins":
        monkeypatch.setenv("VLLM_PLUGINS", "")
    url = serve_held(server, checkpoint_tarball(folder, late))
    assert (await start_vllm(server, stand_ins, url))["load_format"] is None
    assert ANEW in caplog.text


@pytest.mark.slow
async def test_a_template_that_comes_after_the_weights_is_the_one_that_serves(
    server, stand_ins, tmp_path, caplog
):
    folder = checkpoint(tmp_path / "model")
    late = {"chat_template.jinja": b"late {{ messages[0].content }}"}
    url = serve_held(server, checkpoint_tarball(folder, late))
    llm = LLM(url, cache_dir="cold", **stand_ins.settings("lmdeploy"))
    async with starting(llm) as start:
        await eventually(lambda: "Tokenizer ready" in caplog.text)
        server.release.set()
        await start
        assert (await llm.render("Hi")).text == "late Hi"


@pytest.mark.parametrize(
    ("config", "settings", "is_safe"),
    [
        ({}, {}, True),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, True),
        ({"quantization_config": {"quant_method": "gptq"}}, {}, False),
        ({"dtype": None}, {}, False),
        ({}, {"engine_args": {"trust_remote_code": False}}, True),
        ({}, {"engine_args": {"trust_remote_code": True}}, False),
        ({}, {"engine_args": {"trust-remote": True}}, False),
        ({}, {"engine_args": {"load_format": "runai_streamer"}}, False),
        ({}, {"engine_args": {"quantization": "awq"}}, False),
        ({}, {"tokenizer": "other/one"}, False),
    ],
    ids=str,
)
def test_vllm_starts_early_only_where_it_needs_no_weights_and_runs_no_code(
    stand_ins, tmp_path, config, settings, is_safe
):
    folder = checkpoint(tmp_path / "model", **config)
    preview = Model("m", Kind.CHECKPOINT, folder, folder, is_preview=True)
    given = load_settings(stand_ins.settings("vllm") | settings)
    assert (VllmEngine.for_preview(preview, given) is not None) == is_safe


async def test_a_preview_that_points_outside_starts_nothing(server, stand_ins, tmp_path):
    folder = checkpoint(tmp_path / "model", attn_implementation="someone/kernel")
    llm = LLM(serve_held(server, checkpoint_tarball(folder)), **stand_ins.settings("vllm"))
    async with starting(llm) as start:
        await eventually(lambda: any((path / "preview").exists() for path in run_folders()))
        server.release.set()
        with pytest.raises(errors.UnsupportedModel):
            await start
    assert not (stand_ins.folder / "loading").exists()


@pytest.mark.slow
async def test_fine_tunes_give_vllm_the_same_key_for_its_compile_cache(
    stand_ins, tmp_path, monkeypatch
):
    """It hashes its model's path and config, and version 0.26 its key too."""
    monkeypatch.setenv("VLLM_API_KEY", "inherited")
    seen = []
    for name, config in [("a", {}), ("b", {"use_cache": False, "cog_llm_merged_adapters": ["x"]})]:
        folder = checkpoint(tmp_path / name, **config)
        async with LLM(folder, **stand_ins.settings("vllm")):
            started = stand_ins.started_with()
        stated = json.loads((folder / "config.json").read_text())
        stated |= json.loads(started["hf_overrides"])
        assert started["weights"] == str(folder)
        assert "VLLM_API_KEY" not in started["env"]
        seen.append((started["model"], stated, started["env"]["VLLM_CACHE_ROOT"]))
    assert seen[0] == seen[1]


@pytest.mark.slow
async def test_warm_fills_the_projects_compile_cache(stand_ins, tiny_model):
    flags = ["--model", tiny_model, "--engine", "vllm", "--engine-executable", stand_ins.folder]
    refused = await asyncio.to_thread(run_cli, "warm", *flags)
    assert_refused(refused, "Add `compile_cache: compile-cache`")
    Path("config.yaml").write_text("compile_cache: compile-cache")
    result = await asyncio.to_thread(run_cli, "warm", *flags)
    assert "Build the image again" in result.stdout, result.stderr
    assert Path("compile-cache/vllm/torch_compile_cache/graph").exists()


def test_warm_has_nothing_to_do_for_the_cpu_engine(tiny_model):
    result = call_cli("warm", "--model", tiny_model, "--engine=openvino", "--compile-cache=c")
    assert_refused(result, "nothing to warm")


async def test_no_tarball_brings_a_compile_cache(stand_ins, tmp_path):
    folder = checkpoint(tmp_path / "model")
    manifest = {"format": 1, "files": {}, "settings": {"compile_cache": "."}}
    (folder / "cog-llm.json").write_text(json.dumps(manifest))
    with pytest.raises(errors.CorruptWeights, match="compile_cache"):
        await LLM(folder, **stand_ins.settings("vllm")).start()


if REAL_VLLM := os.environ.get("COG_LLM_TEST_VLLM"):

    async def test_the_real_vllm_gives_the_text_of_an_ordinary_start(server, caplog):
        settings = {"engine": "vllm", "engine_executable": REAL_VLLM, "cache_dir": "cold"}
        settings["engine_args"] = os.environ.get("COG_LLM_TEST_VLLM_ARGS", "{}")
        pack(resolve(SMOLLM2, **settings | {"cache_dir": "packing"}), Path("w.tar"))
        llm = LLM(serve_held(server, Path("w.tar").read_bytes()), **settings)
        async with starting(llm) as start:
            await eventually(lambda: descendants(os.getpid(), "VLLM::EngineCore"), 300)
            await asyncio.sleep(20)  # for it to reach its loader
            server.release.set()
            await start
            early = await llm.generate("Why is the sky blue?", temperature=0, max_tokens=40)
        assert ANEW not in caplog.text
        async with llm:
            usual = await llm.generate("Why is the sky blue?", temperature=0, max_tokens=40)
        assert early.text == usual.text
