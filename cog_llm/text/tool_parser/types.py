"""Typing an argument by its tool's schema, for formats that write every value as text."""

from collections.abc import Mapping
from typing import Any

from .cursor import Broken
from .values import literal

_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number"}
_KINDS |= {list: "array", dict: "object", type(None): "null"}


class Parameters:
    """A tool's schema comes from a stranger, and may be anything."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._schema = schema
        self._properties: dict[str, list[Any]] = {}
        for branch in self._branches(schema):
            listed = branch.get("properties")
            if isinstance(listed, dict):
                for key, item in listed.items():
                    self._properties.setdefault(key, []).append(item)

    def __contains__(self, key: str) -> bool:
        return key in self._properties

    def kinds(self, key: str) -> set[str]:
        """The JSON types that an argument may have. None, if the schema does not say."""
        found: set[str] = set()
        for branch in self._branches(*self._properties.get(key) or [self._others()]):
            named = branch.get("type")
            listed = branch.get("enum")
            found |= {k for k in (named if isinstance(named, list) else [named]) if type(k) is str}
            values = listed if isinstance(listed, list) else []
            values = [branch["const"]] if "const" in branch else values
            found |= {_KINDS.get(type(value), "array") for value in values}
            found |= {"null"} if branch.get("nullable") else set()
        return {"string" if kind in ("str", "text") else kind for kind in found}

    def _others(self) -> Any:
        return self._schema.get("additionalProperties")

    def _branches(self, *schemas: Any) -> list[Mapping[str, Any]]:
        found: dict[int, Mapping[str, Any]] = {}
        waiting = list(schemas)
        while waiting:
            node = waiting.pop()
            if isinstance(node, Mapping) and id(node) not in found:
                found[id(node)] = node
                for key in ("anyOf", "oneOf", "allOf"):
                    waiting += node[key] if isinstance(node.get(key), list) else []
                waiting.append(self._referred(node.get("$ref")))
        return list(found.values())

    def _referred(self, reference: object) -> Any:
        node: Any = self._schema if isinstance(reference, str) else None
        for key in str(reference).split("/")[1:]:
            node = node.get(key) if isinstance(node, Mapping) else None
        return node


def typed(text: str, kinds: set[str]) -> Any:
    """Text that is no value of those kinds stays text, for the caller to judge."""
    if kinds == {"string"}:
        return text
    try:
        value = literal(text.lower() if text.strip().lower() in ("true", "false") else text)
    except Broken:
        return text
    if (
        isinstance(value, float)
        and value.is_integer()
        and abs(value) < 2**53
        and kinds & {"integer", "number"} == {"integer"}
    ):
        value = int(value)
    if kinds and "string" not in kinds:
        return value
    kind = _KINDS[type(value)]
    fits = not kinds or kind in kinds or (kind == "integer" and "number" in kinds)
    return value if fits and kind != "string" else text
