"""Dataclasses for what every request makes anew."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """Frozen only for the type checker: a frozen dataclass is several times slower to make."""
    return dataclass(slots=True, unsafe_hash=True)(cls)


def changed(original: T, **changes: Any) -> T:
    """As `dataclasses.replace`, in a fifth of its time."""
    kind: type = type(original)
    copy: T = kind(*_values(kind)(original))
    for name, value in changes.items():
        setattr(copy, name, value)
    return copy


@cache
def _values(kind: Any) -> Callable[[Any], tuple[Any, ...]]:
    return attrgetter(*(each.name for each in fields(kind)))
