"""The inputs that `-i` sets for every row, and that a column sets for one."""

import re
from functools import cache
from typing import Any

from ..api.cog.predictor import predictor_class
from ..api.cog.schema import input_schemas
from ..cli.input_flags import read_input_flags
from ..errors import InvalidArgument, brief
from ..request.inputs import Inputs, Range
from ..request.limits import MAX_CHOICES
from ..text.templates import parse_template
from .reading.records import Object

PROMPTS = ("prompt", "messages")
SAMPLES = Range(int, 1, MAX_CHOICES)

_BEYOND_THE_PREDICTOR: Object = {
    "n": {"type": "integer"},
    "stop_token_ids": {"type": "array", "items": {"type": "integer"}},
    "include_stop_str_in_output": {"type": "boolean"},
    "ignore_eos": {"type": "boolean"},
}
# A row that gives the first replaces the job's second, as well as the job's first.
_REPLACES = [("stop", "stop_sequences"), ("max_tokens", "max_new_tokens")]
_REPLACES += [("min_tokens", "min_new_tokens")]
_REPLACES += [(second, first) for first, second in _REPLACES] + [("messages", "prompt_template")]


@cache
def schemas() -> Object:
    return input_schemas(predictor_class().run) | _BEYOND_THE_PREDICTOR


def read_defaults(pairs: list[str]) -> Object:
    """Checked now, so that a mistake is one error rather than one for each row."""
    defaults = read_input_flags(pairs, schemas())
    for name in defaults.keys() & PROMPTS:
        raise InvalidArgument(f"{name} comes from each row. For text around it, use --template.")
    defaults = {name: _listed(name, value) for name, value in defaults.items()}
    SAMPLES.check("n", defaults.get("n", 1))
    Inputs.parse({name: value for name, value in defaults.items() if name != "n"})
    parse_template(defaults.get("prompt_template", ""))
    return defaults


def read_cell(name: str, text: str) -> Any:
    """A table's cell, typed as `-i` types it."""
    kind, trimmed = schemas()[name].get("type"), text.strip()
    if kind == "integer" and re.fullmatch(r"\d{1,3}([.,]\d{3})+", trimmed):
        raise InvalidArgument(f"{name} is {brief(text)}. Write it with digits alone.", name)
    if kind == "number" and re.fullmatch(r"-?(\d+,\d{1,2}|0,\d+)", trimmed):
        text = trimmed.replace(",", ".")
    # A cell is data, so a leading @ must never read a file.
    escaped = f"@{text}" if text.startswith("@") else text
    return _listed(name, read_input_flags([f"{name}={escaped}"], schemas())[name])


def _listed(name: str, value: Any) -> Any:
    return [value] if name == "stop_token_ids" and isinstance(value, int) else value


def merged(defaults: Object, own: Object) -> Object:
    replaced = {second for first, second in _REPLACES if first in own}
    return {name: value for name, value in defaults.items() if name not in replaced} | own
