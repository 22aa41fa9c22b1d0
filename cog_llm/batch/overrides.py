"""The inputs that `-i` sets for every row, and that a column sets for one."""

import re
from typing import Any

from ..config.values import typed_input
from ..errors import InvalidArgument, brief
from ..request.inputs import Inputs
from ..request.options import SAMPLES, TYPES
from ..text.templates import parse_template
from .reading.records import Object

PROMPTS = ("prompt", "messages")
# Tokenised data sets keep prompt_ids beside the text.
NAMES = frozenset({*TYPES, "n"} - {"prompt_ids"})


def check_defaults(defaults: Object) -> None:
    """Checked now, so that a mistake is one error rather than one for each row."""
    for name in defaults.keys() & PROMPTS:
        raise InvalidArgument(f"{name} comes from each row. For text around it, use --template.")
    SAMPLES.check("n", defaults.get("n", 1))
    Inputs.parse({name: value for name, value in defaults.items() if name != "n"})
    parse_template(defaults.get("prompt_template", ""))


def read_cell(name: str, text: str) -> Any:
    """A table's cell, typed as `-i` types it, and with numbers as spreadsheets write them."""
    kind = TYPES.get(name, SAMPLES).schema.get("type")
    trimmed = text.strip()
    if kind == "integer" and re.fullmatch(r"\d{1,3}([.,]\d{3})+", trimmed):
        raise InvalidArgument(f"{name} is {brief(text)}. Write it with digits alone.", name)
    if kind == "number" and re.fullmatch(r"-?(\d+,\d{1,2}|0,\d+)", trimmed):
        text = trimmed.replace(",", ".")
    return typed_input(name, text)


def read_value(name: str, value: Any) -> Any:
    """A JSON row's value. It may be a cell's text, as in our own output for a table."""
    kind = TYPES.get(name, SAMPLES).schema.get("type", "string")
    if not isinstance(value, str) or kind == "string":
        return value
    if name == "stop" and not re.match(r'\s*\[\s*"', value):
        return value
    return read_cell(name, value) if value.strip() else None
