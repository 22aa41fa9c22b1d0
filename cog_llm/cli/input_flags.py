"""`-i name=value`, typed by the predictor's signature as `cog run` does it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config import values
from ..config.files import read_text
from ..errors import InvalidArgument, InvalidConfig, brief, suggest


def read_input_flags(pairs: Sequence[str], schemas: Mapping[str, Any]) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        name = name.strip().replace("-", "_")
        if not equals:
            raise InvalidArgument(f"-i takes name=value, not {brief(pair)}.")
        if name not in schemas:
            raise InvalidArgument(f"Unknown input {brief(name)}. {suggest(name, schemas)}")
        if schemas[name].get("format") == "uri" and text.startswith("@"):
            value: Any = Path(text[1:])
        else:
            value = _typed(name, _expand(text), schemas[name])
        if name in inputs and not isinstance(value, list):
            raise InvalidArgument(f"{name} is given twice. Give it once.")
        inputs[name] = inputs.get(name, []) + value if isinstance(value, list) else value
    return inputs


def _expand(text: str) -> str:
    if not text.startswith("@") or text.startswith("@@"):
        return text.removeprefix("@")
    try:
        return read_text(Path(text[1:]))
    except InvalidConfig as error:
        raise InvalidArgument(f"{error.detail} For a value that starts with @, write @@.") from None


def _typed(name: str, text: str, schema: Mapping[str, Any]) -> Any:
    kind = schema.get("type")
    if kind in ("integer", "number"):
        return values.as_number(text)
    if kind not in ("boolean", "array", "object"):
        return text
    is_texts = schema.get("items") == {"type": "string"}
    try:
        value = values.flag(text) if kind == "boolean" else json.loads(text)
    except (ValueError, RecursionError) as error:
        if is_texts:
            return [text]
        problem = error if kind == "boolean" else f"must be JSON, not {brief(text, 30)} ({error})"
        raise InvalidArgument(f"{name} {problem}.", name) from None
    if is_texts and not (isinstance(value, list) and all(isinstance(v, str) for v in value)):
        return [text]
    return [value] if kind == "array" and isinstance(value, dict) else value
