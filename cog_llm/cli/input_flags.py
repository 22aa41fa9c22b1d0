"""`-i name=value`, as `cog run` takes it."""

import argparse
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..config.files import read_text
from ..config.values import typed_input
from ..errors import InvalidArgument, InvalidConfig, brief, suggest


def add_input_flag(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument(
        "-i", "--input", action="append", default=[], metavar="NAME=VALUE", help=meaning
    )


def split_pairs(pairs: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each NAME=VALUE."""
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not (name and equals):
            raise InvalidArgument(f"-i takes name=value, not {brief(pair)}.")
        yield name, text


def read_input_flags(pairs: Sequence[str], names: Collection[str]) -> dict[str, Any]:
    """Return the typed inputs that -i flags give. A list may be given in several flags."""
    inputs: dict[str, Any] = {}
    for written, text in split_pairs(pairs):
        name = written.strip().replace("-", "_")
        if name not in names:
            raise InvalidArgument(f"Unknown input {brief(name)}. {suggest(name, names)}")
        is_file = name == "image" and text.startswith("@")
        value = Path(text[1:]) if is_file else typed_input(name, expand(text))
        if name in inputs and not isinstance(value, list):
            raise InvalidArgument(f"{name} is given twice. Give it once.")
        inputs[name] = inputs.get(name, []) + value if isinstance(value, list) else value
    return inputs


def expand(text: str) -> str:
    """Replace @FILE by the file's text, and a leading @@ by @."""
    if not text.startswith("@") or text.startswith("@@"):
        return text.removeprefix("@")
    try:
        return read_text(Path(text[1:]))
    except InvalidConfig as error:
        raise InvalidArgument(f"{error.detail} For a value that starts with @, write @@.") from None
