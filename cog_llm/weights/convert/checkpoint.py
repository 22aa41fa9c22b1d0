"""Reading a checkpoint's tensors, one at a time."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - gives numpy the bfloat16 that safetensors asks it for
import numpy as np
from numpy.typing import NDArray

from ...errors import CorruptWeights
from ..tensors import open_tensors
from .refusals import unsupported

# Of a model that sees too: the start of its text part's names, in both layouts, and of the others'.
_TEXT = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_SIGHT = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_FLOATS = ("F16", "BF16", "F32", "F64")


class Checkpoint:
    def __init__(self, model: str, files: Sequence[Path], *, text_only: bool = False) -> None:
        self.on_read: Callable[[int], object] = lambda count: None
        self.value_count = 0
        self._model = model
        self._files: dict[str, tuple[Any, str]] = {}  # with the name that it has there
        for path in files:
            file = open_tensors(path)
            for name in file.keys():  # noqa: SIM118 - it is not a dict
                if not (text_only and _SIGHT.match(name)):
                    self._files[_TEXT.sub("", name) if text_only else name] = file, name
                    self.value_count += int(np.prod(file.get_slice(name).get_shape()))
        # Old checkpoints store the rope table, which the config determines.
        self._unread = {name for name in self._files if not name.endswith("rotary_emb.inv_freq")}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        if name not in self._files:
            raise CorruptWeights(f"{self._model} lacks the tensor {name}. Fetch the model again.")
        file, own_name = self._files[name]
        stored = file.get_slice(own_name)
        if stored.get_dtype() not in _FLOATS:
            raise unsupported(self._model, f"{name} is stored as {stored.get_dtype()}")
        if tuple(stored.get_shape()) != shape:
            raise CorruptWeights(
                f"{name} of {self._model} has the shape {stored.get_shape()}, but config.json "
                f"implies {list(shape)}. Use the config that belongs to these weights."
            )
        values = np.asarray(file.get_tensor(own_name), np.float32)
        if not -65504 <= values.min() <= values.max() <= 65504:
            raise unsupported(self._model, f"{name} has values that do not fit in 16 bits")
        self._unread.discard(name)
        self.on_read(values.size)
        return values

    def check_all_read(self) -> None:
        """A tensor that the graph does not use means a feature that it does not have."""
        if self._unread:
            raise unsupported(self._model, f"its tensor {min(self._unread)} is not implemented")
