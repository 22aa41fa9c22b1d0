"""The `cog-llm` command."""

import argparse
import asyncio
import io
import os
import signal
import sys
from collections.abc import Coroutine, Sequence
from typing import Any, NoReturn

from .. import __version__
from ..config import Settings, load_settings
from ..config.settings import SETTINGS
from ..errors import CogLLMError, InvalidArgument, UserError, suggest
from ..system.log import logger, show_logs
from ..system.net import redact
from . import batch, bench, cache, chat, doctor, init, pack, predict, serve

_COMMANDS = {
    "predict": predict,
    "chat": chat,
    "init": init,
    "serve": serve,
    "batch": batch,
    "bench": bench,
    "pack": pack,
    "doctor": doctor,
    "cache": cache,
}
_FLAGS = {name: "--" + name.replace("_", "-") for name in SETTINGS}


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidArgument(f"{redact(message)}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(
        prog="cog-llm", description="Serve a language model through Cog and Triton."
    )
    parser.add_argument("--version", action="version", version=f"cog-llm {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        if module is bench:  # it runs no model
            continue
        group = command.add_argument_group(
            "settings", "Each is also a key of config.yaml, and a COG_LLM_<NAME> variable."
        )
        group.add_argument("--config", metavar="FILE", help="default: ./config.yaml")
        for setting, about in SETTINGS.items():
            group.add_argument(_FLAGS[setting], metavar="X", help=about["meaning"])
    return parser


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, Settings]:
    arguments, unknown = _parser().parse_known_args(argv)
    for word in unknown:
        if word.startswith("--"):
            name = word.partition("=")[0]
            flags = [f"--{key.replace('_', '-')}" for key in vars(arguments)]
            hint = suggest(name, flags)
            if arguments.command in ("predict", "chat", "batch"):
                hint = f"{hint if hint.endswith('?') else ''} Inputs go as -i name=value.".strip()
            raise InvalidArgument(f"Unknown flag {name!r}. {hint}")
    if arguments.command == "cache":  # argparse leaves the names that follow a flag
        arguments.names += unknown
    elif unknown:
        raise InvalidArgument("Too many arguments. Put quotes around text that has spaces in it.")
    if arguments.command == "bench":
        return arguments, Settings()
    if arguments.command == "init":
        return arguments, init.read_settings(arguments)
    flags_given = {name: getattr(arguments, name) for name in SETTINGS}
    flags_given["model"] = getattr(arguments, "source", None) or arguments.model
    return arguments, load_settings(flags_given, config=arguments.config)


async def _until_signalled(command: Coroutine[Any, Any, int]) -> int:
    """A signal cancels the command, which then cleans up. A second one cuts that short."""
    task = asyncio.create_task(command)
    received: list[int] = []

    def interrupt(number: int) -> None:
        received.append(number)
        task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
    try:
        return await task
    except asyncio.CancelledError:
        return 128 + received[0]
    except CogLLMError as error:
        return _report(error)  # now, since closing the loop waits for its threads


def _report(error: CogLLMError) -> int:
    logger.error("%s", error)
    return 2 if isinstance(error, UserError) else 1


def main(argv: Sequence[str] | None = None) -> int:
    show_logs()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path in a report may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments, settings = _parse(argv)
        show_logs(settings.log_level)
        command = _COMMANDS[arguments.command]
        with asyncio.Runner(loop_factory=getattr(command, "new_event_loop", None)) as runner:
            return runner.run(_until_signalled(command.run(arguments, settings)))
    except CogLLMError as error:
        return _report(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
