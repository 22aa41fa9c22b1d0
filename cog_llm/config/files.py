"""Reading the files that people write, however their editor saved them."""

import json
import re
from pathlib import Path
from typing import Any

import webencodings
import yaml

from ..errors import CorruptWeights, InvalidConfig

_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


def decode_text(data: bytes, source: object) -> str:
    """Decode UTF-8, or what a byte-order mark says, and refuse anything else."""
    try:
        text: str = webencodings.decode(data, webencodings.UTF8, errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InvalidConfig(f"{source}, line {line} is not UTF-8. Save it as UTF-8.") from None
    if "\0" in text:  # as UTF-16 without its mark has
        raise InvalidConfig(f"{source} has NUL characters, so it is not UTF-8. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise InvalidConfig(f"Cannot read {path}: {error.strerror}.") from None


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, so that `revision: 0123456` and a stop of `no` stay as written."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [resolver for resolver in resolvers if resolver[0] in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def parse_yaml(
    text: str, source: str, unchecked: tuple[str, ...] = (), loader: Any = _TextLoader
) -> Any:
    """Parse YAML with its scalars as text. Keys may repeat only below those in `unchecked`."""
    match = re.search(r"^ *(?:[\w-]+:)?[\xa0\u3000]", text, re.MULTILINE)
    if match:
        line = text.count("\n", 0, match.end()) + 1
        raise InvalidConfig(f"{source}, line {line}: replace the non-breaking space by a space.")
    try:
        _refuse_repeats(yaml.compose(text, _TextLoader), source, unchecked, depth=2)
        return yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        line = mark.line + 1 if mark else 1
        advice = "Check the indentation, and put quotes around text that has : # { or [ in it."
        if "'`'" in str(error.problem):
            advice = "Remove the Markdown fence (```), or put quotes around that text."
        elif "\\t" in str(error.problem):
            advice = "Use spaces instead of tabs."
        raise InvalidConfig(f"{source}, line {line}: {error.problem}. {advice}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InvalidConfig(f"{source} is not YAML: {reason}. Save it as plain text.") from None


def _refuse_repeats(node: Any, source: str, unchecked: tuple[str, ...], depth: int) -> None:
    if not isinstance(node, yaml.MappingNode) or not depth:
        return
    lines: dict[str, int] = {}
    for key, value in node.value:
        line = key.start_mark.line + 1
        if str(key.value) in lines:
            raise InvalidConfig(
                f"{source} sets {key.value!r} twice, on lines {lines[str(key.value)]} and {line}. "
                "Keep one."
            )
        lines[str(key.value)] = line
        if key.value not in unchecked:
            _refuse_repeats(value, source, (), depth - 1)


def read_model_json(path: Path) -> dict[str, Any]:
    """Read one of a model's JSON files, or return nothing if it has no such file."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(read_text(path))
    except InvalidConfig as error:
        raise CorruptWeights(error.detail) from None
    except ValueError as error:
        raise CorruptWeights(f"{path} is not JSON: {error}. Fix it or fetch it again.") from None
    if not isinstance(content, dict):
        raise CorruptWeights(f"{path} must hold a JSON object. Fix it or fetch it again.")
    return content
