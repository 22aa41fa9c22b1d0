import codecs
import re
from pathlib import Path

import pytest

from cog_llm import errors
from cog_llm.config import DEFAULT_MODEL, load_settings
from cog_llm.errors import GenericError, InvalidConfig
from cog_llm.loading.engine_choice import with_model

from .support import ROOT

CONFIG = """\
model: org/name
system_prompt: Répondez “brièvement”
prompt_template: |
  Q: {prompt}
  A:
defaults:
  temperature: 0.2
"""


def load(text=None, environ=None, weights=None, **arguments):
    if text is not None:
        Path("config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_settings(arguments, environ=environ or {}, weights=weights)


def test_a_flag_beats_a_variable_which_beats_the_file():
    both = {"COG_LLM_MODEL": "a/variable", "COG_WEIGHTS": "a/weights"}
    assert with_model(load()).model == DEFAULT_MODEL
    assert load("model: a/file").model == "a/file"
    assert load(environ={"COG_WEIGHTS": "a/weights"}).model == "a/weights"
    assert load(weights="a/given").model == "a/given"
    assert load(environ=both).model == "a/variable"
    assert load(environ=both, model="a/flag").model == "a/flag"
    assert load(environ={"COG_WEIGHTS": "", "COG_LLM_MODEL": ""}).model == "a/file"


def test_a_revision_goes_with_its_model():
    assert load("model: a/b\nrevision: v1").revision == "v1"
    assert load(weights="https://example.com/a.tar").revision is None


def test_defaults_merge_by_key():
    settings = load(CONFIG, {"COG_LLM_DEFAULTS": '{"top_k": 5}'})
    assert settings.defaults == {"temperature": 0.2, "top_k": 5}


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + CONFIG.encode(),
        CONFIG.replace("\n", "\r\n").encode(),
        CONFIG.replace("\n", "\r").encode(),
        CONFIG.encode("utf-16"),
        codecs.BOM_UTF16_BE + CONFIG.encode("utf-16-be"),
        f"---\n# note\n\n{CONFIG}\n\n".encode(),
    ],
    ids=range(6),
)
def test_a_file_reads_the_same_however_it_was_saved(data):
    assert load(data) == load(CONFIG)
    assert load(data).system_prompt == "Répondez “brièvement”"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("system_prompt: Réponds\n".encode() + "# café\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("system_prompt: Какая\n".encode("cp1251"), "line 1 is not UTF-8"),
        ("system_prompt: Hi\n".encode("utf-16-le"), "NUL characters"),
        ("system_prompt: Hi\n".encode("utf-32"), "NUL characters"),
    ],
    ids=range(4),
)
def test_no_encoding_is_guessed(data, message):
    with pytest.raises(errors.InvalidConfig, match=f"config.yaml.*{message}.*Save it as UTF-8"):
        load(data)


def test_text_stays_text():
    settings = load("revision: 0123456\nsystem_prompt: no\nstop_sequences: [007, yes, 1.10, ',']")
    assert (settings.revision, settings.system_prompt) == ("0123456", "no")
    assert settings.stop_sequences == ("007", "yes", "1.10", ",")


