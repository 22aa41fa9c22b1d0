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
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import referencing.exceptions
import referencing.jsonschema
import regex

from ..errors import InvalidSchema, brief
from .patterns import all_of
from .schema_versions import Schema

_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"propertyNames", "minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"pattern", "minLength", "maxLength", "format"},
    "number": {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"},
    "boolean": set(),
    "null": set(),
}
_TELLING = {"type", "enum", "const"}.union(*_KEYWORDS.values())
_TYPES_OF = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_STRING = {"type": "string"}
# Choices within choices multiply. Past this many parts, the rest may be any value.
_MAX_PARTS = 50_000


@dataclass(frozen=True, slots=True)
class _Part:
    """One of the schemas that a value must meet."""

    schema: Any
    resolver: Any

    def below(self, schema: Any) -> "_Part":
        resource = referencing.jsonschema.DRAFT202012.create_resource(schema)
        return _Part(schema, self.resolver.in_subresource(resource))

    def target(self) -> "_Part":
        try:
            found = self.resolver.lookup(reference := self.schema["$ref"])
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


def simplified(schema: Schema, prefix: str = "d") -> Schema:
    """For a valid schema of today's draft. Names under `$defs` begin with the prefix."""
    resource = referencing.jsonschema.DRAFT202012.create_resource(schema)
    base = resource.id() or ""
    resolver = referencing.Registry().with_resource(base, resource).crawl().resolver(base)
    simplifier = _Simplifier(prefix)
    try:
        root = simplifier.meet([_Part(schema, resolver)])
    except RecursionError:
        raise InvalidSchema(
            "The schema's $refs lead too deep. Flatten it.", "json_schema"
        ) from None
    except (TypeError, AttributeError, ValueError):  # a $ref into a part that nothing has checked
        raise InvalidSchema("A $ref of the schema leads to no valid one.", "json_schema") from None
    if root is None:
        raise InvalidSchema("No value can meet the schema. Correct it.", "json_schema")
    _refuse_loops(definitions := simplifier.definitions)
    return root | {"$defs": definitions} if definitions else root


def _refuse_loops(definitions: dict[str, Schema]) -> None:
    def named(node: Schema) -> list[str]:
        own = [node["$ref"].rpartition("/")[2]] if "$ref" in node else []
        return own + [name for way in node.get("anyOf", ()) for name in named(way)]

    try:
        graphlib.TopologicalSorter({k: named(node) for k, node in definitions.items()}).prepare()
    except graphlib.CycleError:
        raise InvalidSchema(
            "A $ref leads back to itself, with no object or array between. Correct it.",
            "json_schema",
        ) from None


