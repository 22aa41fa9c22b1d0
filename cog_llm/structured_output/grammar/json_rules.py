"""The EBNF rules for a simplified schema."""

import itertools
import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..schema_versions import Schema
from ..simplifying import definition_name, without_definitions
from .formats import FORMATS
from .numbers import number_term
from .regexes import RegexReader
from .rules import COUNT_LIMITS, RuleSet, literal
from .terms import CHARACTER, UNBOUNDED, Term

_MAX_INDENT = 40
_COUNT_COST = 20  # of one place in a counted list
# A rule's width is the most alternatives that may fit a text at once. Each step follows them all.
_MAX_WIDTH = 48
_ANY_OF_TYPE: dict[str, Schema] = {
    "object": {"type": "object", "additionalProperties": {}},
    **{name: {"type": name} for name in ("array", "string", "number", "boolean", "null")},
}
_ANY = {"anyOf": [*_ANY_OF_TYPE.values()]}
_UNBOUNDED_NUMBERS = {
    "integer": '"-"? ("0" | [1-9] [0-9]*)',
    "number": '"-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)?',
}


def schema_ebnf(schema: Schema) -> str:
    """Write the grammar of a simplified schema."""
    writer = _SchemaWriter(schema.get("$defs", {}))
    return writer.rules.text(writer.rule(without_definitions(schema)))