@pytest.mark.parametrize(
    ("value", "expected"), [("a,b", ("a", "b")), ('["a,b"]', ("a,b",)), ("[INST]", ("[INST]",))]
)
def test_stops_in_a_variable(value, expected):
    assert load(environ={"COG_LLM_STOP_SEQUENCES": value}).stop_sequences == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle: x", "Did you mean 'model'"),
        ("Model: x", "Did you mean 'model'"),
        ("temperature: 1", "under `defaults`"),
        ("engine: openvno", "Did you mean 'openvino'"),
        ("max_concurrency: many", "max_concurrency.*whole number"),
        ("max_concurrency: 0", "max_concurrency.*from 1"),
        ("defaults: {temperature: 9}", "temperature must be"),
        ("defaults: {temp: 1}", "cannot set 'temp'"),
        ("log_prompts: maybe", "true or false"),
        ("prompt_template: {prompt}", "put quotes"),
        ("prompt_template: {prompt} x", "line 1.*quotes"),
        ("prompt_template: '{question}'", "question"),
        ("engine_url: ftp://host", "must be a URL"),
        ("model: a\nmodel: b", "twice, on lines 1 and 2"),
        ("defaults:\n\ttop_k: 1", "line 2.*tabs"),
        ("defaults:\n\xa0\xa0top_k: 1", "line 2.*non-breaking"),
        ("```yaml\nmodel: a\n```", "Markdown fence"),
        ("model:a/b", "space after"),
        ("- model", "name: value"),
        ("model: !!python/object/apply:os.getcwd []", "line 1"),
        (b"\x89PNG\x81\0\0", "line 1 is not UTF-8"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(text, message):
    with pytest.raises(InvalidConfig, match=message):
        load(text)


def test_a_bad_variable_is_named():
    with pytest.raises(InvalidConfig, match="COG_LLM_PRECISION"):
        load(environ={"COG_LLM_PRECISION": "f8"})


@pytest.mark.parametrize(
    ("variable", "advice"),
    [
        ("COG_LLM_MODLE", "Did you mean COG_LLM_MODEL?"),
        ("COG_LLM_APIKEY", "Did you mean COG_LLM_API_KEY?"),
        ("COG_LLM_KEY", "Did you mean COG_LLM_API_KEY?"),
        ("COGLLM_API_KEY", "Did you mean COG_LLM_API_KEY?"),
        ("cog_llm_api_key", "Did you mean COG_LLM_API_KEY?"),
        ("COG_LMM_API_KEY", "Did you mean COG_LLM_API_KEY?"),
        ("COG_LLM_ENGINE_APIKEY", "Did you mean COG_LLM_ENGINE_API_KEY?"),
        ("COG_WEIGHT", "Did you mean COG_WEIGHTS?"),
        ("COG_LLM_TEMPERATURE", "Did you mean COG_LLM_DEFAULTS="),
        ("COG_LLM_XYZ", "Unset it"),
    ],
)
def test_a_misspelt_variable_stops_the_start(variable, advice):
    with pytest.raises(errors.InvalidConfig, match=re.escape(advice)) as caught:
        load(environ={variable: "SECRET"})
    assert "SECRET" not in str(caught.value)


def test_the_variables_of_kubernetes_and_of_cog_pass():
    environ = {"COG_LLM_SERVICE_HOST": "10.0.0.1", "COG_LLM_API_SERVICE_PORT_HTTP": "80"}
    environ |= {"COG_LLM_PORT": "tcp://10.0.0.1:80", "COG_LLM_PORT_80_TCP_ADDR": "10.0.0.1"}
    environ |= dict.fromkeys(
        ("COG_MAX_CONCURRENCY", "COG_LOG_LEVEL", "COG_MODEL", "COLORTERM"), "1"
    )
    assert load(environ=environ).model is None


def test_a_config_that_would_not_be_read_stops_the_start(tmp_path):
    (tmp_path / "triton.yaml").touch()
    with pytest.raises(errors.InvalidConfig, match=r"Did you mean 'triton\.yaml'"):
        load_settings(environ={"COG_TRITON_CONFIG": "trition.yaml"})
    (tmp_path / "config.yaml.txt").write_text("api_key: a")
    with pytest.raises(errors.InvalidConfig, match=r"Rename it to config\.yaml"):
        load_settings(environ={})
    (tmp_path / "config.yaml").write_text("instantiate: {wieghts: a/b}")
    with pytest.raises(errors.InvalidConfig, match="Did you mean 'weights'"):
        load_settings(environ={})


def test_an_empty_key_does_not_leave_the_server_open(tmp_path):
    (tmp_path / "own.yaml").write_text("api_key:\n")
    for given in (
        {"environ": {"COG_LLM_API_KEY": ""}},
        {"arguments": {"api_key": " "}},
        {"config": "own.yaml"},
    ):
        with pytest.raises(errors.InvalidConfig, match=r"api_key in .* is empty"):
            load_settings(**given)


def test_a_public_host_without_a_scheme_gets_its_key_over_https():
    written = ["api.example.com/v1", "triton:8000", "gpu.example.com:8000", "vllm.default.svc"]
    schemes = [url.partition(":")[0] for url in load_settings({"engine_url": written}).engine_urls]
    assert schemes == ["https", "http", "http", "http"]


def test_a_named_file_must_exist():
    with pytest.raises(InvalidConfig, match=r"missing\.yaml"):
        load_settings(config="missing.yaml")


def test_paths_in_a_file_start_from_its_folder(tmp_path):
    (tmp_path / "deploy" / "weights").mkdir(parents=True)
    (tmp_path / "deploy" / "a.yaml").write_text("model: weights\ncache_dir: cache")
    settings = load_settings(config="deploy/a.yaml")
    assert settings.model == str(tmp_path / "deploy" / "weights")
    assert settings.cache_dir == tmp_path / "deploy" / "cache"


def test_the_shipped_config_changes_nothing():
    assert load_settings(config=ROOT / "config.yaml") == load_settings(config=False)


def test_only_the_cpu_has_a_default_model():
    with pytest.raises(GenericError, match="COG_WEIGHTS"):
        with_model(load(engine="tensorrt-llm"))
    with pytest.raises(InvalidConfig, match="needs `model`"):
        with_model(load(engine_url="127.0.0.1:8000"))
