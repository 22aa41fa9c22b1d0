"""Schemas as generators write them, each with a value that meets it."""

import dataclasses
import datetime as dt
import enum
import ipaddress
import json
import uuid
from collections import deque
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import UUID4, BaseModel, ConfigDict, Field, HttpUrl, TypeAdapter, create_model


class Colour(enum.Enum):
    RED = "red"
    QUOTED = 'a "b"'


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: list[Colour] = []


class Tree(BaseModel):
    ok: bool
    left: "Tree | None" = None


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    a: bool


class Keywords(BaseModel):
    a: bool = Field(alias="$schema")
    b: bool = Field(alias="patternProperties")
    c: Literal[1] = Field(alias="$ref")
    d: None = Field(alias="not")


class Pair(NamedTuple):
    x: bool
    y: Colour


@dataclasses.dataclass
class Point:
    x: float
    y: float = 0


def bounded(kind, **bounds):
    return Annotated[kind, Field(**bounds)]


TYPES = {
    "str": (str, 'a "b"\\ \n é🦜'),
    "lengths": (bounded(str, min_length=6, max_length=30), "é🦜\n456"),
    "pattern": (bounded(str, pattern=r"^[A-Z]{2}-\d{3}$"), "AB-123"),
    "pattern-and-length": (bounded(str, pattern=r"^\w+$", max_length=3), "a_1"),
    "pattern-with-quotes": (bounded(str, pattern=r'^"\\[ab]\t$'), '"\\a\t'),
    "prefix": (bounded(str, pattern="^id-", max_length=6), "id-x y"),
    "int": (int, -120),
    "int-range": (bounded(int, gt=-15, le=1234), 999),
    "multiple": (bounded(int, multiple_of=7, ge=0, lt=500), 343),
    "float": (float, 1.5e-07),
    "share": (bounded(float, ge=0, le=1), 0.75),
    "positive": (bounded(float, gt=0.25, lt=12.5), 12.49),
    "cents": (bounded(float, multiple_of=0.01, ge=0, le=99), 0.07),
    "decimal": (Decimal, Decimal("-12.50")),
    "price": (bounded(Decimal, max_digits=5, decimal_places=2), Decimal("123.45")),
    "bytes": (bytes, b"abc"),
    "date": (dt.date, dt.date(2024, 2, 29)),
    "datetime": (dt.datetime, dt.datetime(2025, 12, 31, 23, 59, 1, 5, dt.UTC)),
    "time": (dt.time, dt.time(7, 30, tzinfo=dt.UTC)),
    "timedelta": (dt.timedelta, dt.timedelta(days=3, seconds=61)),
    "uuid": (uuid.UUID, uuid.UUID(int=5 << 100)),
    "uuid4": (UUID4, uuid.UUID(int=5, version=4)),
    "ipv4": (ipaddress.IPv4Address, ipaddress.IPv4Address("127.0.0.1")),
    "ipv6": (ipaddress.IPv6Address, ipaddress.IPv6Address("::1")),
    "url": (HttpUrl, HttpUrl("https://example.com/a?b=c#d")),
    "path": (Path, Path("a/b.txt")),
    "enum": (Colour, Colour.QUOTED),
    "literal": (Literal[1, "1", True, None, 12], 12),
    "optional": (int | None, None),
    "union": (bool | list[bool] | Cat, [True]),
    "tagged": (bounded(Cat | Dog, discriminator="kind"), Dog(kind="dog", tricks=[Colour.RED])),
    "list": (bounded(list[bool], min_length=2, max_length=4), [True, False, True]),
    "deque": (deque[bool], deque([True])),
    "set": (set[str], {"a"}),
    "frozenset": (frozenset[Colour], frozenset([Colour.RED])),
    "tuple": (tuple[bool, bool], (True, False)),
    "open-tuple": (tuple[bool, ...], ()),
    "named-tuple": (Pair, Pair(True, Colour.RED)),
    "dict": (dict[str, bool], {"a": True, "b": False}),
    "dict-by-enum": (dict[Colour, bool], {Colour.RED: True}),
    "dict-by-pattern": (dict[bounded(str, pattern="^k[0-9]$"), bool], {"k1": True}),
    "small-dict": (bounded(dict[str, None], min_length=1, max_length=2), {"a": None}),
    "any": (Any, {"a": [1, {"b": None}]}),
    "dataclass": (Point, Point(1, -2.5)),
    "recursive": (Tree, Tree(ok=True, left=Tree(ok=False))),
    "extra": (Open, Open(a=True, b=[1])),
    "keywords": (
        Keywords,
        Keywords(**{"$schema": 1, "patternProperties": 0, "$ref": 1, "not": None}),
    ),
}


def _of_type(kind, value):
    model = create_model("Reply", v=(kind, ...))
    text = TypeAdapter(kind).dump_json(value, by_alias=True)
    return model.model_json_schema(), {"v": json.loads(text)}


def _field(schema, value):
    draft = "http://json-schema.org/draft-07/schema#"
    closed = {"type": "object", "required": ["v"], "additionalProperties": False, "$schema": draft}
    return closed | {"properties": {"v": schema}}, {"v": value}


_BOOLEAN = {"type": "boolean"}
_KEYED = {"type": "object", "properties": {"k": _BOOLEAN}, "required": ["k"]}
# In the manner of zod, and of other generators for older drafts.
_WRITTEN = {
    "format-and-pattern": (
        {
            "type": "string",
            "format": "uuid",
            "pattern": "^(h{8}-h{4}-[1-8]h{3}-[89ab]h{3}-h{12})$".replace("h", "[0-9a-fA-F]"),
        },
        "00000000-0000-4000-8000-000000000000",
    ),
    "look-ahead": (
        {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a.]{1,5}@b\.c$"},
        "a.a@b.c",
    ),
    "two-patterns": (
        {"type": "string", "allOf": [{"pattern": "^ab.*"}, {"pattern": ".*z$"}], "maxLength": 5},
        "ab-z",
    ),
    "property": ({"type": "string", "pattern": r"^\p{Lu}[\p{Greek}\d]{1,2}$"}, "\u03a9\u03c91"),
    "record": (
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": _BOOLEAN},
        {"a": True},
    ),
    "pointer": (
        {
            "anyOf": [
                _KEYED,
                {"type": "array", "items": {"$ref": "#/properties/v/anyOf/0/properties/k"}},
            ]
        },
        [True],
    ),
    "intersection": (
        {"allOf": [_KEYED, {"properties": {"n": {"type": "null"}}, "required": ["n"]}]},
        {"k": True, "n": None},
    ),
    "safe-integer": ({"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}, 2**53 - 1),
    "old-tuple": (
        {"type": "array", "items": [_BOOLEAN, {"const": "a"}], "minItems": 2, "maxItems": 2},
        [True, "a"],
    ),
    "old-bound": ({"type": "integer", "minimum": 3, "exclusiveMinimum": True, "maximum": 5}, 4),
    "old-optional": ({"anyOf": [{"not": {}}, _BOOLEAN]}, True),
    "types": ({"type": ["boolean", "null"]}, None),
    "only-required": ({"type": "object", "required": ["a"]}, {"a": 1}),
}

GENERATED = {name: _of_type(*pair) for name, pair in TYPES.items()}
GENERATED |= {name: _field(*pair) for name, pair in _WRITTEN.items()}