class _SchemaWriter:
    """Writes a rule for each schema. A method that returns a list gives a rule's alternatives."""

    def __init__(self, definitions: dict[str, Schema]) -> None:
        self.rules = RuleSet()
        self._definitions = definitions
        self._names: dict[str, str] = {}  # by the text of their schema
        self._widths: dict[str, int] = {}  # by name
        self._width = 1  # of the rule that is being written
        indent = self.rules.add('""')
        for _ in range(_MAX_INDENT):
            indent = self.rules.add('""', rf"[ \t] {indent}")
        self._space = self.rules.add('""', '" "', rf'"\n" {indent}')

    def rule(self, schema: Schema) -> str:
        """Write a schema's rule, and return its name. Equal schemas share one."""
        key = json.dumps(schema)
        if key not in self._names:
            name = self.rules.new_name()
            self._names[key] = name
            outer_width = self._width
            self._width = 1
            self.rules.define(name, self._alternatives(schema or _ANY))
            self._widths[name] = self._width
            self._width = outer_width
        self._width = max(self._width, self._widths.get(self._names[key], 1))
        return self._names[key]

    def _alternatives(self, schema: Schema) -> list[str]:
        if "$ref" in schema:
            return [self.rule(self._resolve(schema))]
        if "anyOf" in schema:
            return self._any_of(schema["anyOf"])
        if "enum" in schema:
            return [self.rules.one_of(map(_as_json, schema["enum"]))]
        match schema["type"]:
            case "object":
                return self._object(schema)
            case "array":
                return self._array(schema)
            case "string":
                rest = self.rules.first_of(self._string_terms(schema), quoted=True)
                return [rf'"\"" {rest or "rest"}']
            case "boolean":
                return ['"true"', '"false"']
            case "null":
                return ['"null"']
        bounded = self.rules.first_of([partial(number_term, self.rules.terms, schema)])
        return [bounded or _UNBOUNDED_NUMBERS[schema["type"]]]

    def _resolve(self, schema: Schema) -> Schema:
        while "$ref" in schema:
            schema = self._definitions[definition_name(schema)]
        return schema

    def _any_of(self, schemas: list[Schema]) -> list[str]:
        """Write a choice. Where too many begin alike, any value of their type is allowed."""
        groups: dict[tuple[str, ...], dict[str, None]] = {}
        for schema in self._flatten(schemas, set()):
            groups.setdefault(_beginning(schema), {})[self.rule(schema)] = None
        names = []
        for (type_name, *_), group in groups.items():
            width = sum(self._widths.get(name, 1) for name in group)
            if width > _MAX_WIDTH:
                names.append(self.rule(_ANY_OF_TYPE.get(type_name, {})))
            else:
                names.extend(group)
                self._width = max(self._width, width)
        return list(dict.fromkeys(names))

    def _flatten(self, schemas: list[Schema], seen: set[int]) -> Iterator[Schema]:
        for schema in map(self._resolve, schemas):
            if id(schema) not in seen:
                seen.add(id(schema))
                yield from self._flatten(schema["anyOf"], seen) if "anyOf" in schema else [schema]

    def _string_terms(self, schema: Schema) -> Iterator[Callable[[], Term]]:
        """Yield what makes a string's term: first the exact one, and then ever looser ones."""
        terms = self.rules.terms
        min_length = schema.get("minLength", 0)
        pattern = schema.get("pattern")
        format_pattern = FORMATS.get(schema.get("format", ""))

        def term(
            low: int, high: int = UNBOUNDED, max_count: int = UNBOUNDED, anywhere: bool = False
        ) -> Term:
            reader = RegexReader(terms, max_count)
            counted = terms.repeat(CHARACTER, low, high)
            if pattern is not None:
                return terms.both(reader.within(pattern, anywhere=anywhere), counted)
            return terms.both(reader.whole(format_pattern), counted) if format_pattern else counted

        yield partial(term, min_length, schema.get("maxLength", UNBOUNDED))
        yield partial(term, min_length)
        if pattern is not None:
            yield partial(term, min_length, anywhere=True)
        for max_count in COUNT_LIMITS:
            yield partial(term, min(min_length, 1), max_count=max_count)

    def _array(self, schema: Schema) -> list[str]:
        prefix = [self.rule(item) for item in schema.get("prefixItems", ())]
        items = schema.get("items", {})
        other = None if items is False else self.rule(items)
        low = schema.get("minItems", 0)
        high = schema.get("maxItems", UNBOUNDED)
        return self._list("[]", prefix, other, low, high)

    def _list(
        self, brackets: str, prefix: list[str], other: str | None, low: int, high: int
    ) -> list[str]:
        """Write `low` to `high` items between brackets: the `prefix` first, and then `other`s."""
        rules = self.rules
        comma = f'"," {self._space}'
        opening = f"{literal(brackets[0])} {self._space}"
        closing = f"{self._space} {literal(brackets[1])}"
        if other is None:
            high = min(high, len(prefix))
        if high > len(prefix) and not rules.afford(high * _COUNT_COST):
            high = UNBOUNDED
            if not rules.afford(low * _COUNT_COST):
                low = 1
        empty = [] if low else [f"{opening} {literal(brackets[1])}"]
        if not high:
            return empty
        count = max(low, len(prefix), 1) if high == UNBOUNDED else high
        items = [*prefix, *itertools.repeat(other, count)]
        # From the last counted item back, `after` is the rule for what follows each.
        after = rules.new_name()
        last = [closing, f"{comma} {other} {after}"] if high == UNBOUNDED else [closing]
        rules.define(after, last)
        for written in range(count - 1, 0, -1):
            more = f"{comma} {items[written]} {after}"
            after = rules.add(more, closing) if written >= low else rules.add(more)
        return [f"{opening} {items[0]} {after}", *empty]

    def _object(self, schema: Schema) -> list[str]:
        """Write an object whose properties come in their own order, before any extra keys."""
        rules = self.rules
        space = self._space
        extra = self._extra_member(schema)
        low = schema.get("minProperties", 0)
        high = schema.get("maxProperties", UNBOUNDED)
        properties = schema.get("properties")
        if not properties:
            return self._list("{}", [], extra, low, high)
        required = set(schema.get("required", ()))
        closing = f'{space} "}}"'
        # From the last member back: the rule for the next one, and what may follow a member.
        member = None
        after = [closing]
        may_close = True
        if extra:
            member = rules.new_name()
            after.append(f'"," {space} {member}')
            rules.define(member, [f"{extra} {rules.add(*after)}"])
        for name, value in reversed(properties.items()):
            alternatives = [f"{literal(_as_json(name))} {self._value(value)} {rules.add(*after)}"]
            if name in required:
                may_close = False
            elif member:
                alternatives.append(member)
            member = rules.add(*alternatives)
            after = [f'"," {space} {member}']
            if may_close:
                after.append(closing)
        empty = [f'"{{" {closing}'] if may_close and not low else []
        return [f'"{{" {space} {member}', *empty]

    def _extra_member(self, schema: Schema) -> str | None:
        """Write the rule for a member that is none of the `properties`, if one is allowed."""
        members = [
            ({"type": "string", "pattern": pattern}, value)
            for pattern, value in schema.get("patternProperties", {}).items()
        ]
        additional = schema.get("additionalProperties", False)
        if additional is not False:
            members.append((schema.get("propertyNames", {"type": "string"}), additional))
        alternatives = [f"{self.rule(key)} {self._value(value)}" for key, value in members]
        return self.rules.add(*alternatives) if alternatives else None

    def _value(self, schema: Schema) -> str:
        return f'":" " "? {self.rule(schema)}'


def _beginning(schema: Schema) -> tuple[str, ...]:
    """Describe how a schema's values begin. Those that differ in it part by their first member."""
    type_name = schema.get("type", "").replace("integer", "number")
    first = next(iter(schema.get("properties", ())), None)
    if first in schema.get("required", ()):
        return type_name, str(first), _as_json(schema["properties"][first].get("enum"))
    return (type_name,)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
