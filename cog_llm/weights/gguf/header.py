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
# The format's type codes: those of numbers, each with its `struct` code, and the two others.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_TEXT = 8
_LIST = 9


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == MAGIC


def read_metadata(path: Path) -> dict[str, Any]:
    """Return the header's keys and values. No tensor is read."""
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


def has_whole_metadata(start: bytes) -> bool:
    """Say whether `read_metadata` would need no more of a file than this."""
    try:
        _Cursor(start).metadata("")
    except struct.error:
        return False
    except (UnsupportedModel, KeyError, OverflowError, RecursionError):
        pass  # it will report that
    return True


class _Cursor:
    """Reads one value after another from the header."""

    def __init__(self, data: mmap.mmap | bytes) -> None:
        self._data = data
        self._place = len(MAGIC)

    def metadata(self, name: str) -> dict[str, Any]:
        version = self._number("I")
        if version not in (2, 3):
            raise UnsupportedModel(f"{name} is in version {version} of GGUF. Use one in version 3.")
        self._number("Q")  # the count of tensors
        metadata = {}
        for _ in range(self._number("Q")):
            key = self._value(_TEXT)
            metadata[key] = self._value(self._number("I"))
        return metadata

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(layout, self._data, self._place)
        self._place += struct.calcsize(layout)
        return values

    def _number(self, code: str) -> Any:
        return self._unpack(f"<{code}")[0]

    def _value(self, kind: int) -> Any:
        if kind == _TEXT:
            length = self._number("Q")
            return self._unpack(f"<{length}s")[0].decode(errors="replace")
        if kind != _LIST:
            return self._number(_NUMBERS[kind])
        item_kind, count = self._unpack("<IQ")
        if item_kind in _NUMBERS:
            return list(self._unpack(f"<{count}{_NUMBERS[item_kind]}"))
        return [self._value(item_kind) for _ in range(count)]
