"""Run one prediction, as `cog run` does but without Docker."""

import argparse
import contextlib
import dataclasses
import io
import json
import os
import sys
from collections.abc import AsyncIterator
from typing import Any

from ..config import Settings
from ..config.files import decode_text
from ..errors import InvalidArgument, PromptRequired
from ..request.inputs import Inputs
from .input_flags import add_input_flag
from .projects import open_project


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "prompt", nargs="?", metavar="PROMPT", help="the prompt, or - to read standard input"
    )
    add_input_flag(
        parser,
        "a predictor input; lists and objects are JSON, and @FILE reads the value from a file",
    )


async def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from ..cog.in_process import outputs, set_up
    from ..cog.schema import input_schemas
    from .predictor_inputs import check_inputs, is_built_in, read_inputs

    project = open_project(arguments)
    schemas = input_schemas(project.run)
    inputs = read_inputs(arguments.input, schemas)
    if arguments.prompt is not None:
        if "prompt" not in schemas:
            raise InvalidArgument(
                f"This predictor has no `prompt`. Give -i name=value for: {', '.join(schemas)}."
            )
        if "prompt" in inputs:
            raise InvalidArgument("The prompt is given twice. Give it once.")
        inputs["prompt"] = arguments.prompt
        if arguments.prompt == "-":
            inputs["prompt"] = decode_text(sys.stdin.buffer.read(), "Standard input")
    check_inputs(inputs, schemas)
    if "messages" in schemas and all(is_built_in(name, schemas) for name in schemas):
        _check_before_loading(inputs, settings)
    async with set_up(project, settings), contextlib.aclosing(outputs(project, inputs)) as chunks:
        await _print(chunks)
    return 0


def _check_before_loading(given: dict[str, Any], settings: Settings) -> None:
    """Refuse bad inputs of the built-in kind before the model is loaded."""
    inputs = Inputs.parse(given)
    template = inputs.prompt_template or settings.prompt_template
    if not (inputs.prompt.strip() or inputs.messages or template):
        raise PromptRequired('Give a prompt, as in: cog-llm predict "Why is the sky blue?"')


async def _print(chunks: AsyncIterator[Any]) -> None:
    """Print the output as it comes, and the log after it, so that a terminal does not mix them."""
    logs = io.StringIO()
    printed = False
    try:
        with contextlib.redirect_stderr(logs):
            async for chunk in chunks:
                is_first = not printed
                printed = True
                sys.stdout.buffer.write(_format_output(chunk, is_first).encode())
                sys.stdout.buffer.flush()
    finally:
        if printed:
            print(flush=True)
        sys.stderr.write(logs.getvalue())


def _format_output(output: Any, is_first: bool) -> str:
    """Return text as it is, and anything else on a line of its own: a file's path, or JSON."""
    if isinstance(output, str):
        return output
    is_file = isinstance(output, os.PathLike)
    line = str(output) if is_file else json.dumps(output, ensure_ascii=False, default=_jsonable)
    return line if is_first else f"\n{line}"


def _jsonable(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return value.model_dump() if hasattr(value, "model_dump") else str(value)
