"""A simplified schema without what other servers' XGrammar refuses, skips or is slow with.

https://github.com/mlc-ai/xgrammar/blob/main/cpp/json_schema_converter.cc
"""

import math

from .patterns import MAX_COUNT, string_pattern
from .schema_versions import Schema, rewritten

_FORMATS = {"date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_FORMATS |= {"uri", "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"}
_MAX_BOUND = 2**31 - 1


def portable(schema: Schema) -> Schema:
    result: Schema = rewritten(schema, _portable)
    return result


def _portable(node: Schema) -> Schema:
    for noun in ("Length", "Items", "Properties"):
        if node.get(f"max{noun}", 0) > MAX_COUNT:
            del node[f"max{noun}"]
        if node.get(f"min{noun}", 0) > MAX_COUNT:
            node[f"min{noun}"] = MAX_COUNT
    match node.get("type"):
        case "string":
            return _string(node)
        case "object":
            return _object(node)
        case "integer" | "number":
            return _number(node)
    return node


def _string(node: Schema) -> Schema:
    """It takes one of a pattern, a format and lengths."""
    pattern = string_pattern(node.pop("pattern", ""))
    form = node.pop("format", None)
    kept = {"pattern": pattern} if pattern else {"format": form} if form in _FORMATS else None
    root = {"$defs": node["$defs"]} if "$defs" in node else {}
    return {"type": "string"} | kept | root if kept else node


def _object(node: Schema) -> Schema:
    node.pop("propertyNames", None)
    others = list(node.pop("patternProperties", {}).values())
    value = node.get("additionalProperties", False)
    if value is not False:
        others.append(value)
    if node["properties"] or not others:
        node = {k: v for k, v in node.items() if k not in ("minProperties", "maxProperties")}
    else:
        del node["properties"]
    value = {"anyOf": others} if others[1:] else others[0] or True if others else False
    return node | {"additionalProperties": value}


def _number(node: Schema) -> Schema:
    node.pop("multipleOf", None)
    for key, whole in (
        ("minimum", math.ceil),
        ("exclusiveMinimum", math.floor),
        ("maximum", math.floor),
        ("exclusiveMaximum", math.ceil),
    ):
        if key in node and abs(bound := node.pop(key)) <= _MAX_BOUND:
            node[key] = whole(bound) if node["type"] == "integer" else bound
    return node
