"""Timing the command of Cog's images, from its first instruction to a prediction's one token."""

import asyncio
import contextlib
import os
import time
from dataclasses import dataclass

import httpx

from cog_llm.system.net import LOOPBACK, free_port

PROMPT = "Why is the sky blue?"


@dataclass
class Boot:
    seconds: float
    text: str  # of a longer greedy reply, asked for afterwards
    log: str


@contextlib.asynccontextmanager
async def running(command, env, cwd=None):
    quiet = asyncio.subprocess.DEVNULL
    process = await asyncio.create_subprocess_exec(
        *command, cwd=cwd, env=env, stdout=quiet, stderr=quiet
    )
    try:
        yield
    finally:
        process.terminate()
        await process.wait()
        await asyncio.sleep(0.5)  # for its engine to end


async def poll(client, path, is_done):
    async with asyncio.timeout(900):
        while True:
            with contextlib.suppress(httpx.TransportError):
                response = await client.get(path)
                if is_done(response):
                    return response
            await asyncio.sleep(0.025)


def loopback_client(port):
    return httpx.AsyncClient(base_url=f"http://{LOOPBACK}:{port}", trust_env=False, timeout=120)


async def boot_under_cog(checkout, env):
    """Run the checkout's predictor, which needs a .venv there."""
    port = free_port()
    programs = checkout / ".venv/bin"
    env = env | {
        "PATH": f"{programs}{os.pathsep}{env['PATH']}",
        "COG_PREDICT_TYPE_STUB": "predict.py:Predictor",
        "COG_MAX_CONCURRENCY": "64",
        "PORT": str(port),
    }
    command = [programs / "python", "-m", "cog.server.http", "--host", LOOPBACK]

    async def predict(tokens):
        inputs = {"prompt": PROMPT, "prompt_template": "{prompt}", "temperature": 0}
        reply = await client.post("/predictions", json={"input": inputs | {"max_tokens": tokens}})
        assert reply.json()["status"] == "succeeded", reply.text
        return "".join(reply.json()["output"])

    async with loopback_client(port) as client:
        started = time.monotonic()
        async with running(command, env, checkout):
            health = await poll(client, "/health-check", lambda r: r.json()["status"] != "STARTING")
            assert health.json()["status"] == "READY", health.text
            await predict(1)
            seconds = time.monotonic() - started
            return Boot(seconds, await predict(16), health.json()["setup"]["logs"])
