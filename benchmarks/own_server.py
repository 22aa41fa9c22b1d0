"""An engine's own server against ours in front of it: one running engine, loaded in turns.

    python -m benchmarks.own_server --model Qwen/Qwen3-8B

Without a model it writes a tiny random one, so that on a CPU too the front end is the limit.
"""

import argparse
import asyncio
import contextlib
import os
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import httpx
import psutil

from cog_llm import LLM
from cog_llm.engines.keys import KEY_VARIABLE
from tests.support.processes import Server, descendants
from tests.support.tiny_tokenizer import write_model

from .paced_vllm import CHAT, WORDS, burst
from .rounds import in_turns, ratios, spread

OWN = "its own server"


def cpu_seconds(pid):
    processes = [psutil.Process(pid), *descendants(pid)] if pid else []
    return sum(sum(process.cpu_times()[:2]) for process in processes)


async def measure(url, path, name, pid, streams, arguments):
    """Tokens/s, the median time to the first token in ms, and the cores that our server used."""
    inputs = [
        {
            "messages": [
                {"role": "user", "content": " ".join(random.choices(WORDS, k=arguments.words))}
            ]
        }
        | {
            "max_tokens": arguments.tokens,
            "min_tokens": arguments.tokens,
            "temperature": arguments.temperature,
        }
        for _ in range(streams)
    ]
    bodies = [i | {"stream": True, "model": name} if path == CHAT else {"input": i} for i in inputs]
    await asyncio.sleep(0.5)  # for Cog to free its slots
    used = cpu_seconds(pid)
    started = time.monotonic()
    firsts = await burst(httpx.URL(url).port, path, bodies, os.environ.get(KEY_VARIABLE))
    seconds = time.monotonic() - started - 0.1  # `burst` lets its connections settle
    cores = (cpu_seconds(pid) - used) / seconds
    return streams * arguments.tokens / seconds, statistics.median(firsts) * 1e3, cores


async def main(arguments):
    async with contextlib.AsyncExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = arguments.model or write_model(scratch, "mistral")
        most = max(arguments.streams)
        settings = {"engine_executable": arguments.program, "engine_args": arguments.engine_args}
        settings |= {"engine": arguments.engine, "max_concurrency": most, "context_length": 1024}
        settings["engine_url"] = arguments.engine_url
        llm = await stack.enter_async_context(LLM(model, config=False, **settings))
        engine = llm._pipeline.supervisor.process
        os.environ[KEY_VARIABLE] = llm._pipeline.supervisor.engine.api_key or ""
        targets = {OWN: partial(measure, engine.url, CHAT, engine.connection.served_name, None)}
        flags = [
            "--model",
            llm.settings.model,
            "--engine",
            arguments.engine,
            "--engine-url",
            engine.url,
        ]
        for api, path in (("openai", CHAT), ("cog", "/predictions")):
            server = Server("--api", api, *flags, "--max-concurrency", most, cwd=scratch)
            await asyncio.to_thread(stack.enter_context, server)
            targets[f"serve --api {api}"] = partial(measure, server.url, path, "any", server.pid)
        for streams in arguments.streams:
            turns = {name: partial(target, streams, arguments) for name, target in targets.items()}
            await in_turns(turns, 1)  # to warm up, and for us to learn the engine's pace
            results = await in_turns(turns, arguments.rounds)
            own_speeds = [speed for speed, *_ in results[OWN]]
            for name, values in results.items():
                speeds, firsts, cores = zip(*values, strict=True)
                print(
                    f"{streams:3} streams, {name:<19}{statistics.median(speeds):6.0f} tokens/s, "
                    f"{spread(ratios(speeds, own_speeds))}; first token {spread(firsts, 0)} ms; "
                    f"{statistics.median(cores):.2f} cores",
                    flush=True,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--engine", default="vllm")
    parser.add_argument("--program", help="the engine_executable")
    parser.add_argument("--engine-args")
    parser.add_argument("--engine-url", help="of one on this machine that already runs")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 64, 256])
    parser.add_argument("--words", type=int, default=98, help="in each prompt")
    parser.add_argument("--tokens", type=int, default=200, help="in each reply")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--rounds", type=int, default=5)
    asyncio.run(main(parser.parse_args()))
