"""Checking a JSON schema before an engine builds a grammar from it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from ..errors import InvalidSchema, LimitExceeded, brief
from .limits import MAX_NESTING, MAX_SCHEMA_BYTES, check_limit, json_size, text_size

ANY_OBJECT = {"type": "object", "additionalProperties": True}

# XGrammar, which the engines use, skips these with only a warning in its own log.
# https://github.com/mlc-ai/xgrammar/blob/main/cpp/json_schema_converter.cc
_UNENFORCED = frozenset(
    {"not", "if", "multipleOf", "uniqueItems", "contains", "minContains", "maxContains"}
    | {"dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"}
)
_SCHEMA_KEYS = ("items", "additionalProperties", "unevaluatedItems", "unevaluatedProperties")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")


@dataclass(frozen=True, slots=True)
class Grammar:
    """What an engine constrains a reply to."""

    kind: Literal["json_schema", "regex"]
    text: str


def read_schema(schema: object) -> dict[str, Any]:
    """The quick checks: take an object or its JSON text, within the limits."""
    if isinstance(schema, str):
        check_limit("json_schema", text_size("json_schema", schema), MAX_SCHEMA_BYTES, "bytes")
        try:
            schema = json.loads(schema)
        except ValueError as error:
            raise InvalidSchema(f"json_schema is not JSON: {error}.", "json_schema") from None
        except RecursionError:
            raise LimitExceeded(
                f"json_schema is nested more than {MAX_NESTING} deep. Flatten it.", "json_schema"
            ) from None
    if not isinstance(schema, dict):
        raise InvalidSchema(
            'json_schema must be an object such as {"type": "object"}.', "json_schema"
        )
    check_limit("json_schema", json_size("json_schema", schema), MAX_SCHEMA_BYTES, "bytes")
    return schema


def check_valid(schema: dict[str, Any]) -> str:
    """Return a valid schema as an engine takes it."""
    try:
        text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
    except ValueError as error:
        raise InvalidSchema(f"The schema is invalid: {error}.", "json_schema") from None
    check_limit("json_schema", len(text.encode()), MAX_SCHEMA_BYTES, "bytes")
    if problem := _problem(text):
        raise InvalidSchema(f"The schema is invalid{problem}.", "json_schema")
    return text


@lru_cache(maxsize=64)  # checking takes most of a millisecond for each field
def _problem(text: str) -> str | None:
    import jsonschema

    no_formats = jsonschema.FormatChecker(())  # Python is no judge of a grammar's patterns
    try:
        jsonschema.Draft202012Validator.check_schema(json.loads(text), format_checker=no_formats)
    except jsonschema.SchemaError as error:
        return f" at {error.json_path[:200]!r}: {error.message[:200]}"
    except RecursionError:
        return ": it is nested too deep"
    return None


def schema_text(schema: dict[str, Any]) -> str:
    """The same, if the schema can be enforced too."""
    text = check_valid(schema)
    for node in subschemas(schema):
        unenforced = [key for key in sorted(_UNENFORCED & node.keys()) if node[key] is not False]
        if len(node.get("allOf", ())) > 1:
            unenforced.append("allOf")
        if missing := set(node.get("required", ())) - node.get("properties", {}).keys():
            raise InvalidSchema(
                f"The schema requires {brief(min(missing))}, so list it under `properties` too.",
                "json_schema",
            )
        if "$ref" in node and not _resolves(node["$ref"], schema):
            raise InvalidSchema(
                f"The $ref {brief(node['$ref'])} does not lead to a part of the schema. Put what "
                "it names under $defs.",
                "json_schema",
            )
        if unenforced:
            raise InvalidSchema(
                f"The engine cannot enforce '{unenforced[0]}' in a schema. Remove it, and "
                "check that rule on the output.",
                "json_schema",
            )
    return text


def _resolves(reference: str, schema: dict[str, Any]) -> bool:
    start, *keys = reference.split("/")
    node: Any = schema
    for key in keys:
        node = node.get(key) if isinstance(node, dict) else None
    return start == "#" and node is not None


def subschemas(schema: object) -> Iterator[dict[str, Any]]:
    """Every schema in a valid schema, itself included."""
    if isinstance(schema, dict):
        yield schema
        children = [schema.get(key) for key in _SCHEMA_KEYS]
        children += [child for key in _SCHEMA_LISTS for child in schema.get(key, ())]
        children += [child for key in _SCHEMA_MAPS for child in schema.get(key, {}).values()]
        for child in children:
            yield from subschemas(child)
