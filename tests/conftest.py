import logging
import os
from pathlib import Path

import pytest
from huggingface_hub import constants, snapshot_download

from cog_llm import LLM
from cog_llm.config import cog_triton
from cog_llm.system.log import logger
from cog_llm.system.telemetry import switch_off_telemetry
from cog_llm.text.tokenizer import Tokenizer

from .support import SMOLLM2
from .support.s3 import s3_server
from .support.scripted_triton import ScriptedTriton
from .support.stand_ins import StandIns, for_stand_ins
from .support.tiny_tokenizer import write_model

switch_off_telemetry()

_AMBIENT = ("COG_", "ENGINE_DIR", "LOG_PERFORMANCE_METRICS", *cog_triton.VARIABLES)


@pytest.fixture(scope="session", autouse=True)
def _own_surroundings(tmp_path_factory):
    """No setting comes from outside, and only downloads are shared with earlier runs."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(_AMBIENT) and not name.startswith("COG_LLM_TEST_"):
                patch.delenv(name)
        patch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.chdir(tmp_path_factory.mktemp("cwd"))
        yield


@pytest.fixture(autouse=True)
def _own_folder_and_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    logger.setLevel(logging.INFO)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tokenizers(tiny_model):
    def from_hub(name):
        patterns = ["config.json", "token*.json", "special_tokens_map.json"]
        return Tokenizer.load(Path(snapshot_download(name, allow_patterns=patterns)))

    return {
        "byte-level": from_hub(SMOLLM2),
        "sentencepiece": from_hub("google-t5/t5-small"),
        "byte-fallback": Tokenizer.load(tiny_model),
    }


@pytest.fixture(params=["byte-level", "sentencepiece", "byte-fallback"])
def tokenizer(request, tokenizers):
    return tokenizers[request.param]


@pytest.fixture(scope="session")
async def llm():
    """The real model, in real Triton."""
    async with LLM(SMOLLM2) as running:
        yield running


@pytest.fixture
async def triton():
    async with ScriptedTriton() as server:
        yield server


@pytest.fixture
async def scripted(triton, tiny_model):
    """The whole pipeline, with the tiny tokenizer, over the `triton` fixture."""
    async with LLM(tiny_model, engine_url=triton.url) as running:
        triton.requests.clear()
        yield running


@pytest.fixture
def stand_ins(triton, tmp_path):
    """Programs in the place of the GPU servers, over the `triton` fixture."""
    triton.script = for_stand_ins
    more = ["min_p", "guided_decoding_guide", "guided_decoding_guide_type", "score_input"]
    triton.inputs = [*triton.inputs, *more]
    return StandIns(tmp_path / "servers", triton.url)


@pytest.fixture(scope="session")
def _s3_server(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(_s3_server, monkeypatch):
    """A real S3 server, with its credentials in the environment."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in _s3_server.env.items():
        monkeypatch.setenv(name, value)
    return _s3_server
