import hashlib
import json
import re
import tarfile

import pytest

from cog_llm import errors
from cog_llm.config import load_settings
from cog_llm.loading.prepare import prepare_model
from cog_llm.weights.manifest import verify_manifest
from cog_llm.weights.model import Kind
from tests import reference
from tests.support import SMOLLM2
from tests.support.cog_client import CogClient
from tests.support.file_server import FileServer
from tests.support.gpu_machine import write_engine
from tests.support.processes import Server, assert_refused, run_cli

FRANCE = reference.load("smollm2.json")["What is the capital of France?"]


def pack(*arguments):
    result = run_cli("pack", *arguments)
    assert result.returncode == 0, result.stderr
    return re.search(r"^sha256: (\w{64})$", result.stdout, re.MULTILINE)[1]


async def test_from_the_hub_to_a_url_to_a_prediction(tmp_path):
    checksum = pack(SMOLLM2, "-o", "model.tar")
    data = (tmp_path / "model.tar").read_bytes()
    assert hashlib.sha256(data).hexdigest() == checksum
    with FileServer({"/model.tar": data}) as files:
        files.cut_once_at = len(data) // 2
        env = {"COG_WEIGHTS": f"{files.url}/model.tar?Signature=SECRET#sha256={checksum}"}
        env |= {"COG_LLM_CACHE_DIR": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
        with Server("--api", "cog", "--log-level", "debug", env=env) as server:
            text = await CogClient(server.url).text(prompt=FRANCE["prompt"], temperature=0)
            assert "interrupted" in server.log
            assert "(100%)" in server.log
            assert "SECRET" not in server.log
        assert text == FRANCE["text"]
        files.requests.clear()
        again = run_cli("predict", FRANCE["prompt"], "-i", "temperature=0", env=env)
        assert (again.stdout, files.requests) == (FRANCE["text"] + "\n", [])


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "tar.xz", "tar.zst"])
async def test_the_same_files_pack_to_the_same_bytes_and_load(tiny_model, suffix):
    assert pack(tiny_model, "-o", f"a.{suffix}") == pack(tiny_model, "-o", f"b.{suffix}")
    model = await prepare_model(load_settings({"model": f"a.{suffix}"}))
    assert (model.packed, model.kind) == (True, Kind.OPENVINO)


def test_an_existing_file_is_replaced_only_on_request(tmp_path):
    engine = write_engine(tmp_path / "engine")
    (engine / "lora").mkdir()
    (engine / "lora" / "a.bin").write_text("x")
    (engine / ".env").write_text("HF_TOKEN=secret")
    (tmp_path / "a.tar").write_text("precious")
    assert_refused(run_cli("pack", engine, "-o", "a.tar"), "E1100")
    assert_refused(run_cli("pack", engine, "-o", "a.zip"), "E1100")
    assert (tmp_path / "a.tar").read_text() == "precious"
    pack(engine, "-o", "a.tar", "--force")
    with tarfile.open("a.tar") as archive:
        manifest = json.load(archive.extractfile("cog-llm.json"))
    assert (manifest["format"], manifest["engine"]) == (1, "tensorrt-llm")
    assert manifest["files"]["rank0.engine"] == len(b"engine")
    assert manifest["files"].keys() & {"lora/a.bin", ".env"} == {"lora/a.bin"}


def test_an_engine_without_a_tokenizer_is_not_packed(tmp_path):
    (write_engine(tmp_path / "engine") / "tokenizer.json").unlink()
    assert_refused(run_cli("pack", "engine", "-o", "a.tar"), "E1305")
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
