"""Files that 597babe wrote, from a tiny random model. If this fails, change the code, not them.

FOLDER stands for the absolute path in the resume files.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from cog_llm import LLM, cli
from cog_llm.batch.job import run_job
from cog_llm.bench import plot, report
from cog_llm.cli.batch import read_options
from tests.support.file_server import FileServer
from tests.support.processes import reach_engine, run_cli

pytestmark = pytest.mark.slow

STORED = Path(__file__).with_name("stored")
EXPECTED = json.loads((STORED / "expected.json").read_text())
GREEDY = {"temperature": 0, "max_tokens": 12, "repetition_penalty": 2}


@pytest.fixture(scope="module")
async def packed():
    async with LLM(config=STORED / "config.yaml", served_model_name="tiny") as llm:
        yield llm


async def test_a_config_and_its_packed_weights_give_the_same_text(packed):
    assert (await packed.generate("Hi", system_prompt="", **GREEDY)).text == EXPECTED["text"]
    red = replies(STORED / "plain.out.jsonl")[0]
    assert [(await packed.generate("red")).text] == red["output"]


async def test_a_cache_is_used_without_a_download_or_a_conversion(tmp_path):
    with tarfile.open(STORED / "cache.tar.xz") as archive:
        archive.extractall("cache", filter="data")
    before = {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*")}
    with FileServer() as files:
        url = f"{files.url}/checkpoint.tar#sha256={EXPECTED['checkpoint_sha256']}"
        async with LLM(url, cache_dir="cache") as llm:
            assert (await llm.generate("Hi", **GREEDY)).text == EXPECTED["text"]
    assert not files.requests
    assert {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*")} == before


def replies(path, read_float=float):
    """The lines of an output, without the id and the time of OpenAI's replies."""
    lines = [json.loads(line, parse_float=read_float) for line in path.read_bytes().splitlines()]
    for line in lines:
        line.get("response", {}).get("body", {}).update(id=None, created=None)
    return lines


@pytest.mark.parametrize("form", ["plain", "openai"])
async def test_a_batch_resumes_as_it_began(packed, form):
    """The plain rows have columns of data whose names have since become inputs."""
    output = f"{form}.out.jsonl"
    resume = (STORED / f"{output}.resume").read_text().replace("FOLDER", str(STORED))
    Path(f"{output}.resume").write_text(resume)
    shutil.copy(STORED / f"{form}.jsonl", ".")
    options = read_options(cli._parse(["batch", f"{form}.jsonl", "-o", output])[0])
    first = (STORED / output).read_bytes().splitlines(keepends=True)[0]
    expected = replies(STORED / output, lambda text: pytest.approx(float(text), abs=1e-3))
    for _ in range(2):  # the second time from the resume file that this version wrote
        Path(output).write_bytes(first)
        assert (await run_job(options, packed)).earlier == 1
        assert replies(Path(output)) == expected


async def test_bench_json_keeps_its_keys_and_can_still_be_shown(packed, monkeypatch):
    stored = json.loads((STORED / "bench.json").read_text())
    url = reach_engine(packed, monkeypatch)
    flags = ("-c", 1, "--input-tokens", 4, "--output-tokens", 4, "--json", "-")
    fresh = json.loads(run_cli("bench", url, *flags).stdout)
    assert fresh[report.MARK] == stored[report.MARK]
    assert fresh.keys() >= stored.keys()
    for key, value in stored["levels"][0].items():
        assert type(fresh["levels"][0][key]) is type(value)
    assert "278.5" in report.table_row(stored["levels"][0])
    assert plot.draw(stored["levels"], "Stored", "png").startswith(b"\x89PNG")
