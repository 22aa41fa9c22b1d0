"""Dataclasses for what every request makes anew."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """Frozen only for the type checker: a frozen dataclass is several times slower to make."""
    return dataclass(slots=True, unsafe_hash=True)(cls)
