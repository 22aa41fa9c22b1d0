"""The metadata at the start of a GGUF file.

The `gguf` package would take many seconds over a vocabulary, and refuses a file with any type of
tensor that is newer than itself. https://github.com/ggml-org/ggml/blob/master/docs/gguf.md
"""

import mmap
import struct
from pathlib import Path
from typing import Any

from ...errors import CorruptWeights, UnsupportedModel

MAGIC = b"GGUF"
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_TEXT = 8
_LIST = 9


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == MAGIC


def read_metadata(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        start = file.read(64)
        if not start.startswith(MAGIC):
            advice = "Run `git lfs pull`" if b"git-lfs" in start else "Download it again"
            raise CorruptWeights(f"{path.name} is not a GGUF file. {advice}.")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _Cursor(data).metadata(path.name)
            except (struct.error, KeyError, OverflowError, RecursionError):
                raise CorruptWeights(
                    f"{path.name} is cut short or damaged. Download it again."
                ) from None


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._place = len(MAGIC)

    def metadata(self, name: str) -> dict[str, Any]:
        version = self._numbers("I")[0]
        if version not in (2, 3):
            raise UnsupportedModel(f"{name} is in version {version} of GGUF. Use one in version 3.")
        _, count = self._numbers("Q", 2)
        return {self._value(_TEXT): self._value(*self._numbers("I")) for _ in range(count)}

    def _numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        found = struct.unpack_from(layout := f"<{count}{code}", self._data, self._place)
        self._place += struct.calcsize(layout)
        return found

    def _value(self, kind: int) -> Any:
        if kind == _TEXT:
            return self._numbers("s", *self._numbers("Q"))[0].decode(errors="replace")
        if kind != _LIST:
            return self._numbers(_NUMBERS[kind])[0]
        (inner,), (count,) = self._numbers("I"), self._numbers("Q")
        if inner in _NUMBERS:
            return list(self._numbers(_NUMBERS[inner], count))
        return [self._value(inner) for _ in range(count)]
