"""Typing an argument by its tool's schema, for formats that write every value as text."""

from collections.abc import Mapping
from typing import Any

from .cursor import ParseError
from .values import parse_value

_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


class ParameterTypes:
    """The JSON types of a tool's parameters. Its schema is unchecked, and may be anything."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._schema = schema
        self._properties: dict[str, list[Any]] = {}
        for branch in self._branches([schema]):
            properties = branch.get("properties")
            if isinstance(properties, dict):
                for key, item in properties.items():
                    self._properties.setdefault(key, []).append(item)

    def __contains__(self, key: str) -> bool:
        return key in self._properties

    def types_of(self, key: str) -> set[str]:
        """Return the types that an argument may have: none, if the schema does not say."""
        schemas = self._properties.get(key) or [self._schema.get("additionalProperties")]
        types: set[str] = set()
        for branch in self._branches(schemas):
            names = _as_list(branch.get("type")) or [branch.get("type")]
            types.update(name for name in names if isinstance(name, str))
            values = [branch["const"]] if "const" in branch else _as_list(branch.get("enum"))
            types.update(_JSON_TYPES.get(type(value), "array") for value in values)
            if branch.get("nullable"):
                types.add("null")
        return {"string" if name in ("str", "text") else name for name in types}

    def _branches(self, schemas: list[Any]) -> list[Mapping[str, Any]]:
        """Return these schemas, with all that they combine or refer to."""
        found: dict[int, Mapping[str, Any]] = {}
        pending = list(schemas)
        while pending:
            node = pending.pop()
            if isinstance(node, Mapping) and id(node) not in found:
                found[id(node)] = node
                for keyword in ("anyOf", "oneOf", "allOf"):
                    pending += _as_list(node.get(keyword))
                pending.append(self._resolve(node.get("$ref")))
        return list(found.values())

    def _resolve(self, reference: object) -> Any:
        if not isinstance(reference, str):
            return None
        node: Any = self._schema
        for key in reference.split("/")[1:]:
            node = node.get(key) if isinstance(node, Mapping) else None
        return node


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def typed(text: str, types: set[str]) -> Any:
    """Convert a text to one of the types. If it is none, it stays text for the caller to judge."""
    if types == {"string"}:
        return text
    is_boolean = text.strip().lower() in ("true", "false")
    try:
        value = parse_value(text.lower() if is_boolean else text)
    except ParseError:
        return text
    needs_integer = "integer" in types and "number" not in types
    if needs_integer and isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if types and "string" not in types:
        return value
    found = _JSON_TYPES[type(value)]
    fits = not types or found in types or (found == "integer" and "number" in types)
    return value if fits and found != "string" else text
