"""Weights in 8 or 4 bits, as the sub-graphs that OpenVINO keeps compressed."""

from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from numpy.typing import NDArray

Node = Any
Floats = NDArray[np.float32]


_GROUPS = (64, 32)
_RANGES = (1.0, 0.95, 0.9, 0.85, 0.8)


def int8_weights(values: Floats) -> Node:
    """Each row gets its own scale. A zero point would slow every step, and gain next to nothing."""
    scale = np.maximum(abs(values).max(axis=1, keepdims=True) / 127, 1e-6).astype(np.float16)
    levels = np.rint(values / scale).clip(-127, 127).astype(np.int8)
    stored = ops.convert(ops.constant(levels), "f16")
    return ops.convert(ops.multiply(stored, ops.constant(scale)), "f32")


def int4_weights(values: Floats) -> Node:
    """Each group of a row gets its own scale and zero, from the range that loses it least."""
    rows, columns = values.shape
    if (size := next((size for size in _GROUPS if columns % size == 0), None)) is None:
        return int8_weights(values)
    groups = values.reshape(rows, -1, size)
    low = np.minimum(groups.min(axis=2, keepdims=True), 0)
    span = np.maximum(groups.max(axis=2, keepdims=True), 0) - low
    zero = np.rint(-15 * low / np.maximum(span, 1e-9))

    def levels(scale: Any) -> Any:
        return (np.rint(groups / scale) + zero).clip(0, 15)

    scales = [np.maximum(span * share / 15, 1e-6).astype(np.float16) for share in _RANGES]
    losses = [np.square((levels(s) - zero) * s - groups).sum(axis=2, keepdims=True) for s in scales]
    scale = np.choose(np.argmin(losses, axis=0), scales)
    centred = ops.subtract(_nibbles(levels(scale)), _nibbles(zero))
    scaled = ops.multiply(centred, ops.constant(scale))
    return ops.convert(ops.reshape(scaled, ops.constant(np.array([rows, columns])), False), "f32")


def _nibbles(levels: Any) -> Node:
    flat = np.append(levels.astype(np.uint8), np.zeros(levels.size % 2, np.uint8))
    tensor = ov.Tensor(ov.Type.u4, levels.shape)
    tensor.data[:] = flat[::2] | flat[1::2] << 4
    return ops.convert(ov.op.Constant(tensor), "f16")
