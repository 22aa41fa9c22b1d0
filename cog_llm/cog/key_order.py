"""Undoing what Cog does to the keys of a JSON input, which is to sort them.

A model sees a tool's keys in their order, and writes an object's properties in theirs. What was
sent cannot be known, so this takes the usual order, and for properties that of `required`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ..limits import json_size
from ..structured_output.schema_versions import Schema, rewritten

_TOOL_KEYS = ("type", "function")
_FUNCTION_KEYS = ("name", "description", "parameters")
_SCHEMA_KEYS = ("type", "description", "enum", "items", "properties", "required")


def with_keys_in_order(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the inputs with `tools` and `json_schema` put in order, if they came sorted."""
    ordered = dict(inputs)
    tools = inputs.get("tools")
    schema = inputs.get("json_schema")
    json_size("tools", tools)  # which bounds their depth
    json_size("json_schema", schema)
    if isinstance(tools, list) and _is_sorted(tools):
        ordered["tools"] = [_order_tool(tool) for tool in tools]
    if isinstance(schema, dict) and _is_sorted(schema):
        ordered["json_schema"] = rewritten(schema, _order_schema)
    return ordered


def _is_sorted(value: object) -> bool:
    if isinstance(value, dict):
        return list(value) == sorted(value) and all(map(_is_sorted, value.values()))
    return not isinstance(value, list) or all(map(_is_sorted, value))


def _move_to_front(keys: Sequence[object], content: Mapping[str, Any]) -> dict[str, Any]:
    first = {key: content[key] for key in keys if isinstance(key, str) and key in content}
    return {**first, **content}


def _order_tool(tool: Any) -> Any:
    if not (isinstance(tool, dict) and isinstance(tool.get("function"), dict)):
        return tool
    function = _move_to_front(_FUNCTION_KEYS, tool["function"])
    if "parameters" in function:
        function["parameters"] = rewritten(function["parameters"], _order_schema)
    return _move_to_front(_TOOL_KEYS, tool | {"function": function})


def _order_schema(node: Schema) -> Schema:
    if isinstance(node.get("properties"), dict) and isinstance(node.get("required"), list):
        node["properties"] = _move_to_front(node["required"], node["properties"])
    return _move_to_front(_SCHEMA_KEYS, node)
