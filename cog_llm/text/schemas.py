"""Checking a JSON schema before an engine builds a grammar from it."""

import json
from collections.abc import Iterator
from typing import Any

from ..errors import InvalidSchema, LimitExceeded
from ..limits import MAX_NESTING, MAX_SCHEMA_BYTES, check_limit, json_size, text_size

# XGrammar, which the engines use, skips these without a word.
_UNENFORCED = frozenset(
    {"not", "if", "multipleOf", "uniqueItems", "contains", "minContains", "maxContains"}
    | {"dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"}
)
_SCHEMA_KEYS = ("items", "additionalProperties", "unevaluatedItems", "unevaluatedProperties")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")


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


def schema_text(schema: dict[str, Any]) -> str:
    """Return the schema as an engine takes it, if it is valid and can be enforced."""
    import jsonschema

    try:
        text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
        check_limit("json_schema", len(text.encode()), MAX_SCHEMA_BYTES, "bytes")
        jsonschema.Draft202012Validator.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise InvalidSchema(
            f"json_schema is invalid at {error.json_path[:200]!r}: {error.message[:200]}.",
            "json_schema",
        ) from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise InvalidSchema(f"json_schema is invalid: {error}.", "json_schema") from None
    for node in subschemas(schema):
        unenforced = [key for key in sorted(_UNENFORCED & node.keys()) if node[key] is not False]
        if len(node.get("allOf", ())) > 1:
            unenforced.append("allOf")
        if unenforced:
            raise InvalidSchema(
                f"The engine cannot enforce '{unenforced[0]}' in json_schema. Remove it, and "
                "check that rule on the output.",
                "json_schema",
            )
    return text


def subschemas(schema: object) -> Iterator[dict[str, Any]]:
    """Every schema in a valid schema, itself included."""
    if isinstance(schema, dict):
        yield schema
        children = [schema.get(key) for key in _SCHEMA_KEYS]
        children += [child for key in _SCHEMA_LISTS for child in schema.get(key, ())]
        children += [child for key in _SCHEMA_MAPS for child in schema.get(key, {}).values()]
        for child in children:
            yield from subschemas(child)
