"""A simplified schema without what other servers' XGrammar refuses, skips or is slow with.

https://github.com/mlc-ai/xgrammar/blob/main/cpp/json_schema_converter.cc
"""

import math

from .patterns import MAX_COUNT, string_pattern
from .schema_versions import Schema, rewritten

_FORMATS = {"date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_FORMATS |= {"uri", "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"}
_MAX_BOUND = 2**31 - 1


def to_portable(schema: Schema) -> Schema:
    """Loosen a simplified schema to what XGrammar does well."""
    result: Schema = rewritten(schema, _loosen)
    return result


def _loosen(node: Schema) -> Schema:
    for noun in ("Length", "Items", "Properties"):
        if node.get(f"max{noun}", 0) > MAX_COUNT:
            del node[f"max{noun}"]
        if node.get(f"min{noun}", 0) > MAX_COUNT:
            node[f"min{noun}"] = MAX_COUNT
    match node.get("type"):
        case "string":
            return _loosen_string(node)
        case "object":
            return _loosen_object(node)
        case "integer" | "number":
            return _loosen_number(node)
    return node


def _loosen_string(node: Schema) -> Schema:
    """Keep just one of a pattern, a format and the lengths, since XGrammar takes no more."""
    pattern = string_pattern(node.pop("pattern", ""))
    format_name = node.pop("format", None)
    definitions = {"$defs": node["$defs"]} if "$defs" in node else {}
    if pattern:
        return {"type": "string", "pattern": pattern} | definitions
    if format_name in _FORMATS:
        return {"type": "string", "format": format_name} | definitions
    return node


def _loosen_object(node: Schema) -> Schema:
    """Drop the rules for keys, and let any extra key have the value of any of their patterns."""
    node.pop("propertyNames", None)
    extras = list(node.pop("patternProperties", {}).values())
    if node.get("additionalProperties", False) is not False:
        extras.append(node["additionalProperties"])
    if node["properties"] or not extras:
        node.pop("minProperties", None)
        node.pop("maxProperties", None)
    else:
        del node["properties"]
    if not extras:
        node["additionalProperties"] = False
    elif len(extras) == 1:
        node["additionalProperties"] = extras[0] or True
    else:
        node["additionalProperties"] = {"anyOf": extras}
    return node


def _loosen_number(node: Schema) -> Schema:
    node.pop("multipleOf", None)
    for keyword, to_integer in (
        ("minimum", math.ceil),
        ("exclusiveMinimum", math.floor),
        ("maximum", math.floor),
        ("exclusiveMaximum", math.ceil),
    ):
        bound = node.pop(keyword, math.inf)
        if abs(bound) <= _MAX_BOUND:
            node[keyword] = to_integer(bound) if node["type"] == "integer" else bound
    return node
