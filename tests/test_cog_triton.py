"""What a cog-triton deployment or fork relies on."""

import os
import random
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import predict
import sse
import triton_config_generator
import utils
from cog_llm import errors
from cog_llm.config import load_settings
from cog_llm.errors import GenericError
from cog_llm.loading.engine_choice import with_model

from .support import ROOT
from .support.file_server import FileServer
from .weights.test_tarballs import FILES, tarball

SERVER = """\
preprocessing:
  args:
    tokenizer_dir: /src/triton_model_repo/tensorrt_llm/1/
    tokenizer_type: llama
    tokenizer_type: auto
tensorrt_llm:
  args:
    engine_dir: /weights/triton
    triton_max_batch_size: 32
    decoupled_mode: True
    kv_cache_free_gpu_mem_fraction: 0.9
ensemble:
  args:
    triton_max_batch_size: 32
"""
NESTED = "build:\n  version: abc\ninstantiate:\n  staging_dest: x\n  server:\n" + "".join(
    f"    {line}\n" for line in SERVER.splitlines()
)


def settings_of(text, **environ):
    Path("config.yaml").write_text(text)
    return load_settings(environ=environ)


@pytest.mark.parametrize("text", [SERVER, NESTED], ids=["flat", "nested"])
def test_both_forms_of_its_config_work_and_spent_keys_are_reported_once(text, caplog):
    settings_of(text)
    settings = settings_of(text, COG_WEIGHTS="https://example.com/engine.tar")
    assert (settings.model, settings.tokenizer) == ("https://example.com/engine.tar", None)
    assert settings.cog_triton_style
    expected = {"triton_max_batch_size": "32", "kv_cache_free_gpu_mem_fraction": "0.9"}
    assert settings.engine_args == expected
    assert caplog.text.count("ensemble.triton_max_batch_size") == 1


def test_its_config_without_weights_does_not_get_the_default_model():
    with pytest.raises(GenericError, match="No weights"):
        with_model(settings_of(SERVER))


def test_other_folders_and_the_deployments_prompting_are_honoured():
    text = NESTED.replace("/weights/triton", "/engines/a").replace("/src/triton_m", "/own/triton_m")
    settings = settings_of(text + "  prompt_template: <s>[INST] {prompt} [/INST]\n")
    assert settings.model == "/engines/a"
    assert settings.tokenizer.startswith("/own/")
    assert settings.prompt_template == "<s>[INST] {prompt} [/INST]"


def test_its_variables_work(tmp_path):
    (tmp_path / "other.yaml").write_text(SERVER)
    environ = {"SYSTEM_PROMPT": "S", "PROMPT_TEMPLATE": "T {prompt}", "STOP_SEQUENCES": "a,b"}
    environ |= {"END_ID": "7", "PAD_ID": "8", "MAX_SEQUENCE_LENGTH": "99", "WORLD_SIZE": "2"}
    environ |= {"LOG_PERFORMANCE_METRICS": "0", "TRITONSERVER_BACKEND_DIR": "/b"}
    s = load_settings(environ=environ | {"COG_TRITON_CONFIG": "other.yaml", "ENGINE_DIR": "/e"})
    assert (s.system_prompt, s.prompt_template, s.stop_sequences) == ("S", "T {prompt}", ("a", "b"))
    assert (s.end_ids, s.pad_id, s.context_length, s.world_size) == ((7,), 8, 99, 2)
    assert (s.log_performance_metrics, s.triton_backend_dir, s.model) == (True, Path("/b"), "/e")
    assert s.cog_triton_style


def test_an_engine_in_its_old_place_is_found(tmp_path):
    folder = tmp_path / "triton_model_repo/tensorrt_llm/1"
    folder.mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    assert load_settings(environ={}).model == str(folder)


def test_predict_exports_its_names():
    assert (
        predict.format_prompt(prompt="a", prompt_template="<{prompt}>", system_prompt=None) == "<a>"
    )
    with pytest.raises(predict.UserError, match=r"^E1003 BadPromptTemplate: "):
        predict.format_prompt("a", "b", "")
    assert str(predict.TritonError("E2999 Mine: text")) == "E2999 Mine: text"


