"""Checking `engine_args` against what an engine takes."""

from collections.abc import Mapping
from typing import Any

from ..config.values import Reader
from ..errors import CogLLMError, UnexpectedEngineArg, brief, suggest


def read_engine_args(
    engine: str, given: Mapping[str, Any], readers: Mapping[str, Reader]
) -> dict[str, Any]:
    """Return each argument as its reader parses it, and refuse those that have none."""
    args = {}
    for key, value in given.items():
        if key not in readers:
            raise UnexpectedEngineArg(
                f"The {engine} engine has no option {brief(key)}. {suggest(key, readers)}"
            )
        try:
            if value is not None:
                args[key] = readers[key](value)
        except CogLLMError as error:
            raise UnexpectedEngineArg(f"{key} in engine_args: {error.detail}") from None
        except ValueError as error:
            raise UnexpectedEngineArg(f"{key} in engine_args {error}") from None
    return args
