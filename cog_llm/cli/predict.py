"""Run one prediction, as `cog run` does but without Docker."""

import argparse
import contextlib
import io
import sys
from collections.abc import AsyncIterator
from typing import Any

from ..config import Settings
from ..config.files import decode_text
from ..errors import InvalidArgument, PromptRequired
from ..request.inputs import Inputs, respelt
from ..request.options import SPELLINGS, Offered, offered_in
from .input_flags import add_input_flag, read_input_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="or - to read standard input")
    add_input_flag(
        parser,
        "a predictor input; lists and objects are JSON, and @FILE reads the value from a file",
    )


async def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from ..api.cog.predictor import predictor_class

    predictor = predictor_class()()
    inputs = read_input_flags(arguments.input, [*offered_in(Offered.COG), *SPELLINGS])
    if arguments.prompt is not None:
        if "prompt" in inputs:
            raise InvalidArgument("The prompt is given twice. Give it once.")
        inputs["prompt"] = arguments.prompt
        if arguments.prompt == "-":
            inputs["prompt"] = decode_text(sys.stdin.buffer.read(), "Standard input")
    _check_before_loading(inputs, settings)
    predictor.settings = settings
    await predictor.setup()
    try:
        async with contextlib.aclosing(predictor.run(**respelt(inputs))) as chunks:
            await _print(chunks)
    finally:
        await predictor.llm.close()
    return 0


def _check_before_loading(given: dict[str, Any], settings: Settings) -> None:
    inputs = Inputs.parse(given)
    template = inputs.prompt_template or settings.prompt_template
    if not (inputs.prompt.strip() or inputs.messages or template):
        raise PromptRequired('Give a prompt, as in: cog-llm predict "Why is the sky blue?"')


async def _print(chunks: AsyncIterator[str]) -> None:
    """Log lines wait for the end of the text, so that a terminal does not mix the two."""
    logs, printed = io.StringIO(), False
    try:
        with contextlib.redirect_stderr(logs):
            async for chunk in chunks:
                printed = True
                sys.stdout.buffer.write(chunk.encode())
                sys.stdout.buffer.flush()
    finally:
        if printed:
            print(flush=True)
        sys.stderr.write(logs.getvalue())
