"""`init` and `doctor` check a model from its small files, on a machine without its engine."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest

from cog_llm.system.net import free_port
from cog_llm.weights.pack import pack
from tests.support.file_server import FileServer
from tests.support.gguf_files import write_gguf
from tests.support.gpu_machine import write_engine
from tests.support.hub import publish
from tests.support.in_process import call_cli, resolve
from tests.support.processes import assert_refused
from tests.support.tiny_adapters import write_adapter
from tests.support.tiny_tokenizer import write_model
from tests.weights.test_tarballs import tarball

LARGE = 30_000_000


@pytest.fixture(scope="module")
def large(tiny_model, tmp_path_factory):
    """A model whose weights would be noticed if they were downloaded."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("large") / "model")
    (folder / "model.safetensors").write_bytes(random.Random(0).randbytes(LARGE))
    return folder


def init(*words):
    result = call_cli("init", "p", *words)
    assert result.returncode == 0, result.stderr
    return result.stdout


def files_of(folder):
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def served_in_all(server, monkeypatch):
    """Count the bytes that a client really takes, which one that hangs up does not."""
    taken = [0]

    def write(handler, data):
        for start in range(0, len(data), 1 << 16):
            taken[0] += handler.wfile.write(data[start : start + (1 << 16)])

    monkeypatch.setattr(server, "_write", write)
    return taken


@pytest.mark.parametrize(
    ("name", "ranges"), [("any order", True), ("m.tar", False), ("m.tar.zst", True)]
)
def test_a_tarball_is_sized_without_its_weights(large, monkeypatch, name, ranges):
    if name == "any order":
        data = tarball(files_of(large), prefix="top/")
    else:
        pack(resolve(large, engine="vllm"), Path(name))
        data = Path(name).read_bytes()
    with FileServer({"/w": data}) as server:
        server.ranges = ranges
        taken = served_in_all(server, monkeypatch)
        report = init("--engine", "vllm", "--model", f"{server.url}/w")
    assert "30.0 MB of weights" in report
    assert "gpu-t4" in report
    assert taken[0] < LARGE * 0.8  # a socket's buffers take some


def test_what_cannot_be_read_is_said_to_be_unchecked(large, monkeypatch):
    with FileServer({"/w.tgz": tarball(files_of(large), "gz")}) as server:
        report = init("--engine", "vllm", "--model", f"{server.url}/w.tgz")
        assert re.search("not checked +the model, since its tarball can only be read in", report)
        assert_refused(call_cli("init", "q", "--model", f"{server.url}/misspelt.tar"), "HTTP 404")
    closed = f"http://127.0.0.1:{free_port()}"
    monkeypatch.setenv("HF_ENDPOINT", closed)
    for model in (f"{closed}/w.tar", "org/name"):
        shutil.rmtree("p")
        assert re.search("not checked +the model. Cannot download", init("--model", model))
        report = call_cli("doctor", "--model", model).stdout
        assert re.search("not checked +the model. Cannot download", report)


def test_a_hub_model_is_checked_and_sized_without_its_weights(hub, large):
    publish(hub, large)
    hub.files["/api/models/org/nmae"] = (404, {"X-Error-Code": "RepoNotFound"}, b"{}")
    assert_refused(call_cli("init", "p", "--model", "org/nmae"), "Check the spelling")
    assert not Path("p").exists()
    assert "30.0 MB of weights" in init("--model", "org/name", "--engine", "vllm", "--cache-dir=c")
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


@pytest.mark.parametrize("about", [{"gated": "manual"}, {"private": True}])
@pytest.mark.parametrize("is_base", [False, True])
def test_a_gated_model_gets_the_ways_that_work(hub, tiny_model, tmp_path, about, is_base):
    publish(hub, tiny_model, **about)
    model = write_adapter(tmp_path / "lora", base="org/name") if is_base else "org/name"
    flags = ["--model", model, "--engine", "vllm", "--cache-dir", tmp_path / "cache"]
    refused = call_cli("init", "p", *flags)
    assert_refused(refused, "E1302")
    assert re.search("org/name is gated.*--bake.*pack.*`train`", refused.stderr)
    assert not Path("p").exists()
    assert "wrote  p/weights" in init(*flags, "--bake")


