"""The rules for a schema in the form that `simplified` gives."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..schema_versions import Schema
from .formats import FORMATS
from .numbers import number_term
from .regexes import RegexReader
from .rules import COUNTS, Ebnf, literal
from .terms import CHARACTER, UNBOUNDED, Term

_MAX_INDENT = 40
_COUNT_COST = 20  # of one place in a counted list
# Each step follows all the ways that still fit the text.
_MAX_WAYS = 48
_PLAIN: dict[str, Schema] = {
    "object": {"type": "object", "additionalProperties": {}},
    **{kind: {"type": kind} for kind in ("array", "string", "number", "boolean", "null")},
}
_ANY = {"anyOf": [*_PLAIN.values()]}
_PLAIN_NUMBERS = {
    "integer": '"-"? ("0" | [1-9] [0-9]*)',
    "number": '"-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)?',
}


def schema_ebnf(schema: Schema) -> str:
    writer = _Writer(schema.get("$defs", {}))
    return writer.rules.text(writer.rule({k: v for k, v in schema.items() if k != "$defs"}))


class _Writer:
    def __init__(self, definitions: dict[str, Schema]) -> None:
        self.rules = rules = Ebnf()
        self._definitions = definitions
        self._names: dict[str, str] = {}
        self._widths: dict[str, int] = {}  # the most ways that a rule follows at once
        self._width = 1  # of the rule that is being written
        indent = rules.add('""')
        for _ in range(_MAX_INDENT):
            indent = rules.add('""', rf"[ \t] {indent}")
        self._gap = rules.add('""', '" "', rf'"\n" {indent}')

    def rule(self, schema: Schema) -> str:
        """Equal schemas share one."""
        key = json.dumps(schema)
        if key not in self._names:
            self._names[key] = name = self.rules.name()
            outer = self._width
            self._width = 1
            self.rules.define(name, self._ways(schema or _ANY))
            self._widths[name] = self._width
            self._width = outer
        self._width = max(self._width, self._widths.get(self._names[key], 1))
        return self._names[key]

    def _target(self, schema: Schema) -> Schema:
        while "$ref" in schema:
            schema = self._definitions[schema["$ref"].rpartition("/")[2]]
        return schema

    def _choice(self, ways: list[Schema]) -> list[str]:
        alike: dict[tuple[str, ...], dict[str, None]] = {}
        for way in self._flat(ways, set()):
            alike.setdefault(_opening(way), {})[self.rule(way)] = None
        names = []
        for (kind, *_), group in alike.items():
            width = sum(self._widths.get(name, 1) for name in group)
            if width > _MAX_WAYS:
                names.append(self.rule(_PLAIN.get(kind, {})))
            else:
                names = [*names, *group]
                self._width = max(self._width, width)
        return [*dict.fromkeys(names)]

    def _flat(self, ways: list[Schema], seen: set[int]) -> Iterator[Schema]:
        for way in map(self._target, ways):
            if id(way) not in seen:
                seen.add(id(way))
                yield from self._flat(way["anyOf"], seen) if "anyOf" in way else [way]

    def _ways(self, schema: Schema) -> list[str]:
        if "$ref" in schema:
            return [self.rule(self._target(schema))]
        if "anyOf" in schema:
            return self._choice(schema["anyOf"])
        if "enum" in schema:
            return [self.rules.one_of(map(_spelt, schema["enum"]))]
        match schema["type"]:
            case "object":
                return self._object(schema)
            case "array":
                return self._array(schema)
            case "string":
                rest = self.rules.first_of(self._strings(schema), quoted=True)
                return [rf'"\"" {rest or "rest"}']
            case "boolean":
                return ['"true"', '"false"']
            case "null":
                return ['"null"']
        bounded = self.rules.first_of([partial(number_term, self.rules.terms, schema)])
        return [bounded or _PLAIN_NUMBERS[schema["type"]]]

    def _strings(self, schema: Schema) -> Iterator[Callable[[], Term]]:
        """From the exact term to ever looser ones."""
        terms = self.rules.terms
        low = schema.get("minLength", 0)
        high = schema.get("maxLength", UNBOUNDED)
        pattern = schema.get("pattern")
        form = FORMATS.get(schema.get("format", ""))

        def term(
            lengths: tuple[int, int], longest: int = UNBOUNDED, anywhere: bool = False
        ) -> Term:
            reader = RegexReader(terms, longest)
            counted = terms.repeat(CHARACTER, *lengths)
            if pattern is not None:
                return terms.both(reader.within(pattern, anywhere=anywhere), counted)
            return terms.both(reader.whole(form), counted) if form else counted

        yield partial(term, (low, high))
        yield partial(term, (low, UNBOUNDED))
        if pattern is not None:
            yield partial(term, (low, UNBOUNDED), anywhere=True)
        yield from (partial(term, (min(low, 1), UNBOUNDED), longest) for longest in COUNTS)

    def _array(self, schema: Schema) -> list[str]:
        first = [*map(self.rule, schema.get("prefixItems", ()))]
        others = None if (items := schema.get("items", {})) is False else self.rule(items)
        low = schema.get("minItems", 0)
        high = schema.get("maxItems", UNBOUNDED)
        return self._list("[]", first, others, low, high)

    def _list(
        self, brackets: str, first: list[str], others: str | None, low: int, high: int
    ) -> list[str]:
        rules = self.rules
        gap = self._gap
        opening = f"{literal(brackets[0])} {gap}"
        closing = f"{gap} {literal(brackets[1])}"
        high = high if others else min(high, len(first))
        if high > len(first) and not rules.afford(high * _COUNT_COST):
            high = UNBOUNDED
            low = low if rules.afford(low * _COUNT_COST) else 1
        empty = [f"{opening} {literal(brackets[1])}"] * (not low)
        if not high:
            return empty
        count = max(low, len(first), 1) if high == UNBOUNDED else high
        items = [*first, *[others] * count]
        after = rules.name()  # the last item that is counted
        rules.define(after, [closing, *[f'"," {gap} {others} {after}'] * (high == UNBOUNDED)])
        for written in range(count - 1, 0, -1):
            after = rules.add(f'"," {gap} {items[written]} {after}', *[closing] * (written >= low))
        return [f"{opening} {items[0]} {after}", *empty]

    def _object(self, schema: Schema) -> list[str]:
        rules = self.rules
        gap = self._gap
        extra = self._extra_member(schema)
        low = schema.get("minProperties", 0)
        high = schema.get("maxProperties", UNBOUNDED)
        properties = schema.get("properties")
        if not properties:
            return self._list("{}", [], extra, low, high)
        required = set(schema.get("required", ()))
        closing = f'{gap} "}}"'
        # From the last member back: the rule for the next one, and the ways to go on after one.
        member = None
        after = [closing]
        may_close = True
        if extra:
            member = rules.name()
            after.append(f'"," {gap} {member}')
            rules.define(member, [f"{extra} {rules.add(*after)}"])
        for name, value in reversed(properties.items()):
            own = f"{literal(_spelt(name))} {self._value(value)} {rules.add(*after)}"
            member = rules.add(own, *([member] if member and name not in required else []))
            may_close &= name not in required
            after = [f'"," {gap} {member}', *[closing] * may_close]
        return [f'"{{" {gap} {member}', *[f'"{{" {closing}'] * (may_close and not low)]

    def _extra_member(self, schema: Schema) -> str | None:
        patterns = schema.get("patternProperties", {})
        pairs = [({"type": "string", "pattern": p}, value) for p, value in patterns.items()]
        value = schema.get("additionalProperties", False)
        if value is not False:
            pairs.append((schema.get("propertyNames", {"type": "string"}), value))
        ways = [f"{self.rule(key)} {self._value(value)}" for key, value in pairs]
        return self.rules.add(*ways) if ways else None

    def _value(self, schema: Schema) -> str:
        return f'":" " "? {self.rule(schema)}'


def _opening(schema: Schema) -> tuple[str, ...]:
    """Schemas that differ in this part ways within their first member."""
    kind = schema.get("type", "").replace("integer", "number")
    name = next(iter(schema.get("properties", ())), None)
    if name in schema.get("required", ()):
        return kind, str(name), _spelt(schema["properties"][name].get("enum"))
    return (kind,)


def _spelt(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
