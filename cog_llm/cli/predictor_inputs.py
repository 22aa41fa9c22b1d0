"""`-i name=value` for any predictor, typed and checked by its signature."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import cog
import jsonschema

from ..cog.schema import Schema, is_required
from ..config.values import as_number, flag
from ..errors import InvalidArgument, brief, suggest
from ..request.inputs import resolve_aliases
from ..request.options import ALIASES, TYPES
from .input_flags import expand, read_input_flags, split_pairs

_CONSTRAINTS = (
    "type",
    "items",
    "format",
    "minimum",
    "maximum",
    "enum",
    "pattern",
    "minLength",
    "maxLength",
)


def is_built_in(name: str, schemas: Mapping[str, Schema]) -> bool:
    """Say whether the predictor declares the input as the built-in one does."""
    if name in ALIASES and name not in schemas:
        target = ALIASES[name][0] or "json_schema"
        return target in schemas and is_built_in(target, schemas)
    if name not in schemas or name not in TYPES:
        return False
    forms = [schemas[name]]
    if TYPES[name].cog_alternative:
        forms = schemas[name].get("anyOf", forms)
    own = TYPES[name].schema
    return any(all(form.get(key) == own.get(key) for key in _CONSTRAINTS) for form in forms)


def read_inputs(pairs: Sequence[str], schemas: Mapping[str, Schema]) -> dict[str, Any]:
    """Parse the `-i` flags. An input that takes a list may be given several times."""
    built_in: list[str] = []
    own: dict[str, Any] = {}
    for written, text in split_pairs(pairs):
        name = written.strip().replace("-", "_")
        if is_built_in(name, schemas):
            built_in.append(f"{name}={text}")
        elif name not in schemas:
            raise InvalidArgument(f"Unknown input {brief(name)}. {suggest(name, schemas)}")
        elif name in own and schemas[name].get("type") != "array":
            raise InvalidArgument(f"{name} is given twice. Give it once.")
        else:
            value = _parse_value(name, text, schemas[name])
            own[name] = own[name] + value if name in own else value
    given = read_input_flags(built_in, TYPES)
    checked = resolve_aliases(given)  # so that a bad value is refused before the model loads
    if given.keys() - schemas.keys():  # vLLM's names, which no signature has
        given = {name: v for name, v in checked.items() if name in schemas}
    return own | given


def check_inputs(inputs: Mapping[str, Any], schemas: Mapping[str, Schema]) -> None:
    """Check the predictor's own inputs against its signature, as Cog's server would."""
    for name, schema in schemas.items():
        if name not in inputs:
            if is_required(schema):
                raise InvalidArgument(f"{name} is required. Add -i {name}=VALUE.", name)
        elif "format" not in schema.get("items", schema) and not is_built_in(name, schemas):
            for error in jsonschema.Draft7Validator(schema).iter_errors(inputs[name]):
                raise InvalidArgument(f"{name} is invalid: {error.message[:300]}.", name)


def _parse_value(name: str, text: str, schema: Schema) -> Any:
    kind = schema.get("type")
    if schema.get("format") == "uri":
        path = cog.Path(text.removeprefix("@"))
        if not path.is_file():
            raise InvalidArgument(f"{name} takes @FILE, and {brief(str(path))} is no file.", name)
        return path
    if kind == "array" and not text.lstrip().startswith("["):
        return [_parse_value(name, text, schema["items"])]
    text = expand(text)
    if kind == "string":
        return cog.Secret(text) if schema.get("x-cog-secret") else text
    if kind in ("integer", "number"):
        return as_number(text)
    try:
        return flag(text) if kind == "boolean" else json.loads(text)
    except (ValueError, RecursionError) as error:
        if "anyOf" in schema:
            return text
        problem = error if kind == "boolean" else f"must be JSON, not {brief(text, 30)}"
        raise InvalidArgument(f"{name} {problem}.", name) from None
