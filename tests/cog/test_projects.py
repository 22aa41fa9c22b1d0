"""A predictor of one's own, under `predict`, `serve --api cog` and `doctor`."""

import json
import re
import shutil
from pathlib import Path

import pytest

from cog_llm.cog.project import Project
from cog_llm.cog.schema import openapi_document
from tests.support import ROOT, SMOLLM2
from tests.support.cog_client import CogClient
from tests.support.in_process import call_cli, resolve
from tests.support.processes import Server, assert_refused, run_cli

PLAIN = """\
from __future__ import annotations
from typing import Optional
import cog
from helper import MARK

class Runner(cog.BaseRunner):
    def setup(self):
        self.note = open("note.txt").read()

    def run(
        self,
        count: int,
        prompt: str = cog.Input(default="hi", max_length=5),
        temperature: str = cog.Input(default="warm", choices=["warm", "cold"]),
        tags: list[str] = cog.Input(default=[]),
        loud: bool = False,
        file: Optional[cog.Path] = None,
        key: cog.Secret = cog.Input(default=None),
    ) -> dict:
        more = [file.read_text() if file else None, key and key.get_secret_value()]
        return {"got": [MARK, self.note, count, prompt, temperature, tags, loud, *more]}
"""
TWICE = """\
import cog
from cog_llm import BasePredictor

class Runner(BasePredictor):
    async def run(self, prompt: str) -> str:
        first = await self.generate(prompt, max_tokens=3, min_tokens=3)
        return (await self.generate(first.text + prompt, max_tokens=4, min_tokens=4)).text
"""


def project(source, config="run: model.py:Runner"):
    Path("cog.yaml").write_text(config)
    Path("model.py").write_text(source)
    Path("helper.py").write_text("MARK = 'm'")
    Path("note.txt").write_text("n")


@pytest.mark.slow
async def test_the_example_has_its_own_inputs_and_streams(tmp_path):
    shutil.copytree(ROOT / "examples" / "summarise", tmp_path, dirs_exist_ok=True)
    assert len(Path("predict.py").read_text().splitlines()) <= 15
    assert Path("predict.py").read_text() in (ROOT / "docs" / "projects.md").read_text()
    text = "The lighthouse keeper\n lit the lamp every night for forty years."
    result = run_cli("predict", "-i", f"text={text}", "-i", "words=9", "--model", SMOLLM2)
    assert "Predictor: predict.py:Predictor, from cog.yaml" in result.stderr
    assert "lighthouse" in result.stdout
    with Server("--api", "cog", "--model", SMOLLM2) as server:
        cog = CogClient(server.url)
        async with cog.stream(text=text, words=9) as events:
            seen = [event async for event in events]
        names = [name for name, _ in seen]
        prediction = seen[-1][1]
        assert names[: names.index("metric")].count("output") > 2
        assert "".join(prediction["output"]) + "\n" == result.stdout
        assert 0 < prediction["metrics"]["output_token_count"] <= 27
        for inputs in ({}, {"text": "a", "words": 1}):
            assert (await cog.http.post("/predictions", json={"input": inputs})).status_code == 422


@pytest.mark.slow
async def test_a_prediction_that_asks_twice_counts_the_tokens_of_both(tiny_model):
    project(TWICE)
    with Server("--api", "cog", "--model", tiny_model) as server:
        prediction = await CogClient(server.url).predict(prompt="red")
    assert json.dumps(prediction["metrics"]["output_token_count"]) == "7"


def test_any_cog_predictor_runs_with_its_types_defaults_and_files():
    project(PLAIN)
    given = ["count=2", "tags=a", "tags=b", "loud=yes", "file=@note.txt", "key=@@k"]
    result = call_cli("predict", "7", *(f"-i{pair}" for pair in given))
    expected = ["m", "n", 2, "7", "warm", ["a", "b"], True, "n", "@k"]
    assert json.loads(result.stdout) == {"got": expected}
    for words, named in [
        ([], "count is required"),
        (["-i", "count=x"], "count is invalid"),
        (["-i", "count=1", "too long"], "prompt is invalid"),
        (["-i", "count=1", "-i", "temperature=0"], "not one of"),
        (["-i", "max_tokens=1"], "Unknown input"),
    ]:
        assert_refused(call_cli("predict", *words), named)


@pytest.mark.slow
async def test_any_cog_predictor_is_served_with_its_types_and_defaults():
    project(PLAIN)
    with Server("--api", "cog") as server:
        cog = CogClient(server.url)
        output = (await cog.predict(count=1))["output"]
        assert output["got"] == ["m", "n", 1, "hi", "warm", [], False, None, None]
        wrong = {"input": {"count": 1, "temperature": "hot"}}
        assert (await cog.http.post("/predictions", json=wrong)).status_code == 422


def test_its_schema_is_the_one_that_cog_build_writes(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # so that the path is restored afterwards
    project(PLAIN)
    document = openapi_document(Project.load(tmp_path).run)
    schemas = document["components"]["schemas"]
    assert schemas["Input"]["required"] == ["count"]
    assert schemas["Input"]["properties"]["temperature"] == {
        "allOf": [{"$ref": "#/components/schemas/temperature"}],
        "default": "warm",
        "x-order": 2,
    }
    assert schemas["temperature"]["enum"] == ["warm", "cold"]
    assert schemas["Output"] == {"title": "Output", "type": "object"}
    assert "x-cog-streaming" not in document["paths"]["/predictions"]["post"]


def test_doctor_names_the_defaults_that_cog_would_misread(tiny_model):
    inputs = (
        'a: int = N, b: str = cog.Input(default="\\n"), c: int = M, d: str = "x", e: float = -1'
    )
    project(f"N, M = 1, 2\nM = 2\n{TWICE}".replace("prompt: str", inputs))
    resolve(tiny_model)
    report = call_cli("doctor", "--model", tiny_model, "--cache-dir", "cache").stdout
    assert sorted(re.findall(r"misread the default of (\w)", report)) == ["a", "b"]


def test_flags_reach_a_predictor_that_makes_its_own_llm(tiny_model):
    source = """\
import cog
from cog_llm import LLM

class Runner(cog.BaseRunner):
    async def setup(self):
        self.llm = LLM()

    async def run(self) -> str:
        return self.llm.settings.model
"""
    project(source)
    assert call_cli("predict", "--model", tiny_model).stdout == f"{tiny_model}\n"


@pytest.mark.parametrize("command", [["predict"], ["serve", "--api", "cog", "--port", "0"]])
@pytest.mark.parametrize(
    ("source", "config", "named"),
    [
        ("", "run: gone.py:Runner", "there is no"),
        ("", "predict: model.py:Runner", "no attribute 'Runner'"),
        ("\nimport nothing_of_that_name", "run: model.py:Runner", "model.py, line 2"),
        (TWICE.replace("prompt: str", "prompt"), "run: model.py:Runner", "has no type"),
        pytest.param(
            f"{TWICE}    async def setup(self): pass".replace("str)", "str = '')"),
            "run: model.py:Runner",
            "super()",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["file", "class", "import", "type", "setup"],
)
def test_a_broken_predictor_is_never_replaced_by_the_built_in_one(command, source, config, named):
    project(source, config)
    result = call_cli(*command)
    assert_refused(result, "E1314")
    assert named in result.stderr
