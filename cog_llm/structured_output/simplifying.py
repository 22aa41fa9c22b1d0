"""Rewriting a schema in the few forms that a grammar takes well. Validation does the rest.

Each schema in the result is `{}`, or has just one of `$ref`, `anyOf`, `enum` and `type`, the last
with the keywords of that one type. A `$ref` names an entry of the root's `$defs`. Every valid
value stays allowed, except that a schema without a `type` gets those that its keywords are for,
and that an object with `properties` or `patternProperties` gets other keys only if it says so.
"""

import graphlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import referencing.exceptions
import referencing.jsonschema
import regex

from ..errors import InvalidSchema, brief
from .patterns import all_of
from .schema_versions import Schema

_COUNTS = {
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
}
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"propertyNames", "minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"pattern", "minLength", "maxLength", "format"},
    "number": {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"},
    "boolean": set(),
    "null": set(),
}
_CONSTRAINING = {"type", "enum", "const"}.union(*_KEYWORDS.values())
# How a keyword's values in several schemas become one.
_MERGE: dict[str, Callable[[list[Any]], Any]] = {
    "pattern": all_of,
    "format": itemgetter(0),
    "multipleOf": itemgetter(0),
    "minimum": max,
    "exclusiveMinimum": max,
    "maximum": min,
    "exclusiveMaximum": min,
    **{low: lambda values: int(max(values)) for low, _ in _COUNTS.values()},
    **{high: lambda values: int(min(values)) for _, high in _COUNTS.values()},
}
_TYPES_OF = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_STRING = {"type": "string"}
# Choices within choices multiply. Past this many parts, the rest may be any value.
_MAX_PARTS = 50_000


@dataclass(frozen=True, slots=True)
class _Part:
    """One of the schemas that a value must meet, with what resolves its `$ref`s."""

    schema: Any
    resolver: Any

    def child(self, schema: Any) -> "_Part":
        """Return a schema that lies inside this one."""
        resource = referencing.jsonschema.DRAFT202012.create_resource(schema)
        return _Part(schema, self.resolver.in_subresource(resource))

    def target(self) -> "_Part":
        """Return the schema that its `$ref` leads to."""
        reference = self.schema["$ref"]
        try:
            found = self.resolver.lookup(reference)
            if isinstance(found.contents, dict | bool):
                return _Part(found.contents, found.resolver)
        except (referencing.exceptions.Unresolvable, ValueError, TypeError):
            pass
        raise InvalidSchema(
            f"The $ref {brief(reference)} does not lead to a part of the schema. Put what it "
            "names under $defs.",
            "json_schema",
        )


_Choice = tuple[_Part, str]  # with its keyword, `anyOf` or `oneOf`


def simplify(schema: Schema, prefix: str = "d") -> Schema:
    """Simplify a valid schema of the latest draft. Names under `$defs` begin with the prefix."""
    resource = referencing.jsonschema.DRAFT202012.create_resource(schema)
    base = resource.id() or ""
    resolver = referencing.Registry().with_resource(base, resource).crawl().resolver(base)
    simplifier = _Simplifier(prefix)
    try:
        root = simplifier.intersect([_Part(schema, resolver)])
    except RecursionError:
        raise InvalidSchema(
            "The schema's $refs lead too deep. Flatten it.", "json_schema"
        ) from None
    except (TypeError, AttributeError, ValueError):  # a $ref into a part that nothing has checked
        raise InvalidSchema("A $ref of the schema leads to no valid one.", "json_schema") from None
    if root is None:
        raise InvalidSchema("No value can meet the schema. Correct it.", "json_schema")
    definitions = simplifier.definitions
    _refuse_loops(definitions)
    return root | {"$defs": definitions} if definitions else root


def without_definitions(schema: Schema) -> Schema:
    return {key: value for key, value in schema.items() if key != "$defs"}


def definition_name(schema: Schema) -> str:
    """Return the entry of `$defs` that a simplified schema's `$ref` names."""
    return str(schema["$ref"]).removeprefix("#/$defs/")


