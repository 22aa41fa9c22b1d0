"""Load a Cog, OpenAI-compatible or Triton server, and report its speed and latency."""

import argparse
import json
import os
import resource
import sys
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..config import Settings, load_settings, values
from ..errors import InvalidArgument, StorageError
from ..system.log import logger
from ..system.net import public_url
from .input_flags import add_input_flag, split_pairs


def _checked(read: values.Reader, *, several: bool = False) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return [read(part.strip()) for part in text.split(",")] if several else read(text)
        except (ValueError, InvalidArgument) as error:
            reason = getattr(error, "detail", str(error)).removeprefix("it ").removesuffix(".")
            raise argparse.ArgumentTypeError(reason) from None

    return convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = _checked(values.number(int, 1, 10**7))
    add = parser.add_argument
    add("url", metavar="URL", type=_checked(values.url), help="key: COG_LLM_ENGINE_API_KEY")
    add("--api", choices=("auto", "cog", "openai", "triton"), default="auto")
    add("--model", metavar="NAME", help="OpenAI: which model, if the server has several")
    add("--chat", action="store_true", help="send prompts through the chat template")
    add("--tokenizer", metavar="MODEL", help="to count tokens, if the server does not")
    add_input_flag(parser, "a field of every request, as JSON or text; null removes one")
    group = parser.add_argument_group("load")
    add = group.add_mutually_exclusive_group().add_argument
    streams = _checked(values.number(int, 1, 10**4), several=True)
    add("-c", "--concurrency", type=streams, default=[1, 8], metavar="N,N", help="default: 1,8")
    rates = _checked(values.number(float, 1e-3, 10**5), several=True)
    add("--rate", type=rates, metavar="R,R", help="requests a second, at random intervals")
    add = group.add_argument
    add("-n", "--requests", type=count, metavar="N", help="at each level; default: by the load")
    add("--input-tokens", type=count, default=64, metavar="N", help="default: 64")
    add("--output-tokens", type=count, default=128, metavar="N", help="default: 128")
    shared = _checked(values.number(int, 0, 10**7))
    add("--shared-prefix", type=shared, default=0, metavar="N", help="input tokens in common")
    add("--seed", type=int, metavar="N", help="repeat the prompts, which a cache may then have")
    seconds = _checked(values.number(float, 0.001, 1e7))
    add("--timeout", type=seconds, default=600, metavar="S", help="for one request; default: 600")
    add = parser.add_argument_group("output").add_argument
    add("--json", type=Path, metavar="FILE", help="write the figures; - prints them")
    add("--plot", type=Path, metavar="FILE", help="write a .png, .svg or .pdf")
    add("--force", action="store_true", help="replace those files if they exist")


def _fields(pairs: list[str]) -> dict[str, Any]:
    fields: dict[str, Any] = dict(split_pairs(pairs))
    for name, text in fields.items():
        with suppress(ValueError, RecursionError):
            fields[name] = json.loads(text)
    return fields


def _check_outputs(paths: list[Path], force: bool) -> None:
    if len({path.resolve() for path in paths}) < len(paths):
        raise InvalidArgument("--json and --plot must be different files.")
    for path in paths:
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise StorageError(f"Cannot write {path}. Name a file in a folder that exists.")
        if path.exists() and not force:
            raise InvalidArgument(f"{path} exists. Choose another name, or give --force.")


def _write(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from None


def _counter(tokenizer: str) -> Callable[[str], int]:
    from ..text.tokenizer import Tokenizer
    from ..weights.cache import Cache
    from ..weights.opening import open_sources

    settings = load_settings({"model": tokenizer, "tokenizer": tokenizer}, config=False)
    loaded = Tokenizer.load(open_sources(settings, Cache(settings.cache_root))[1].folder)
    return lambda text: len(loaded.encode(text))


async def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from ..bench import plot, report
    from ..bench.connect import connect
    from ..bench.load import Level
    from ..bench.run import measure
    from ..bench.targets import TargetOptions
    from ..bench.workload import Workload

    a = arguments
    prints_json = str(arguments.json) == "-"
    workload = Workload(a.input_tokens, a.output_tokens, a.shared_prefix, a.seed)
    levels = [Level(rate=r) for r in a.rate] if a.rate else [Level(n) for n in a.concurrency]
    if a.requests and not a.rate and a.requests < max(a.concurrency):
        raise InvalidArgument("--requests is below --concurrency, which would never be reached.")
    image_format = a.plot and plot.plot_format(a.plot)
    _check_outputs([path for path in (a.json, a.plot) if path and str(path) != "-"], a.force)
    target_options = TargetOptions(
        a.model, a.chat, _fields(a.input), a.tokenizer and _counter(a.tokenizer), a.timeout
    )
    with suppress(OSError, ValueError):  # each stream takes a descriptor
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    results: list[report.Object] = []
    table = sys.stderr if prints_json else sys.stdout
    url = public_url(a.url)
    async with connect(a.url, a.api, target_options) as target:
        logger.info("Loading %s, through the %s API.", url, target.name)
        try:
            async with aclosing(measure(target, workload, levels, a.requests)) as measured:
                async for result in measured:
                    if not results:
                        print(report.HEADER, file=table)
                    results.append(result)
                    print(report.table_row(result), file=table, flush=True)
                    for message, count in result["error_messages"].items():
                        logger.warning("%d failed: %s", count, message)
        finally:  # after Ctrl-C too, for the levels that have finished
            content = {report.MARK: report.FORMAT, "url": url, "api": target.name}
            text = json.dumps(content | asdict(workload) | {"levels": results}, indent=2) + "\n"
            if results and prints_json:
                print(text, end="")
            elif results and a.json:
                _write(a.json, text.encode())
            if results and a.plot:
                title = f"{url}: {a.input_tokens} tokens in, {a.output_tokens} out"
                _write(a.plot, plot.draw(results, title, image_format))
    return 1 if any(result["errors"] for result in results) else 0
