"""The command of a Cog image, run in a project's folder without the image."""

import base64
import contextlib
import os

import yaml

from cog_llm.cog.server import _wait_until_ready
from cog_llm.system.net import free_port
from cog_llm.system.process import Child, RunFolder

from .cog_client import CogClient


@contextlib.asynccontextmanager
async def as_its_image(project, programs, env, mode="predict"):
    """Yield a client of Cog's server, started from the folder `programs` with only `env`."""
    port = free_port()
    config = yaml.safe_load((project / "cog.yaml").read_text())
    env = env | {"PATH": f"{programs}:{os.defpath}", "PORT": str(port), "COG_MAX_CONCURRENCY": "64"}
    env |= {"COG_PREDICT_TYPE_STUB": config["run"], "COG_TRAIN_TYPE_STUB": config["train"]}
    command = [
        programs / "python",
        "-m",
        "cog.server.http",
        "--host",
        "127.0.0.1",
        "--x-mode",
        mode,
    ]
    server = Child(command, RunFolder(), env=env, cwd=project)
    cog = CogClient(f"http://127.0.0.1:{port}")
    try:
        await _wait_until_ready(server, str(cog.http.base_url))
        yield cog
    finally:
        await server.stop()


async def train(cog, **inputs):
    response = await cog.http.post("/trainings", json={"input": inputs})
    assert response.status_code == 200, response.text
    return response.json()


def weights_of(training):
    """The tarball, which without a place to upload it is a data URL."""
    assert training["status"] == "succeeded", training
    return base64.b64decode(training["output"]["weights"].partition("base64,")[2])