def test_the_stop_handler():
    handler = utils.StreamingTokenStopSequenceHandler(stop_sequences=["<end>"])
    assert [handler(piece) for piece in ("a", "<", "en", "x <")] == ["a", None, None, "<enx "]
    assert (handler.finalize(), handler.finalize()) == ("<", None)
    assert [handler(piece) for piece in ("b<e", "nd>", "c")] == ["b", None, None]
    assert handler.stop_sequence_fulfilled
    assert utils.StreamingTokenStopSequenceHandler()("x") == "x"


async def test_receive_sse_under_any_chunking():
    data = "event: a\r\nid: 1\r\nretry: 5\r\n"
    data += 'data: {"x":\r\ndata:"é\u2028"}\r\n\r\n: note\n\ndata: 2\r\r'
    body = data.encode()
    rng = random.Random(9)

    async def pieces():
        start = 0
        while start < len(body):
            end = start + rng.randint(1, 9)
            yield body[start:end]
            start = end

    for _ in range(200):
        events = [event async for event in sse.receive_sse(httpx.Response(200, content=pieces()))]
        seen = [(event.event, event.json(), event.id, event.retry) for event in events]
        assert seen == [("a", {"x": "é\u2028"}, "1", 5), ("message", 2, "1", None)]


def test_the_tarball_helper_downloads_once_and_follows_the_url(tmp_path):
    dest = str(tmp_path / "repo" / "1")
    with FileServer({"/a.tar": tarball(), "/b.tar": tarball({"config.json": b"[]"})}) as files:
        assert utils.maybe_download_tarball_with_pget(url=f"{files.url}/a.tar", dest=dest) == dest
        files.sent = 0
        utils.maybe_download_tarball_with_pget(f"{files.url}/a.tar", dest)
        assert (Path(dest, "big.bin").read_bytes(), files.sent) == (FILES["big.bin"], 0)
        utils.maybe_download_tarball_with_pget(f"{files.url}/b.tar", dest)
    assert Path(dest, "config.json").read_text() == "[]"


def test_the_generator_fills_a_forks_own_template(tmp_path):
    (tmp_path / "config.yaml").write_text(SERVER)
    (tmp_path / "own").write_text("${triton_max_batch_size} ${decoupled_mode} ${other}")
    config = triton_config_generator.load_yaml_config("config.yaml")
    assert config["ensemble"] == {"args": {"triton_max_batch_size": 32}}
    config["tensorrt_llm"] |= {"template": "own", "output": "out/config.pbtxt"}
    triton_config_generator.generate_configs(config)
    assert (tmp_path / "out/config.pbtxt").read_text() == "32 True ${other}"


@pytest.mark.parametrize("text", [SERVER, NESTED], ids=["flat", "nested"])
def test_the_generators_command_line(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    subprocess.run([sys.executable, ROOT / "triton_config_generator.py", "a.yaml"], check=True)
    assert os.listdir("triton_model_repo") == ["tensorrt_llm"]  # noqa: PTH208
    written = Path("triton_model_repo/tensorrt_llm/config.pbtxt").read_text()
    assert "max_batch_size: 32" in written
    assert '"gpt_model_path" value { string_value: "/weights/triton" }' in written
    assert "${" not in written


def test_the_tarball_helper_does_not_pass_other_files_off_as_the_weights(tmp_path):
    dest = tmp_path / "dest"
    dest.mkdir()
    for name, content in FILES.items():
        (dest / name).write_bytes(content)
    with FileServer({"/a.tar": tarball(), "/b.tar": tarball({"config.json": b"[]"})}) as files:
        utils.maybe_download_tarball_with_pget(f"{files.url}/a.tar", str(dest))
        with pytest.raises(errors.InvalidConfig, match="has other files"):
            utils.maybe_download_tarball_with_pget(f"{files.url}/b.tar", str(dest))
    assert (dest / "config.json").read_bytes() == FILES["config.json"]