@pytest.mark.parametrize(
    ("engine", "config", "message"),
    [
        ("openvino", {"model_type": "mixtral"}, "its architecture is 'mixtral'"),
        ("openvino", {"quantization_config": {"quant_method": "awq"}}, "quantised .AWQ"),
        ("vllm", {"architectures": ["BertModel"]}, "for embedding or classifying"),
        ("vllm", {"is_encoder_decoder": True}, "encoder-decoder"),
        ("vllm", {"quantization": {"bits": 4}}, "quantised for MLX"),
        ("lmdeploy", {"model_type": "mine", "auto_map": {"a": "b.C"}}, "trust_remote_code"),
        ("llama.cpp", {}, "Set `model` to a GGUF file"),
        ("tensorrt-llm", {}, "Build an engine"),
    ],
    ids=str,
)
def test_a_model_that_the_engine_cannot_run_is_refused(tmp_path, engine, config, message):
    result = call_cli(
        "init", "p", "--engine", engine, "--model", write_model(tmp_path / "m", **config)
    )
    assert_refused(result, "E1303")
    assert re.search(message, result.stderr)
    assert not Path("p").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_model_that_lacks_a_file_is_refused(tmp_path, name):
    (write_model(tmp_path / "m") / name).unlink()
    assert_refused(call_cli("init", "p", "--engine", "vllm", "--model", "./m"), "E130")


@pytest.mark.parametrize(
    "config", [{"architectures": ["BertModel"]}, {"vision_config": {}}], ids=["embedding", "vision"]
)
def test_no_export_is_advised_for_a_model_that_it_would_fail_on(tmp_path, config):
    folder = write_model(tmp_path / "m", model_type="other", **config)
    result = call_cli("pack", folder, "-o", "m.tar")
    assert_refused(result, "E1303")
    assert "optimum" not in result.stderr


def test_doctor_checks_a_gpu_project_from_a_laptop(tiny_model, monkeypatch):
    pack(resolve(tiny_model), Path("cpu.tar"))
    pack(resolve(tiny_model, engine="vllm"), Path("gpu.tar"))
    with FileServer({f"/{n}": Path(n).read_bytes() for n in ("cpu.tar", "gpu.tar")}) as server:
        init("--engine", "vllm", "--model", f"{server.url}/gpu.tar")
        monkeypatch.chdir("p")
        right = call_cli("doctor")
        wrong = call_cli("doctor", "--model", f"{server.url}/cpu.tar")
    assert right.returncode == 0
    assert re.search("hardware +gpu-t4.*not checked +whether the image's vllm", right.stdout, re.S)
    assert wrong.returncode == 1
    assert "an OpenVINO export, which the vllm engine cannot load" in wrong.stdout


@pytest.mark.parametrize("place", ["folder", "url", "tarball", "hub"])
def test_weights_that_only_their_files_show_to_be_gguf_get_llama_cpps_image(
    hub, tiny_model, tmp_path, place
):
    file = write_gguf(tiny_model, tmp_path / "m" / "x.gguf")
    data = file.read_bytes() + bytes(LARGE)
    file.write_bytes(data)
    publish(hub, file.parent)
    hub.files |= {"/download": data, "/w.tar": tarball({"x.gguf": data})}
    models = {"folder": file.parent, "url": f"{hub.url}/download", "tarball": f"{hub.url}/w.tar"}
    report = init("--model", models.get(place, "org/name"), "--cache-dir", tmp_path / "cache")
    assert re.search(r"30\.\d MB of weights.*hardware +cpu-small", report, re.S)
    assert "ENGINE=llama.cpp" in Path("p/Dockerfile").read_text()
    assert "\nengine: llama.cpp\n" in Path("p/config.yaml").read_text()
    assert not list(tmp_path.glob("cache/**/*.gguf"))


def test_a_tensorrt_engine_gets_its_image(tmp_path):
    folder = write_engine(tmp_path / "m")
    config = json.loads((folder / "config.json").read_text())
    config["pretrained_config"] |= {
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "head_size": 8,
    }
    (folder / "config.json").write_text(json.dumps(config))
    assert "65.5 kB for a request of 256 tokens" in init("--model", folder)
    assert "ENGINE=tensorrt-llm" in Path("p/Dockerfile").read_text()


def test_a_bucket_is_read_and_its_lack_of_credentials_on_replicate_is_named(s3, large):
    pack(resolve(large, engine="vllm"), "s3://private/survey.tar")
    result = call_cli("init", "p", "--engine", "vllm", "--model", "s3://private/survey.tar")
    assert "30.0 MB of weights" in result.stdout
    assert "The image has no credentials" in result.stderr
