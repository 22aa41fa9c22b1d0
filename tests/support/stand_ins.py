"""An environment with stand-ins for the three GPU servers, and our own server as a hosted API."""

import asyncio
import contextlib
import json
import shlex
import sys

import pytest

from cog_llm.server.running import HttpServer
from cog_llm.system.net import LOOPBACK, listen, url_of

from . import ROOT
from .gpu_machine import write_program
from .gpu_server import FAILURES, FAULTS
from .scripted_triton import event

SERVERS = ("vllm", "trtllm-serve", "lmdeploy")
FAULT_SEEDS = {name: seed for seed, name in FAULTS.items()}
PNG = b"\x89PNG\r\n\x1a\n" + bytes(24)

_folders = []


@pytest.fixture(autouse=True)
def no_stand_in_failed():
    """Fail a test in which a stand-in's own process raised an exception."""
    yield
    failures = ""
    for folder in _folders:
        if (folder / FAILURES).exists():
            failures += (folder / FAILURES).read_text()
            (folder / FAILURES).unlink()
    assert not failures, failures


class StandIns:
    def __init__(self, folder, upstream, version="1.3.0", key=""):
        """`upstream` is the URL of the Triton that does their work, and `key` its key."""
        self.folder = folder
        _folders.append(folder)
        (folder / f"lib/python3.12/site-packages/tensorrt_llm-{version}.dist-info").mkdir(
            parents=True
        )
        variables = {"STAND_IN_FOLDER": folder, "STAND_IN_VERSION": version}
        words = ["env", *(f"{k}={v}" for k, v in variables.items()), sys.executable, "-m"]
        path = f'export PYTHONPATH={shlex.quote(str(ROOT))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
        for name in SERVERS:
            command = shlex.join([*words, "tests.support.gpu_server", name])
            write_program(folder / "bin" / name, f'#!/bin/sh\n{path}\nexec {command} "$@"\n')
        (folder / "upstream").write_text(upstream)
        (folder / "upstream_key").write_text(key)

    def settings(self, engine):
        return {"engine": engine, "engine_executable": self.folder}

    def started_with(self):
        return json.loads((self.folder / "start.json").read_text())

    def last_request(self):
        return json.loads((self.folder / "requests.jsonl").read_text().splitlines()[-1])


def for_stand_ins(body):
    """A script for their Triton: the token 400, for as long as is asked, or those to be scored."""
    count = body["request_output_len"]
    ids = body["input_ids"][-count:] if body.get("score_input") else [400] * count
    return [event({"output_ids": token_id, "output_log_probs": -1.0}) for token_id in ids]


@contextlib.asynccontextmanager
async def openai_server(llm):
    """Serve a started LLM from this process, and yield the URL."""
    server = HttpServer(llm)
    with listen(LOOPBACK, 0) as socket:
        serving = asyncio.create_task(server.serve([socket]))
        try:
            yield url_of(socket)
        finally:
            server.should_exit = server.force_exit = True
            await serving
