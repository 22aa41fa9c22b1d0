"""Turning `engine_args` into llama-server's flags."""

import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import UnexpectedEngineArg
from ..servers.launching import as_word


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def flag_words(key: str, value: Any) -> list[str]:
    """Return an argument's words. The server has no `--flag=value`."""
    if isinstance(value, bool):
        return [_flag(key)] if value else []
    word = ",".join(map(as_word, value)) if isinstance(value, list | tuple) else as_word(value)
    if "\0" in word:
        raise UnexpectedEngineArg(f"{key} in engine_args has a value that cannot be passed.")
    return [_flag(key), word]


def with_switches_spelt(args: Mapping[str, Any], program: Path) -> dict[str, Any]:
    """Return the arguments with true and false in the form that this build has for each.

    A switch may take `on` and `off`, have a `--no-` twin, or be off unless it is given.
    """
    if not any(isinstance(value, bool) for value in args.values()):
        return dict(args)
    usage = subprocess.run(
        [program, "--help"],
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
    ).stdout
    spelt: dict[str, Any] = {}
    for key, value in args.items():
        spelt |= _switch(key, value, usage) if isinstance(value, bool) else {key: value}
    return spelt


def _switch(key: str, is_on: bool, usage: str) -> dict[str, Any]:
    """Return the arguments that turn one switch on or off, going by the server's `usage`."""
    placeholder = _placeholder(key, usage)
    if placeholder is None:
        raise UnexpectedEngineArg(f"llama-server has no flag {_flag(key)}. Fix engine_args.")
    if "on|off" in placeholder:
        return {key: "on" if is_on else "off"}
    if placeholder:
        raise UnexpectedEngineArg(f"{key} in engine_args takes {placeholder}, not true or false.")
    twin = key.removeprefix("no_") if key.startswith("no_") else f"no_{key}"
    if not is_on and _placeholder(twin, usage) == "":
        return {key: False, twin: True}
    return {key: is_on}


def _placeholder(key: str, usage: str) -> str | None:
    """Return what stands for the flag's value: nothing for a switch, and None for no flag."""
    other = r"-[\w-]+"
    line = rf"^(?:{other}, +)*{re.escape(_flag(key))}(?:, +{other})*(?: (\S+)|  |$)"
    found = re.search(line, usage, re.MULTILINE)
    return None if found is None else found[1] or ""
