"""A warm start under Cog, from the process's first instruction to a token, in two checkouts.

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

from .cog_boot import boot_under_cog
from .rounds import in_turns, ratios, spread

SOURCES = ("url", "hub", "folder")


class DistantServer(FileServer):
    delay = 0.0

    def _answer(self, handler):
        time.sleep(self.delay)
        super()._answer(handler)


async def seconds_to_answer(checkout, model, cache, env):
    env = env | {"COG_LLM_MODEL": model, "COG_LLM_CACHE_DIR": cache}
    boot = await boot_under_cog(checkout, env)
    assert "cannot be checked" not in boot.log, boot.log
    return boot.seconds


async def main(arguments):
    folder = Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"]))
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    with DistantServer({"/w.tar": tarball(files)}) as server:
        publish(server, folder)
        server.delay = arguments.delay
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        env["HF_ENDPOINT"] = server.url
        models = {"url": f"{server.url}/w.tar", "hub": "org/name", "folder": str(folder)}
        for name in arguments.sources:
            with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
                starts = {
                    "ours": partial(seconds_to_answer, ROOT, models[name], ours, env),
                    "other": partial(seconds_to_answer, arguments.other, models[name], theirs, env),
                }
                await in_turns(starts, 2)  # the first fills the cache
                times = await in_turns(starts, arguments.rounds)
            ratio = spread(ratios(times["ours"], times["other"]))
            print(f"{name}: {spread(times['ours'])} s, against {spread(times['other'])}: {ratio}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=lambda text: Path(text).absolute())
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=SOURCES)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--delay", type=float, default=0.3)
    asyncio.run(main(parser.parse_args()))