class _Simplifier:
    """Each method gives None if no value would do."""

    def __init__(self, prefix: str) -> None:
        self.definitions: dict[str, Schema] = {}
        self._known: dict[object, Schema | None] = {}
        self._names = (f"{prefix}{n}" for n in itertools.count())
        self._parts = 0

    def meet(
        self, given: Iterable[_Part], settled: Sequence[_Part] = (), choices: Sequence[_Choice] = ()
    ) -> Schema | None:
        """What meets all the parts, and one way of each choice. The settled have none left."""
        parts, is_shared = self._unfolded(given)
        if any(part.schema is False for part in parts):
            return None
        parts = [part for part in parts if part.schema is not True]
        own = [(part, key) for part in parts for key in ("anyOf", "oneOf") if key in part.schema]
        telling = {id(p.schema): p for p in (*settled, *parts) if _TELLING & p.schema.keys()}
        self._parts += len(settled) + len(choices)
        if self._parts > _MAX_PARTS or not (telling or choices or own):
            return {}
        return (self._defined if is_shared else self._decided)(
            [*telling.values()], [*choices, *own]
        )

    def _unfolded(self, given: Iterable[_Part]) -> tuple[list[_Part], bool]:
        found: dict[int, _Part] = {}
        pending = list(given)[::-1]
        has_reference = False
        while pending and self._parts <= _MAX_PARTS:
            self._parts += 1
            part = pending.pop()
            if id(part.schema) not in found:
                found[id(part.schema)] = part
                if isinstance(part.schema, dict):
                    pending += map(part.below, reversed(part.schema.get("allOf", ())))
                    if "$ref" in part.schema:
                        pending.append(part.target())
                        has_reference = True
        return list(found.values()), has_reference

    def _decided(self, parts: list[_Part], choices: list[_Choice]) -> Schema | None:
        if choices:
            (chooser, keyword), *others = choices
            ways = map(chooser.below, chooser.schema[keyword])
            return _any_of(self.meet([way], parts, others) for way in ways)
        schemas = [part.schema for part in parts]
        kinds = _types(schemas)
        listed = [[s["const"]] if "const" in s else s["enum"] for s in schemas if _lists(s)]
        if listed:
            values = [v for v in _common(listed) if kinds is None or _is_of(v, kinds)]
            return {"enum": values} if values else None
        if kinds is None:
            used = {key for schema in schemas for key in schema}
            kinds = [kind for kind, keywords in _KEYWORDS.items() if keywords & used]
        return _any_of(self._typed(kind, parts) for kind in kinds)

    def _defined(self, parts: list[_Part], choices: list[_Choice]) -> Schema | None:
        key = (*(id(p.schema) for p in parts), *((id(p.schema), word) for p, word in choices))
        if key not in self._known:
            name = next(self._names)
            self._known[key] = {"$ref": f"#/$defs/{name}"}
            found = self._decided(parts, choices)
            self.definitions[name] = found or {}  # its own parts may have referred to it
            if found is None:
                self._known[key] = None
        return self._known[key]

    def _typed(self, kind: str, parts: list[_Part]) -> Schema | None:
        found: Schema = {"type": kind}
        keywords = _KEYWORDS["number" if kind == "integer" else kind]
        for key in sorted(keywords):
            values = [part.schema[key] for part in parts if key in part.schema]
            if values and key == "pattern":
                found[key] = all_of(values)
            elif values and key in ("format", "multipleOf"):
                found[key] = values[0]
            elif values and "imum" in key:
                found[key] = (max if "inimum" in key else min)(values)
            elif values and key[:3] in ("min", "max"):
                found[key] = int((max if key[:3] == "min" else min)(values))
        if kind in ("object", "array"):
            inside = self._members(parts) if kind == "object" else self._items(parts, found)
            if inside is None:
                return None
            found |= inside
        pairs = [(key, "max" + key[3:]) for key in found if key[:3] == "min"]
        return None if any(found[a] > found.get(b, math.inf) for a, b in pairs) else found

    def _items(self, parts: list[_Part], bounds: Schema) -> Schema | None:
        def at(place: int) -> Iterator[_Part]:
            for part in parts:
                first = part.schema.get("prefixItems", ())
                yield part.below(
                    first[place] if place < len(first) else part.schema.get("items", True)
                )

        count = max(len(part.schema.get("prefixItems", ())) for part in parts)
        first: list[Schema] = []
        while (item := self.meet(at(len(first)))) is not None and len(first) < count:
            first.append(item)
        found: Schema = {"prefixItems": first} if first else {}
        if item is None or bounds.get("maxItems", math.inf) <= len(first):
            high = min(bounds.get("maxItems", len(first)), len(first))
            return ({"prefixItems": first[:high]} if high else {}) | {
                "items": False,
                "maxItems": high,
            }
        return found | {"items": item}

    def _members(self, parts: list[_Part]) -> Schema | None:
        def under(key: str) -> list[_Part]:
            return [part.below(part.schema[key]) for part in parts if key in part.schema]

        required = [*dict.fromkeys(n for part in parts for n in part.schema.get("required", ()))]
        names = [name for part in parts for name in part.schema.get("properties", ())]
        keys = self.meet([*under("propertyNames"), _Part(_STRING, parts[0].resolver)])
        while keys and "$ref" in keys:
            keys = self.definitions.get(keys["$ref"].rpartition("/")[2], _STRING)
        listed = keys.get("enum", ()) if keys else ()
        properties = {}
        for name in dict.fromkeys([*names, *listed, *required]):
            value = self.meet(p for part in parts for p in _for_key(part, name))
            if value is not None:
                properties[name] = value
            elif name in required:
                return None
        found: Schema = {"properties": properties} | ({"required": required} if required else {})
        patterns = {
            pattern: value
            for part in parts
            for pattern, inner in part.schema.get("patternProperties", {}).items()
            if (value := self.meet([part.below(inner)])) is not None
        }
        found |= {"patternProperties": patterns} if patterns else {}
        is_described = any(
            part.schema.keys() & {"properties", "patternProperties"} for part in parts
        )
        others = under("additionalProperties")
        if is_described and not others:
            return found
        value = None if keys is None or listed else self.meet(others)
        if value is not None and keys and keys != _STRING:
            found["propertyNames"] = keys
        return found | {"additionalProperties": False if value is None else value}


def _for_key(part: _Part, name: str) -> list[_Part]:
    schema = part.schema
    found = [schema["properties"][name]] if name in schema.get("properties", ()) else []
    for pattern, inner in schema.get("patternProperties", {}).items():
        try:
            found += [inner] * bool(regex.search(pattern, name, timeout=0.01, concurrent=True))
        except TimeoutError:
            raise InvalidSchema(
                f"The pattern {brief(pattern)} takes too long. Simplify it.", "json_schema"
            ) from None
    return [*map(part.below, found or [schema.get("additionalProperties", True)])]


def _any_of(ways: Iterable[Schema | None]) -> Schema | None:
    flat = [one for way in ways if way is not None for one in way.get("anyOf", [way])]
    if {} in flat:
        return {}
    values = [value for way in flat for value in way.get("enum", ())]
    flat = [{"enum": values}] * bool(values) + [way for way in flat if "enum" not in way]
    return {"anyOf": flat} if len(flat) > 1 else next(iter(flat), None)


def _types(schemas: list[Schema]) -> list[str] | None:
    """None if no schema has a `type`."""
    kinds: list[str] | None = None
    for given in (schema["type"] for schema in schemas if "type" in schema):
        own = [given] if isinstance(given, str) else list(given)
        own += ["integer"] * ("number" in own)
        kinds = own if kinds is None else [kind for kind in kinds if kind in own]
    return kinds and [kind for kind in kinds if kind != "integer" or "number" not in kinds]


def _lists(schema: Schema) -> bool:
    return "const" in schema or "enum" in schema


def _common(lists: list[list[Any]]) -> list[Any]:
    def spelt(value: Any) -> str:
        return json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)

    others = [set(map(spelt, values)) for values in lists[1:]]
    return [value for value in lists[0] if all(spelt(value) in other for other in others)]


def _is_of(value: Any, kinds: Iterable[str]) -> bool:
    kind = _TYPES_OF.get(type(value))
    if kind:
        return kind in kinds
    return "number" in kinds or ("integer" in kinds and value == int(value))
