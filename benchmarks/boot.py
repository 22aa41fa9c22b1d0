"""A cold boot under Cog against a warm start, with a download that takes as long as that start.

    python -m benchmarks.boot [--vllm PROGRAM] [--other CHECKOUT]

The packed weights come from loopback at a set rate. With --vllm, it also times `pget -x`, or else
curl and tar, followed by a plain `vllm serve`.
"""

import argparse
import asyncio
import contextlib
import os
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import yaml

from cog_llm.engines.servers.launching import environment, flag_words
from cog_llm.system.net import LOOPBACK, free_port
from cog_llm.weights.cache.checksums import sha256_of
from tests.support import ROOT, SMOLLM2
from tests.support.file_server import FileServer

from .cog_boot import PROMPT, Boot, boot_under_cog, loopback_client, poll, running
from .rounds import in_turns, ratios, spread

BLOCK_BYTES = 1 << 18


class PacedServer(FileServer):
    """Its connections share `rate` bytes a second."""

    rate = float("inf")
    _free_at = 0.0
    _pacing = threading.Lock()

    def _write(self, handler, data):
        for start in range(0, len(data), BLOCK_BYTES):
            block = data[start : start + BLOCK_BYTES]
            with self._pacing:
                now = time.monotonic()
                self._free_at = max(self._free_at, now - 0.01) + len(block) / self.rate
                wait = self._free_at - now
            time.sleep(max(wait, 0))
            handler.wfile.write(block)


def disk_use(folder):
    blocks = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                stat = Path(parent, name).lstat()
                blocks[stat.st_ino] = stat.st_blocks
    return 512 * sum(blocks.values())


async def cold(boot, peaks):
    """Boot on an empty folder, and note the most that it held."""

    async def watch():
        while True:
            peaks[-1] = max(peaks[-1], disk_use(folder))
            await asyncio.sleep(0.05)

    peaks.append(0)
    with tempfile.TemporaryDirectory() as folder:
        watcher = asyncio.create_task(watch())
        try:
            return await boot(folder)
        finally:
            watcher.cancel()


async def plain_vllm(arguments, url, env, folder):
    started = time.monotonic()
    fetch = 'pget -x -f "$0" "$1"' if shutil.which("pget") else 'curl -sSf "$0" | tar -xC "$1"'
    await asyncio.to_thread(
        subprocess.run, ["sh", "-c", fetch, url, folder], check=True, capture_output=True
    )
    port = free_port()
    args = {"host": LOOPBACK, "port": port, "max_num_seqs": 64} | yaml.safe_load(
        arguments.engine_args
    )
    flags = [word for key, value in args.items() for word in flag_words(f"--{key}", value)]
    command = [arguments.vllm, "serve", folder, *flags]

    async def complete(tokens):
        body = {"prompt": PROMPT, "temperature": 0, "max_tokens": tokens}
        return (await client.post("/v1/completions", json=body)).json()["choices"][0]["text"]

    async with (
        loopback_client(port) as client,
        running(command, environment(arguments.vllm, None, None) | env),
    ):
        await poll(client, "/health", lambda response: response.is_success)
        await complete(1)
        return Boot(time.monotonic() - started, await complete(16), "")


async def main(arguments, scratch):
    engine = "vllm" if arguments.vllm else "openvino"
    # vLLM keeps what it learns of an architecture. All share that, as in an image after `warm`.
    env = os.environ | {"VLLM_CACHE_ROOT": str(scratch / "compiled")}
    settings = {"COG_LLM_ENGINE": engine, "COG_LLM_ENGINE_ARGS": arguments.engine_args}
    if arguments.vllm:
        settings["COG_LLM_ENGINE_EXECUTABLE"] = str(arguments.vllm)
    tarball = scratch / "w.tar"
    pack = [ROOT / ".venv/bin/cog-llm", "pack", arguments.model, "-o", tarball]
    await asyncio.to_thread(
        subprocess.run, pack, env=env | settings, check=True, capture_output=True
    )
    size = tarball.stat().st_size
    with PacedServer({"/w.tar": tarball.read_bytes()}) as server:
        url = f"{server.url}/w.tar"
        settings["COG_WEIGHTS"] = f"{url}#sha256={sha256_of(tarball)}"

        def boot(checkout, cache):
            return boot_under_cog(checkout, env | settings | {"COG_LLM_CACHE_DIR": str(cache)})

        warm = partial(boot, ROOT, scratch / "warm")
        await warm()  # which fills the cache
        seconds = statistics.median([(await warm()).seconds for _ in range(arguments.rounds)])
        server.rate = arguments.rate * 1e6 if arguments.rate else size / seconds
        print(f"{size / 1e6:.0f} MB at {server.rate / 1e6:.0f} MB/s, in {size / server.rate:.1f} s")
        boots = {"cold": partial(boot, ROOT)}
        if arguments.other:
            boots["cold, the other checkout"] = partial(boot, arguments.other)
        if arguments.vllm:
            boots["unpack, then vllm serve"] = partial(plain_vllm, arguments, url, env)
        peaks = {name: [] for name in boots}
        colds = {name: partial(cold, boots[name], peaks[name]) for name in boots}
        results = await in_turns({"warm": warm, **colds}, arguments.rounds)
    times = {name: [boot.seconds for boot in each] for name, each in results.items()}
    print(f"warm: {spread(times['warm'])} s")
    for name in boots:
        ratio = spread(ratios(times[name], times["warm"]))
        disk = max(peaks[name]) / size
        print(f"{name}: {spread(times[name])} s, {ratio} of warm; peak disk {disk:.2f} of its size")
    print(results["cold"][-1].log.partition("Timeline of the start:")[2])
    texts = {boot.text for each in results.values() for boot in each}
    assert len(texts) == 1, texts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--vllm", type=Path, metavar="PROGRAM")
    parser.add_argument("--engine-args", default="{}")
    parser.add_argument("--other", type=lambda text: Path(text).absolute(), metavar="CHECKOUT")
    parser.add_argument("--rate", type=float, help="MB/s, in place of a warm start's pace")
    parser.add_argument("--rounds", type=int, default=5)
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(parser.parse_args(), Path(scratch)))
