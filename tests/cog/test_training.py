"""The `train` entry point, under Cog's real server."""

import asyncio
import json
import sys
from pathlib import Path

import pytest

from cog_llm import LLM
from tests.support.file_server import FileServer
from tests.support.hub import TOKEN, publish
from tests.support.image_command import as_its_image, train, weights_of
from tests.support.processes import run_cli
from tests.support.tiny_adapters import write_adapter

pytestmark = pytest.mark.slow
PROGRAMS = Path(sys.executable).parent
GREEDY = {"prompt": "red green", "temperature": 0, "max_tokens": 12, "min_tokens": 12}


class GatedHub(FileServer):
    def _answer(self, handler):
        if handler.headers.get("Authorization") != f"Bearer {TOKEN}":
            self.statuses.append(403)
        super()._answer(handler)


async def test_a_gated_model_and_its_adapter_become_the_weights_of_a_new_version(
    tiny_model, tmp_path
):
    adapter = write_adapter(tmp_path / "lora", base="org/name")
    await asyncio.to_thread(run_cli, "init", "p", "--model", tiny_model, "--bake")
    project = tmp_path / "p"
    with GatedHub() as hub:
        publish(hub, tiny_model, revision="v2")
        publish(hub, adapter, repo="org/lora")
        # The container's own token and weights are not a caller's to use.
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HOME": str(tmp_path)}
        async with as_its_image(project, PROGRAMS, env, "train") as cog:
            inputs = {"model": "org/name", "revision": "v2", "lora": "org/lora"}
            training = await train(cog, **inputs, hf_token=TOKEN)
            assert "E1302" in (await train(cog, **inputs))["error"]
            for place in ("./weights", str(project / "weights"), "s3://b/m.tar", "file:///etc"):
                assert "must be a Hugging Face id" in (await train(cog, model=place))["error"]
            assert "E1302" in (await train(cog, model="weights"))["error"]
            (project / "config.yaml").write_text("model: ./weights\nlora: org/lora")
            assert "would apply to the new weights" in (await train(cog, **inputs))["error"]
    tarball = weights_of(training)
    assert TOKEN.encode() not in tarball
    assert TOKEN not in json.dumps([training["logs"], training["output"]])
    assert "sha256: " in training["logs"]
    assert "cog-llm init" not in training["logs"]
    (project / "config.yaml").write_text("model: ./weights")
    with FileServer({"/weights.tar": tarball}) as files:
        env = {"COG_WEIGHTS": f"{files.url}/weights.tar", "HOME": str(tmp_path)}
        async with as_its_image(project, PROGRAMS, env) as cog:
            prediction = await cog.predict(**GREEDY)
    assert "adapter org/lora" in prediction["logs"]
    async with LLM(tiny_model, lora=adapter) as llm:
        assert "".join(prediction["output"]) == (await llm.generate(**GREEDY)).text
