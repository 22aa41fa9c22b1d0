"""Walking a JSON schema, and rewriting those of older drafts in draft 2020-12."""

import re
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

# The keywords that hold one schema, a list of them, or a mapping to them.
_ONE = {"items", "additionalItems", "additionalProperties", "propertyNames", "contains", "not"}
_ONE |= {"unevaluatedItems", "unevaluatedProperties", "if", "then", "else"}
_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems", "items"}
_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_MAPS |= {"dependentSchemas", "dependencies"}


def rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """Copy a schema, and apply `change` to each schema in it, from the innermost out."""
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _LISTS and isinstance(value, list | tuple):
            copy[key] = [rewritten(item, change) for item in value]
        elif key in _MAPS and isinstance(value, dict):
            copy[key] = {name: rewritten(item, change) for name, item in value.items()}
        elif key in _ONE:
            copy[key] = rewritten(value, change)
    return change(copy)


def subschemas(schema: Schema) -> list[Schema]:
    """Return a copy of every schema in it, itself included."""
    found: list[Schema] = []

    def note(node: Schema) -> Schema:
        found.append(node)
        return node

    rewritten(schema, note)
    return found


def to_latest_draft(schema: Schema) -> Schema:
    """Rewrite a schema in draft 2020-12. Generators often write 7 or 4 without saying so."""
    result: Schema = rewritten(schema, _upgrade)
    return result


def _upgrade(node: Schema) -> Schema:
    node.pop("$schema", None)
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    if "$recursiveRef" in node:  # with a true $recursiveAnchor it is more, and is refused
        node.setdefault("$ref", node.pop("$recursiveRef"))
    if node.get("$recursiveAnchor") is False:
        del node["$recursiveAnchor"]
    for bound in ("minimum", "maximum"):
        exclusive = f"exclusive{bound.title()}"
        if isinstance(node.get(exclusive), bool):
            is_exclusive = node.pop(exclusive)
            if is_exclusive and bound in node:
                node[exclusive] = node.pop(bound)
    if isinstance(node.get("dependencies"), dict):
        for name, need in node.pop("dependencies").items():
            kind = "dependentRequired" if isinstance(need, list) else "dependentSchemas"
            if isinstance(node.get(kind, {}), dict):
                node[kind] = {**node.get(kind, {}), name: need}
    if isinstance(node.get("$id"), str) and re.fullmatch(r"#[A-Za-z_][-\w.]*", node["$id"]):
        node["$anchor"] = node.pop("$id")[1:]
    if isinstance(node.get("$ref"), str):
        node["$ref"] = re.sub(r"/items(?=/\d+(/|$))", "/prefixItems", node["$ref"])
    return node
