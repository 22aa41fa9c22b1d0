"""Reading and writing safetensors files a few rows at a time, so that memory stays flat.

The library maps a whole file to read it, and needs every tensor at once to write one.
https://github.com/huggingface/safetensors#format
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ..errors import CorruptWeights

Floats = NDArray[np.float32]
Shape = tuple[int, ...]

FLOAT_TYPES = {"F16": np.float16, "BF16": ml_dtypes.bfloat16, "F32": np.float32, "F64": np.float64}
MAX_FLOAT16 = 65504
BLOCK_VALUES = 1 << 21


def row_blocks(shape: Shape) -> Iterator[slice]:
    """Split a tensor's rows into slices of about BLOCK_VALUES values."""
    step = max(BLOCK_VALUES // max(math.prod(shape[1:]), 1), 1)
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor in a file, which is read only on request."""

    path: Path
    dtype: str
    shape: Shape
    offset: int
    size: int  # in bytes

    def read(self, rows: slice = slice(None)) -> Floats:
        """Return these rows as float32."""
        start, stop, _ = rows.indices(self.shape[0])
        kind = np.dtype(FLOAT_TYPES[self.dtype])
        width = math.prod(self.shape[1:])
        with self.path.open("rb") as file:
            file.seek(self.offset + start * width * kind.itemsize)
            data = file.read((stop - start) * width * kind.itemsize)
        return np.frombuffer(data, kind).astype(np.float32).reshape(stop - start, *self.shape[1:])

    def blocks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.size, BLOCK_VALUES):
                yield file.read(min(BLOCK_VALUES, self.size - start))

    def has_bytes_of(self, other: "StoredTensor") -> bool:
        pairs = zip(self.blocks(), other.blocks(), strict=True)
        return self.size == other.size and all(ours == theirs for ours, theirs in pairs)


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    """Return the tensors of a safetensors file, by name."""
    with path.open("rb") as file:  # first, since the library calls any file it cannot open missing
        _check_header(path)
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
        first = file.tell()
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        shape = tuple(entry["shape"])
        tensors[name] = StoredTensor(path, entry["dtype"], shape, first + start, end - start)
    return tensors


def _check_header(path: Path) -> None:
    """Have the library check the header against the file."""
    try:
        safe_open(path, framework="np")
    except SafetensorError as error:
        hint = "Run `git lfs pull`." if path.stat().st_size < 200 else "Fetch it again."
        raise CorruptWeights(f"{path} is cut short or damaged ({error}). {hint}") from None


@dataclass(frozen=True, slots=True)
class ComputedTensor:
    """A tensor whose rows are computed as it is written."""

    dtype: str
    shape: Shape
    read: Callable[[slice], Floats]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * np.dtype(FLOAT_TYPES[self.dtype]).itemsize

    def blocks(self) -> Iterable[bytes]:
        kind = FLOAT_TYPES[self.dtype]
        return (self.read(rows).astype(kind).tobytes() for rows in row_blocks(self.shape))


Tensor = StoredTensor | ComputedTensor


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], on_write: Callable[[int], object]
) -> None:
    """Write a safetensors file, and call `on_write` with the size of each block."""

    def width(name: str) -> int:
        return tensors[name].size // max(math.prod(tensors[name].shape), 1)

    # The widest types go first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: (-width(name), name))
    offset = 0
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    for name in names:
        tensor = tensors[name]
        span = [offset, offset + tensor.size]
        offset += tensor.size
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for block in tensors[name].blocks():
                on_write(file.write(block))
