"""Load a Cog, OpenAI-compatible or Triton server, and report its speed and latency."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..bench import plot, report
from ..bench.load import Level
from ..bench.workload import Workload
from ..config import Settings, load_settings, values
from ..errors import InvalidArgument, StorageError
from ..system.log import logger
from ..system.net import public_url
from ..system.resource_errors import raise_descriptor_limit
from .input_flags import add_input_flag, split_pairs


def _flag_type(read: values.Reader, *, several: bool = False) -> Callable[[str], Any]:
    """Make an argparse type of a setting's reader. `several` takes a list with commas."""

    def convert(text: str) -> Any:
        try:
            return [read(part.strip()) for part in text.split(",")] if several else read(text)
        except (ValueError, InvalidArgument) as error:
            reason = getattr(error, "detail", str(error)).removeprefix("it ").removesuffix(".")
            raise argparse.ArgumentTypeError(reason) from None

    return convert


_STDOUT = Path("-")
_URL = _flag_type(values.url)
_COUNT = _flag_type(values.number(int, 1, 10**7))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", type=_URL, help="the server; a key goes in COG_LLM_ENGINE_API_KEY")
    add("--api", choices=("auto", "cog", "openai", "triton"), default="auto", help="default: auto")
    add("--model", metavar="NAME", help="which model, if an OpenAI-style server has several")
    add("--chat", action="store_true", help="send prompts through the chat template")
    add("--tokenizer", metavar="MODEL", help="to count tokens, if the server does not")
    add_input_flag(parser, "a field of every request, as JSON or text; null removes one")

    load = parser.add_argument_group("load", "Each number of streams, or each rate, is one level.")
    add = load.add_mutually_exclusive_group().add_argument
    streams = _flag_type(values.number(int, 1, 10**4), several=True)
    text = "streams at once (default: 1,8)"
    add("-c", "--concurrency", type=streams, default=[1, 8], metavar="N,N", help=text)
    rates = _flag_type(values.number(float, 1e-3, 10**5), several=True)
    add("--rate", type=rates, metavar="R,R", help="requests a second, at random intervals")
    add = load.add_argument
    text = "at each level (default: 2 for each stream, or 20 seconds' worth; at least 8)"
    add("-n", "--requests", type=_COUNT, metavar="N", help=text)
    add("--input-tokens", type=_COUNT, default=64, metavar="N", help="per prompt (default: 64)")
    add("--output-tokens", type=_COUNT, default=128, metavar="N", help="per reply (default: 128)")
    shared = _flag_type(values.number(int, 0, 10**7))
    text = "input tokens that all prompts share (default: 0)"
    add("--shared-prefix", type=shared, default=0, metavar="N", help=text)
    add("--seed", type=int, metavar="N", help="repeat the prompts, which a cache may then have")
    seconds = _flag_type(values.number(float, 0.001, 1e7))
    add(
        "--timeout", type=seconds, default=600, metavar="SECONDS", help="per request (default: 600)"
    )

    add = parser.add_argument_group("output").add_argument
    add("--json", type=Path, metavar="FILE", help="write the figures; - prints them")
    add("--plot", type=Path, metavar="FILE", help="write a .png, .svg or .pdf")
    add("--force", action="store_true", help="replace those files if they exist")


def _fields(pairs: list[str]) -> dict[str, Any]:
    """Read -i flags: each value as JSON, or else as text."""
    fields: dict[str, Any] = dict(split_pairs(pairs))
    for name, text in fields.items():
        with suppress(ValueError, RecursionError):
            fields[name] = json.loads(text)
    return fields


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Refuse before the run what could not be written after it."""
    if arguments.plot:
        plot.plot_format(arguments.plot)
    paths = [path for path in (arguments.json, arguments.plot) if path and path != _STDOUT]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InvalidArgument("--json and --plot must be different files.")
    for path in paths:
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise StorageError(f"Cannot write {path}. Name a file in a folder that exists.")
        if path.exists() and not arguments.force:
            raise InvalidArgument(f"{path} exists. Choose another name, or give --force.")


def _write(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from None


def _token_counter(tokenizer: str) -> Callable[[str], int]:
    from ..text.tokenizer import Tokenizer
    from ..weights.cache import Cache
    from ..weights.from_settings import open_sources

    settings = load_settings({"model": tokenizer, "tokenizer": tokenizer}, config=False)
    loaded = Tokenizer.load(open_sources(settings, Cache(settings.cache_root))[1].folder)
    return lambda text: len(loaded.encode(text))


def _levels(arguments: argparse.Namespace) -> list[Level]:
    if arguments.rate:
        return [Level(rate=rate) for rate in arguments.rate]
    if arguments.requests and arguments.requests < max(arguments.concurrency):
        raise InvalidArgument("--requests is below --concurrency, which would never be reached.")
    return [Level(streams) for streams in arguments.concurrency]


def _save(
    results: list[report.Object], api: str, workload: Workload, arguments: argparse.Namespace
) -> None:
    """Write what --json and --plot ask for."""
    url = public_url(arguments.url)
    content = {report.MARK: report.FORMAT, "url": url, "api": api}
    text = json.dumps(content | asdict(workload) | {"levels": results}, indent=2) + "\n"
    if arguments.json == _STDOUT:
        print(text, end="")
    elif arguments.json:
        _write(arguments.json, text.encode())
    if arguments.plot:
        title = f"{url}: {workload.input_tokens} tokens in, {workload.output_tokens} out"
        _write(arguments.plot, plot.draw(results, title, plot.plot_format(arguments.plot)))


async def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from ..bench.connect import connect
    from ..bench.run import measure
    from ..bench.targets import TargetOptions

    workload = Workload(
        arguments.input_tokens, arguments.output_tokens, arguments.shared_prefix, arguments.seed
    )
    levels = _levels(arguments)
    _check_outputs(arguments)
    options = TargetOptions(
        model=arguments.model,
        chat=arguments.chat,
        fields=_fields(arguments.input),
        count_tokens=_token_counter(arguments.tokenizer) if arguments.tokenizer else None,
        timeout=arguments.timeout,
    )
    raise_descriptor_limit()  # each stream takes one
    results: list[report.Object] = []
    table = sys.stderr if arguments.json == _STDOUT else sys.stdout
    async with connect(arguments.url, arguments.api, options) as target:
        logger.info("Loading %s, through the %s API.", public_url(arguments.url), target.name)
        try:
            async with aclosing(measure(target, workload, levels, arguments.requests)) as measured:
                async for result in measured:
                    if not results:
                        print(report.HEADER, file=table)
                    results.append(result)
                    print(report.table_row(result), file=table, flush=True)
                    for message, count in result["error_messages"].items():
                        logger.warning("%d failed: %s", count, message)
        finally:  # after Ctrl-C too, for the levels that have finished
            if results:
                _save(results, target.name, workload, arguments)
    return 1 if any(result["errors"] for result in results) else 0
