"""Build the image of a new project, run its own command, and stream a prediction from it.

    python -m tests.check_image [--base IMAGE] [--pget FILE] -- FLAGS OF INIT

It uses Docker, or with --base, buildah on that local stand-in for the engine's image, and then
pulls nothing. A second build shows what an edit and a new cog-llm add to the image.
"""

import argparse
import asyncio
import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

import httpx
import psutil

from cog_llm.cog.project import Project
from cog_llm.cog.scaffold.files import WHEEL
from cog_llm.cog.schema import openapi_document
from cog_llm.system.net import LOOPBACK, free_port

from .support.cog_client import CogClient, rest_of
from .support.processes import COMMAND

NAME = f"cog-llm-check-{os.getpid()}"
SMALL_LAYERS = 50_000_000


def output_of(*command):
    return subprocess.check_output(command, text=True).strip()


class Docker:
    def __init__(self, has_gpu):
        self.flags = ["--gpus", "all"] if has_gpu else []

    def build(self, project):
        """Build the image, and return the size of each layer by its id."""
        subprocess.run(["docker", "build", "-t", NAME, project], check=True)
        ids = json.loads(output_of("docker", "inspect", "-f", "{{json .RootFS.Layers}}", NAME))
        return dict.fromkeys(ids, 0)

    @contextlib.contextmanager
    def running(self, port):
        flags = [*self.flags, "--shm-size", "2g", "-p", f"{LOOPBACK}:{port}:5000"]
        with subprocess.Popen(["docker", "run", "--rm", "--name", NAME, *flags, NAME]) as process:
            try:
                yield process
            finally:
                output_of("docker", "stop", NAME)

    def remove(self):
        output_of("docker", "rmi", NAME)


class Buildah:
    def build(self, project):
        flags = ["--isolation", "chroot", "--layers", "--pull-never", "--format", "docker"]
        subprocess.run(["buildah", "build", *flags, "-t", NAME, project], check=True)
        manifest = json.loads(self._about()["Manifest"])
        return {layer["digest"]: layer["size"] for layer in manifest["layers"]}

    def _about(self):
        return json.loads(output_of("buildah", "inspect", "--type", "image", NAME))

    @contextlib.contextmanager
    def running(self, port):
        config = self._about()["Docker"]["config"]
        container = output_of("buildah", "from", "--pull-never", NAME)
        # It shares our network, so the server must be told to stay on loopback.
        words = [*config["Entrypoint"], *config["Cmd"], "--host", LOOPBACK]
        flags = ["--isolation", "chroot", "--env", f"PORT={port}"]
        command = ["buildah", "run", *flags, container, "--", *words]
        with subprocess.Popen(command, start_new_session=True) as process:
            try:
                yield process
            finally:
                for member in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        member.kill()
                process.kill()
        output_of("buildah", "rm", container)

    def remove(self):
        output_of("buildah", "rmi", NAME)


def use_stand_ins(project, base, pget):
    """Replace the two things that the Dockerfile fetches from elsewhere."""
    text = (project / "Dockerfile").read_text()
    text = re.sub(r"^FROM \S+ AS base", f"FROM {base} AS base", text, flags=re.M)
    copy = "COPY pget /usr/local/bin/pget" if pget else ""
    (project / "Dockerfile").write_text(re.sub(r"^ADD .*pget$", copy, text, flags=re.M))
    if pget:
        shutil.copy(pget, project / "pget")


async def stream_a_prediction(port, process):
    cog = CogClient(f"http://{LOOPBACK}:{port}")
    status = "STARTING"
    while status == "STARTING":
        assert process.poll() is None, "the container ended"
        await asyncio.sleep(0.5)
        with contextlib.suppress(httpx.TransportError):
            status = await cog.health()
    assert status == "READY", status
    async with cog.stream(prompt="Why is the sky blue?", temperature=0, max_tokens=24) as events:
        text, prediction = await rest_of(events)
    assert prediction["status"] == "succeeded", prediction
    assert len(prediction["output"]) > 1
    return text


def main(arguments, project):
    subprocess.run([*COMMAND, "init", project, *arguments.flags], check=True)
    # `cog build` would add this.
    loaded = Project.load(project)
    (project / ".cog").mkdir()
    (project / ".cog/openapi_schema.json").write_text(json.dumps(openapi_document(loaded.run)))
    builder = Docker(has_gpu=loaded.config["build"]["gpu"] == "true")
    if arguments.base:
        builder = Buildah()
        use_stand_ins(project, arguments.base, arguments.pget)
    layers = builder.build(project)
    try:
        port = free_port()
        with builder.running(port) as process:
            text = asyncio.run(stream_a_prediction(port, process))
        with (project / "predict.py").open("a") as file:
            file.write("# An edit.\n")
        with zipfile.ZipFile(project / WHEEL, "a") as wheel:
            wheel.comment = b"A new wheel."
        added = [size for name, size in builder.build(project).items() if name not in layers]
    finally:
        builder.remove()
    print(f"It said: {text!r}")
    print(f"An edit and a new wheel replace {len(added)} of {len(layers)} layers.")
    if arguments.base:
        print(f"They have {sum(added) / 1e6:.1f} of {sum(layers.values()) / 1e6:.0f} MB.")
    assert len(added) <= 2
    assert sum(added) < SMALL_LAYERS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--base", metavar="IMAGE", help="a local image in the place of the engine's"
    )
    parser.add_argument("--pget", type=Path, metavar="FILE", help="with --base, a pget to copy in")
    parser.add_argument("flags", nargs="*", help="for `cog-llm init`")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch, "project"))
