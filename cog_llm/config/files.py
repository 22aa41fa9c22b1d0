"""Reading the files that people write, however their editor saved them."""

import codecs
import contextlib
import json
import re
from pathlib import Path
from typing import Any

import yaml

from ..errors import CorruptWeights, InvalidConfig

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


def guess_encoding(start: bytes) -> str:
    """The Unicode encoding of a file that starts with these bytes."""
    for bom, encoding in _BOMS:
        if start.startswith(bom):
            return encoding
    if start[:2].count(0) == 1:
        return "utf-16-le" if start[0] else "utf-16-be"
    return "utf-8-sig"


def decode_text(data: bytes, source: object) -> str:
    encoding = guess_encoding(data)
    # What is not UTF-8 and has no mark was most likely saved on Windows.
    for attempt in (encoding, "cp1252") if encoding == "utf-8-sig" else (encoding,):
        with contextlib.suppress(UnicodeDecodeError):
            text = data.removeprefix(codecs.BOM_UTF8).decode(attempt)
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InvalidConfig(f"{source} is not text. Save it as UTF-8.")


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
    """One of a model's JSON files, or nothing if it has no such file."""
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