def _refuse_loops(definitions: dict[str, Schema]) -> None:
    def direct_references(node: Schema) -> list[str]:
        names = [definition_name(node)] if "$ref" in node else []
        for alternative in node.get("anyOf", ()):
            names += direct_references(alternative)
        return names

    graph = {name: direct_references(node) for name, node in definitions.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError:
        raise InvalidSchema(
            "A $ref leads back to itself, with no object or array between. Correct it.",
            "json_schema",
        ) from None


class _Simplifier:
    """Intersects schemas. Each of its methods returns None where no value would meet them all."""

    def __init__(self, prefix: str) -> None:
        self.definitions: dict[str, Schema] = {}
        self._references: dict[object, Schema | None] = {}
        self._names = (f"{prefix}{n}" for n in itertools.count())
        self._parts_seen = 0

    def intersect(
        self, given: Iterable[_Part], settled: Sequence[_Part] = (), choices: Sequence[_Choice] = ()
    ) -> Schema | None:
        """Return a schema for what meets all the parts, and one alternative of each choice.

        The `settled` parts are flattened already, and their open choices are among `choices`.
        """
        parts, has_reference = self._flatten(given)
        if any(part.schema is False for part in parts):
            return None
        parts = [part for part in parts if part.schema is not True]
        self._parts_seen += len(settled) + len(choices)
        choices = list(choices)
        for part in parts:
            choices += [(part, key) for key in ("anyOf", "oneOf") if key in part.schema]
        distinct = {id(part.schema): part for part in (*settled, *parts)}.values()
        parts = [part for part in distinct if _CONSTRAINING & part.schema.keys()]
        if self._parts_seen > _MAX_PARTS or not (parts or choices):
            return {}
        return self._define(parts, choices) if has_reference else self._merge(parts, choices)

    def _flatten(self, given: Iterable[_Part]) -> tuple[list[_Part], bool]:
        """Follow each `allOf` and `$ref`. Return all the parts, and whether there was a `$ref`."""
        found: dict[int, _Part] = {}
        pending = list(given)[::-1]
        has_reference = False
        while pending and self._parts_seen <= _MAX_PARTS:
            self._parts_seen += 1
            part = pending.pop()
            if id(part.schema) not in found:
                found[id(part.schema)] = part
                if isinstance(part.schema, dict):
                    pending += map(part.child, reversed(part.schema.get("allOf", ())))
                    if "$ref" in part.schema:
                        pending.append(part.target())
                        has_reference = True
        return list(found.values()), has_reference

    def _define(self, parts: list[_Part], choices: list[_Choice]) -> Schema | None:
        """Merge the parts into an entry of `$defs`, once, and return a reference to it."""
        key = (*(id(p.schema) for p in parts), *((id(p.schema), word) for p, word in choices))
        if key not in self._references:
            name = next(self._names)
            self._references[key] = {"$ref": f"#/$defs/{name}"}
            merged = self._merge(parts, choices)
            self.definitions[name] = merged or {}  # its own parts may have referred to it
            if merged is None:
                self._references[key] = None
        return self._references[key]

    def _merge(self, parts: list[_Part], choices: list[_Choice]) -> Schema | None:
        """Merge flattened parts, with one alternative for each way to choose and for each type."""
        if choices:
            owner, keyword = choices[0]
            alternatives = map(owner.child, owner.schema[keyword])
            return _any_of(self.intersect([part], parts, choices[1:]) for part in alternatives)
        schemas = [part.schema for part in parts]
        types = _common_types(schemas)
        values = _common_values(schemas)
        if values is not None:
            values = [value for value in values if types is None or _has_type(value, types)]
            return {"enum": values} if values else None
        if types is None:
            used = {key for schema in schemas for key in schema}
            types = [name for name, keywords in _KEYWORDS.items() if keywords & used]
        return _any_of(self._merge_as(name, parts) for name in types)

    def _merge_as(self, type_name: str, parts: list[_Part]) -> Schema | None:
        """Merge the keywords that the parts have for one type."""
        merged: Schema = {"type": type_name}
        keywords = _KEYWORDS["number" if type_name == "integer" else type_name]
        for key in sorted(keywords & _MERGE.keys()):
            values = [part.schema[key] for part in parts if key in part.schema]
            if values:
                merged[key] = _MERGE[key](values)
        contents: Schema | None = {}
        if type_name == "object":
            contents = self._merge_properties(parts)
        elif type_name == "array":
            contents = self._merge_items(parts, merged.get("maxItems", math.inf))
        if contents is None:
            return None
        merged |= contents
        low, high = _COUNTS.get(type_name, ("minimum", "maximum"))
        return None if merged.get(low, -math.inf) > merged.get(high, math.inf) else merged

    def _merge_items(self, parts: list[_Part], max_items: float) -> Schema:
        count = max(len(part.schema.get("prefixItems", ())) for part in parts)
        prefix: list[Schema] = []
        while True:
            item = self.intersect(_for_index(part, len(prefix)) for part in parts)
            if item is None or len(prefix) == count:
                break
            prefix.append(item)
        rest: Schema = {"items": item}
        if item is None or max_items <= len(prefix):
            prefix = prefix[: int(min(max_items, len(prefix)))]
            rest = {"items": False, "maxItems": len(prefix)}
        return {"prefixItems": prefix} | rest if prefix else rest

    def _merge_properties(self, parts: list[_Part]) -> Schema | None:
        keys = self._merge_property_names(parts)
        allowed_names = keys.get("enum", ()) if keys else ()
        names = [name for part in parts for name in part.schema.get("properties", ())]
        required = [name for part in parts for name in part.schema.get("required", ())]
        properties = {}
        for name in dict.fromkeys([*names, *allowed_names, *required]):
            value = self.intersect(child for part in parts for child in _for_key(part, name))
            if value is not None:
                properties[name] = value
            elif name in required:
                return None
        merged: Schema = {"properties": properties}
        if required:
            merged["required"] = list(dict.fromkeys(required))
        for part in parts:
            for pattern, schema in part.schema.get("patternProperties", {}).items():
                value = self.intersect([part.child(schema)])
                if value is not None:
                    merged.setdefault("patternProperties", {})[pattern] = value

        has_own_keys = any(p.schema.keys() & {"properties", "patternProperties"} for p in parts)
        additional = _children(parts, "additionalProperties")
        if has_own_keys and not additional:
            return merged
        value = None if keys is None or allowed_names else self.intersect(additional)
        if value is not None and keys and keys != _STRING:
            merged["propertyNames"] = keys
        return merged | {"additionalProperties": False if value is None else value}

    def _merge_property_names(self, parts: list[_Part]) -> Schema | None:
        any_string = _Part(_STRING, parts[0].resolver)
        keys = self.intersect([*_children(parts, "propertyNames"), any_string])
        while keys and "$ref" in keys:
            keys = self.definitions.get(definition_name(keys), _STRING)
        return keys


def _children(parts: list[_Part], keyword: str) -> list[_Part]:
    return [part.child(part.schema[keyword]) for part in parts if keyword in part.schema]


def _for_index(part: _Part, index: int) -> _Part:
    """Return the schema for an array's item at this index."""
    prefix = part.schema.get("prefixItems", ())
    return part.child(prefix[index] if index < len(prefix) else part.schema.get("items", True))


def _for_key(part: _Part, name: str) -> list[_Part]:
    """Return the schemas for an object's value under this name."""
    schema = part.schema
    found = [schema["properties"][name]] if name in schema.get("properties", ()) else []
    for pattern, child in schema.get("patternProperties", {}).items():
        try:
            if regex.search(pattern, name, timeout=0.01, concurrent=True):
                found.append(child)
        except TimeoutError:
            raise InvalidSchema(
                f"The pattern {brief(pattern)} takes too long. Simplify it.", "json_schema"
            ) from None
    return [part.child(child) for child in found or [schema.get("additionalProperties", True)]]


def _any_of(schemas: Iterable[Schema | None]) -> Schema | None:
    """Join alternatives into one flat `anyOf`, with all their listed values in one `enum`."""
    flat: list[Schema] = []
    for schema in schemas:
        if schema is not None:
            flat += schema.get("anyOf", [schema])
    if {} in flat:
        return {}
    values = [value for schema in flat for value in schema.get("enum", ())]
    flat = [schema for schema in flat if "enum" not in schema]
    if values:
        flat.insert(0, {"enum": values})
    return {"anyOf": flat} if len(flat) > 1 else next(iter(flat), None)


def _common_types(schemas: list[Schema]) -> list[str] | None:
    """Return the types that all the schemas allow, or None if none of them has a `type`."""
    common: list[str] | None = None
    for given in (schema["type"] for schema in schemas if "type" in schema):
        types = [given] if isinstance(given, str) else list(given)
        if "number" in types:
            types.append("integer")
        common = types if common is None else [name for name in common if name in types]
    if common and "number" in common:
        return [name for name in common if name != "integer"]
    return common


def _common_values(schemas: list[Schema]) -> list[Any] | None:
    """Return the values that every `const` and `enum` allows, or None if there is neither."""

    def canonical(value: Any) -> str:
        return json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)

    common: list[Any] | None = None
    for schema in schemas:
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else list(schema["enum"])
            if common is not None:
                allowed = set(map(canonical, values))
                values = [value for value in common if canonical(value) in allowed]
            common = values
    return common


def _has_type(value: Any, types: list[str]) -> bool:
    name = _TYPES_OF.get(type(value))
    if name:
        return name in types
    return "number" in types or ("integer" in types and value == int(value))
