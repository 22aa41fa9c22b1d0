"""`cog-llm batch`: its speed against the server's, and its time and memory over many rows."""

import argparse
import asyncio
import json
import multiprocessing
import random
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from cog_llm import LLM, cli
from cog_llm.batch.job import run_job
from cog_llm.cli.batch import read_options
from cog_llm.engines.base import Chunk, Connection, Engine
from cog_llm.engines.capabilities import Capabilities
from cog_llm.engines.triton.tensors import OPENVINO_SUPPORTS
from tests.support import SMOLLM2
from tests.support.tiny_tokenizer import write_model

from . import peers

INPUTS = ["prompt_template={prompt}", "max_tokens=128", "min_tokens=128", "temperature=0"]


def command(rows, *flags):
    return ["batch", str(rows), "-o", str(rows.with_suffix(".out")), *map(str, flags)]


def write_rows(path, prompts):
    with path.open("w") as file:
        for number, prompt in enumerate(prompts):
            print(json.dumps({"id": f"row-{number}", "prompt": prompt, "topic": "test"}), file=file)
    return path


async def batch_speed(llm, path, count):
    """Timed from reading the input to the sorted output, with the engine already started."""
    write_rows(path, (next(peers.PROMPTS).text for _ in range(count)))
    inputs = [f"--input={pair}" for pair in INPUTS]
    options = read_options(cli._parse(command(path, *inputs))[0])
    started = time.monotonic()
    progress = await run_job(options, llm)
    assert (progress.succeeded, progress.tokens_in) == (count, 64 * count)
    return progress.tokens_out / (time.monotonic() - started)


async def speed(folder, streams, rounds):
    """The two take turns, so that a slow spell of the machine falls on both."""
    levels = sorted({max(streams // 2, 1), streams})
    served = []
    batched = []
    async with (
        peers.cog("--max-concurrency", streams) as load,
        LLM(SMOLLM2, config=False, max_concurrency=streams) as llm,
    ):
        await batch_speed(llm, folder / "warm-up.jsonl", 1)
        for turn in range(rounds):
            served += [(await load(n, n), n) for n in levels]
            # More rows than slots, or keeping the engine full would go unmeasured.
            batched.append(await batch_speed(llm, folder / f"{turn}.jsonl", 2 * streams))
    best, at = max(served)
    print("server:", ", ".join(f"{value:.0f} tokens/s at {n} streams" for value, n in served))
    print("batch:", ", ".join(f"{value:.0f} tokens/s" for value in batched))
    ratio = statistics.median(batched) / best
    print(f"batch's median is {ratio:.2f} of the server's best, {best:.0f} at {at} streams")


class ScriptedEngine(Engine):
    name = "scripted"

    def __init__(self, settings, model):
        limits = model.limits(settings.context_length)
        self.capabilities = Capabilities(self.name, limits, OPENVINO_SUPPORTS)

    async def connect(self, client, folder):
        return ScriptedConnection(client, self.capabilities)


class ScriptedConnection(Connection):
    """Says the prompt's last tokens, in process, so that all the time measured is ours."""

    _rng = random.Random(0)

    async def generate(self, request):
        for _ in range(self._rng.randrange(3)):  # rows end out of order, so the job must sort
            await asyncio.sleep(0)
        yield Chunk(ids=request.prompt_ids[-request.max_tokens :], finish_reason="length")


def run_scripted(rows, model):
    """The whole command. Returns its seconds, and the peak bytes of this process."""
    flags = ("--model", model, "--engine-url", "127.0.0.1:1", "--log-level", "warning")
    flags += ("-i", "prompt_template={prompt}", "-i", "max_tokens=4")
    with mock.patch("cog_llm.loading.start.create_engine", ScriptedEngine):
        # One row first, or the imports would flatter the ratio.
        assert cli.main(command(write_rows(rows.with_stem(f"{rows.stem}-1"), "a"), *flags)) == 0
        started = time.monotonic()
        assert cli.main(command(rows, *flags)) == 0
    return time.monotonic() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def scale(folder, most):
    model = write_model(folder)
    per_row = []
    for count in (most // 10, most):
        rows = write_rows(folder / f"{count}.jsonl", (f"Count to {n}." for n in range(count)))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            seconds, peak = fresh.submit(run_scripted, rows, model).result()
        with rows.with_suffix(".out").open() as lines:
            for number, line in zip(range(count), lines, strict=True):
                assert json.loads(line)["id"] == f"row-{number}"
        per_row.append(seconds / count)
        print(
            f"{count:9,} rows: {seconds:.1f} s, {per_row[-1] * 1e6:.0f} µs a row, "
            f"{peak / 1e6:.0f} MB peak",
            flush=True,
        )
    print(f"with ten times the rows, each takes {per_row[1] / per_row[0]:.2f} times as long")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("speed", "scale"), help="default: both")
    parser.add_argument("--streams", type=int, default=64, help="speed: the engine's slots")
    parser.add_argument("--rounds", type=int, default=1, help="speed: turns that each side takes")
    parser.add_argument("--rows", type=int, default=1_000_000, help="scale: the larger job")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.part != "scale":
            asyncio.run(speed(Path(folder), arguments.streams, arguments.rounds))
        if arguments.part != "speed":
            scale(Path(folder), arguments.rows)


if __name__ == "__main__":
    main()
