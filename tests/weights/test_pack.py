import hashlib
import json
import os
import re
import shutil
import tarfile

import pytest

from cog_llm import LLM, errors
from cog_llm.weights.manifest import verify_manifest
from cog_llm.weights.model import Kind
from tests.support.cog_client import CogClient
from tests.support.file_server import FileServer
from tests.support.gpu_machine import write_engine, write_program
from tests.support.in_process import call_cli, resolve
from tests.support.processes import Server, assert_refused, run_cli


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COG_LLM_CACHE_DIR", str(tmp_path / "cache"))


def pack(*arguments):
    result = call_cli("pack", *arguments)
    assert result.returncode == 0, result.stderr
    return re.search(r"^sha256: (\w{64})$", result.stdout, re.MULTILINE)[1]


@pytest.mark.slow
async def test_from_a_packed_url_to_a_prediction(tiny_model, tmp_path):
    export = shutil.copytree(resolve(tiny_model).folder, tmp_path / "export")
    (export / "padding").write_bytes(bytes(6_000_000))  # so that progress is worth showing
    checksum = re.search(r"sha256: (\w{64})\n", run_cli("pack", export, "-o", "m.tar").stdout)[1]
    data = (tmp_path / "m.tar").read_bytes()
    assert hashlib.sha256(data).hexdigest() == checksum
    async with LLM(tiny_model) as llm:
        expected = (await llm.generate("red", temperature=0, max_tokens=8)).text
    with FileServer({"/m.tar": data}) as files:
        files.cut_once_at = len(data) // 2
        url = f"{files.url}/m.tar?Signature=SECRET#sha256={checksum}"
        with Server("--api", "cog", "--log-level", "debug", env={"COG_WEIGHTS": url}) as server:
            text = await CogClient(server.url).text(prompt="red", temperature=0, max_tokens=8)
            assert text == expected != ""
            assert "interrupted" in server.log
            assert "(100%)" in server.log
            assert "SECRET" not in server.log
        files.requests.clear()
        assert (await LLM(url).weights()).packed
        assert files.requests == []


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "tar.xz", "tar.zst"])
def test_the_same_files_pack_to_the_same_bytes_and_load(tiny_model, suffix):
    resolve(tiny_model)
    assert pack(tiny_model, "-o", f"a.{suffix}") == pack(tiny_model, "-o", f"b.{suffix}")
    model = resolve(f"a.{suffix}")
    assert (model.packed, model.kind) == (True, Kind.OPENVINO)


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "packed_for"), [("auto", "vllm"), ("openvino", "openvino")])
def test_a_gpu_machine_packs_for_the_cpu_when_it_is_told_to(
    tiny_model, tmp_path, monkeypatch, engine, packed_for
):
    write_program(tmp_path / "bin" / "nvidia-smi", "#!/bin/sh\necho 'GPU 0: A'")
    write_program(tmp_path / "bin" / "vllm", "#!/bin/sh")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    pack(tiny_model, "--engine", engine, "-o", "a.tar")
    with tarfile.open("a.tar") as archive:
        assert json.load(archive.extractfile("cog-llm.json"))["engine"] == packed_for


def test_an_existing_file_is_replaced_only_on_request(tmp_path):
    engine = write_engine(tmp_path / "engine")
    (engine / "lora").mkdir()
    (engine / "lora" / "a.bin").write_text("x")
    (engine / ".env").write_text("HF_TOKEN=secret")
    (tmp_path / "a.tar").write_text("precious")
    assert_refused(call_cli("pack", engine, "-o", "a.tar"), "E1100")
    assert_refused(call_cli("pack", engine, "-o", "a.zip"), "E1100")
    assert (tmp_path / "a.tar").read_text() == "precious"
    pack(engine, "-o", "a.tar", "--force")
    with tarfile.open("a.tar") as archive:
        manifest = json.load(archive.extractfile("cog-llm.json"))
    assert (manifest["format"], manifest["engine"]) == (1, "tensorrt-llm")
    assert manifest["files"]["rank0.engine"] == len(b"engine")
    assert manifest["files"].keys() & {"lora/a.bin", ".env"} == {"lora/a.bin"}


def test_the_weights_come_last_and_progress_ends_at_their_size(tmp_path):
    engine = write_engine(tmp_path / "engine")
    (engine / "a.safetensors").write_bytes(bytes(10))
    (engine / "tokenizer.model").write_bytes(bytes(6_000_000))
    (engine / "openvino_detokenizer.bin").write_bytes(bytes(10))
    result = call_cli("pack", engine, "-o", "a.tar")
    assert re.findall(r"Packing: .* (\(.*\))", result.stderr)[-1] == "(100%)"
    with tarfile.open("a.tar") as archive:
        names = archive.getnames()
        assert names == ["cog-llm.json", *json.load(archive.extractfile("cog-llm.json"))["files"]]
    assert names[-2:] == ["a.safetensors", "rank0.engine"]


def test_an_engine_without_a_tokenizer_is_not_packed(tmp_path):
    (write_engine(tmp_path / "engine") / "tokenizer.json").unlink()
    assert_refused(call_cli("pack", "engine", "-o", "a.tar"), "E1305")
    assert not list(tmp_path.glob("*a.tar*"))


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"format": 2}, "E1303.*Upgrade"),
        ({"format": 1, "files": {"gone.bin": 1}}, "E1304.*gone.bin"),
        ({"format": 1, "files": {"here.bin": 9}}, "E1304.*here.bin"),
        ({}, "E1304.*not a manifest"),
    ],
)
def test_a_folder_that_does_not_match_its_manifest_is_refused(tmp_path, manifest, message):
    (tmp_path / "here.bin").write_text("x")
    (tmp_path / "cog-llm.json").write_text(json.dumps(manifest))
    with pytest.raises(errors.UserError, match=message):
        verify_manifest(tmp_path)
