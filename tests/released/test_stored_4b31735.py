"""Files that 4b31735 wrote, from a tiny random model. If this fails, change the code, not them.

FOLDER stands for the absolute path in the resume files. The cache was filled from a Hub and a web
server on loopback, the second as a proxy for weights.invalid.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from cog_llm import LLM, cli
from cog_llm.batch.job import run_job
from cog_llm.cli.batch import read_options
from tests.support.file_server import FileServer
from tests.support.gguf_files import llama_server

from .test_stored import GREEDY, replies

pytestmark = pytest.mark.slow

STORED = Path(__file__).with_name("stored-4b31735")
TEXTS = json.loads((STORED / "expected.json").read_text())["texts"]


async def text_of(model, **settings):
    async with LLM(model, engine_executable=llama_server(), **settings) as llm:
        return (await llm.generate("Hi", **GREEDY)).text


@pytest.fixture
def network(monkeypatch):
    """The Hub and every other host, all of which answer 503."""
    with tarfile.open(STORED / "cache.tar.xz") as archive:
        archive.extractall("cache", filter="data")
    with FileServer() as server:
        server.statuses = [503] * 100
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("http_proxy", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_CACHE")
        yield server


@pytest.mark.parametrize("model", TEXTS)
async def test_the_cache_serves_while_its_sources_are_out_of_reach(network, caplog, model):
    assert await text_of(model, cache_dir="cache") == TEXTS[model]
    assert "Converted" not in caplog.text


@pytest.mark.parametrize(
    ("tarball", "model"),
    [("packed", "org/name"), ("merged", "org/adapter"), ("gguf", "org/name-GGUF:Q8_0")],
)
async def test_packed_weights_give_the_same_text(tarball, model):
    assert await text_of(STORED / f"{tarball}.tar.xz") == TEXTS[model]


@pytest.fixture(scope="module")
async def packed():
    async with LLM(config=STORED / "config.yaml", served_model_name="tiny") as llm:
        yield llm


async def resume_after(lines, rows, output, llm):
    resume = (STORED / f"{output}.resume").read_text().replace("FOLDER", str(STORED))
    Path(f"{output}.resume").write_text(resume)
    shutil.copy(STORED / rows, ".")
    written = (STORED / output).read_bytes().splitlines(keepends=True)
    Path(output).write_bytes(b"".join(written[:lines]))
    options = read_options(cli._parse(["batch", rows, "-o", output])[0])
    assert (await run_job(options, llm)).earlier == 1


async def test_a_batch_into_a_table_resumes_as_it_began(packed):
    await resume_after(2, "rows.csv", "rows.out.csv", packed)
    assert Path("rows.out.csv").read_bytes() == (STORED / "rows.out.csv").read_bytes()


@pytest.mark.parametrize("rows", ["rows.csv", "openai.jsonl"])
async def test_a_batch_into_json_lines_resumes_as_it_began(packed, rows):
    output = f"{Path(rows).stem}.out.jsonl"
    await resume_after(1, rows, output, packed)
    expected = replies(STORED / output, lambda text: pytest.approx(float(text), abs=1e-3))
    assert replies(Path(output)) == expected
