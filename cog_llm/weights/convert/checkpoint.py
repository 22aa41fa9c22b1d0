"""Reading a checkpoint's tensors, one at a time."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from ...errors import CorruptWeights
from ..tensors import FLOAT_TYPES, MAX_FLOAT16, Floats, Shape, StoredTensor, list_tensors
from .refusals import unsupported

# How the names of a vision model's tensors start: its text part's, in both layouts, and the rest.
_TEXT = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


class Checkpoint:
    """Gives the converter each tensor, checked against the shape that the config implies."""

    def __init__(self, model: str, files: Sequence[Path], *, text_only: bool = False) -> None:
        self.on_read: Callable[[int], object] = lambda count: None
        self._model = model
        self._tensors: dict[str, StoredTensor] = {}
        for path in files:
            for name, tensor in list_tensors(path).items():
                if not text_only:
                    self._tensors[name] = tensor
                elif not _VISION.match(name):
                    self._tensors[_TEXT.sub("", name)] = tensor
        self.value_count = sum(math.prod(tensor.shape) for tensor in self._tensors.values())
        # Old checkpoints store the rope table, which the config determines.
        self._unread = {name for name in self._tensors if not name.endswith("rotary_emb.inv_freq")}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, shape: Shape) -> Floats:
        if name not in self._tensors:
            raise CorruptWeights(f"{self._model} lacks the tensor {name}. Fetch the model again.")
        tensor = self._tensors[name]
        if tensor.dtype not in FLOAT_TYPES:
            raise unsupported(self._model, f"{name} is stored as {tensor.dtype}")
        if tensor.shape != shape:
            raise CorruptWeights(
                f"{name} of {self._model} has the shape {list(tensor.shape)}, but config.json "
                f"implies {list(shape)}. Use the config that belongs to these weights."
            )
        values = tensor.read()
        if not -MAX_FLOAT16 <= values.min() <= values.max() <= MAX_FLOAT16:
            raise unsupported(self._model, f"{name} has values that do not fit in 16 bits")
        self._unread.discard(name)
        self.on_read(values.size)
        return values

    def check_all_read(self) -> None:
        """Refuse a tensor that the graph did not use, since it means a feature that we lack."""
        if self._unread:
            raise unsupported(self._model, f"its tensor {min(self._unread)} is not implemented")
