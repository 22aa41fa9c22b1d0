"""A warm start, from the process's first instruction to its first token, in two checkouts.

    python -m benchmarks.start OTHER_CHECKOUT

Each checkout needs its own .venv. The sources answer on loopback after `--delay` seconds.
"""

import argparse
import asyncio
import os
import tempfile
import time
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.support import ROOT, SMOLLM2
from tests.support.file_server import FileServer
from tests.support.hub import publish
from tests.weights.test_tarballs import tarball

from .rounds import in_turns, ratios, spread


class DistantServer(FileServer):
    delay = 0.0

    def _answer(self, handler):
        time.sleep(self.delay)
        super()._answer(handler)


async def seconds_to_answer(checkout, model, cache, env):
    command = [checkout / ".venv/bin/cog-llm", "predict", "Hi", "-i", "max_tokens=1"]
    command += ["--model", model, "--cache-dir", cache]
    started = time.monotonic()
    process = await asyncio.create_subprocess_exec(
        *command, cwd=cache, env=env, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.PIPE
    )
    await process.stdout.read(1)
    seconds = time.monotonic() - started
    _, log = await process.communicate()
    assert process.returncode == 0, log.decode()
    assert b"cannot be checked" not in log, log.decode()
    return seconds


async def main(arguments):
    folder = Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"]))
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    with DistantServer({"/w.tar": tarball(files)}) as server:
        publish(server, folder)
        server.delay = arguments.delay
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        env["HF_ENDPOINT"] = server.url
        sources = {"Hub id": "org/name", "URL": f"{server.url}/w.tar", "Folder": str(folder)}
        for name, model in sources.items():
            with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
                starts = {
                    "ours": partial(seconds_to_answer, ROOT, model, ours, env),
                    "other": partial(seconds_to_answer, arguments.other, model, theirs, env),
                }
                await in_turns(starts, 2)  # the first fills the cache
                times = await in_turns(starts, arguments.rounds)
            ratio = spread(ratios(times["ours"], times["other"]))
            print(f"{name}: {spread(times['ours'])} s, against {spread(times['other'])}: {ratio}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=lambda text: Path(text).absolute())
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--delay", type=float, default=0.3)
    asyncio.run(main(parser.parse_args()))
