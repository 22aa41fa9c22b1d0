"""A Llama-like decoder as a stateful OpenVINO graph.

The shapes of the sub-graphs matter as well as their results: OpenVINO finds the norms, the rotary
embedding and the KV cache by pattern, and replaces them with fused kernels and paged attention.
"""

from pathlib import Path
from typing import Any, Protocol
from xml.etree import ElementTree

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from numpy.typing import NDArray
from openvino.op.util import Variable, VariableInfo

from ..model import OPENVINO_GRAPH
from .architecture import Architecture

Node = Any

_WIDENED = "widen:"


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]: ...


def _floats(values: Any) -> Node:
    return ops.constant(np.asarray(values, np.float32))


def _ints(values: Any) -> Node:
    return ops.constant(np.asarray(values, np.int64))


def _input(name: str, rank: int, dtype: type) -> Node:
    parameter = ops.parameter([-1] * rank, dtype, name=name)
    parameter.output(0).set_names({name})
    return parameter


def _int8_weights(values: NDArray[np.float32]) -> Node:
    """Each row gets its own scale and zero point, and zero stays exact."""
    low = values.min(axis=1, keepdims=True, initial=0)
    high = values.max(axis=1, keepdims=True, initial=0)
    scale = np.maximum((high - low) / 255, 1e-6).astype(np.float16)
    zero = np.rint(-low / scale).clip(0, 255)
    levels = np.rint(values / scale + zero).clip(0, 255)
    stored = [ops.convert(ops.constant(part.astype(np.uint8)), "f16") for part in (levels, zero)]
    return ops.convert(ops.multiply(ops.subtract(*stored), ops.constant(scale)), "f32")


class _Builder:
    def __init__(self, architecture: Architecture, tensors: Tensors, precision: str) -> None:
        self.arch = architecture
        self.tensors = tensors
        self.precision = precision
        self.cache_writes: list[Node] = []
        self.ids = _input("input_ids", 2, np.int64)
        self.mask = _input("attention_mask", 2, np.int64)
        self.positions = _input("position_ids", 2, np.int64)
        self.beams = _input("beam_idx", 1, np.int32)
        self.batch_size = ops.gather(ops.shape_of(self.ids), _ints([0]), _ints(0))

        turns = _floats(np.tile(architecture.rope_frequencies, 2)[None, None])
        angles = ops.multiply(ops.convert(ops.unsqueeze(self.positions, _ints(2)), "f32"), turns)
        self.cos = ops.unsqueeze(ops.cos(angles), _ints(1))
        self.sin = ops.unsqueeze(ops.sin(angles), _ints(1))

        # Paged attention drops this mask. Plain inference needs it, and is never padded here.
        length = ops.gather(ops.shape_of(self.mask), _ints(1), _ints(0))
        key_positions = ops.range(_ints(0), length, _ints(1), "i64")
        visible = ops.less_equal(key_positions, ops.unsqueeze(self.positions, _ints([1, 3])))
        self.causal_mask = ops.select(visible, _floats(0), _floats(-1e30))

    def model(self) -> Any:
        arch = self.arch
        head = embeddings = self.weights("model.embed_tokens", arch.vocab_size, arch.hidden_size)
        hidden = ops.gather(embeddings, ops.convert(self.ids, "i32"), _ints(0))
        for layer in range(arch.layers):
            name = f"model.layers.{layer}"
            normed = self.norm(hidden, f"{name}.input_layernorm", [1, 1, arch.hidden_size])
            hidden = ops.add(hidden, self.attention(normed, f"{name}.self_attn", layer))
            normed = self.norm(hidden, f"{name}.post_attention_layernorm", [1, 1, arch.hidden_size])
            hidden = ops.add(hidden, self.feed_forward(normed, f"{name}.mlp"))
        if "lm_head.weight" in self.tensors or not arch.tied_embeddings:
            head = self.weights("lm_head", arch.vocab_size, arch.hidden_size)
        normed = self.norm(hidden, "model.norm", [1, 1, arch.hidden_size])
        logits = ops.matmul(normed, head, False, True)
        logits.output(0).set_names({"logits"})
        inputs = [self.ids, self.mask, self.positions, self.beams]
        return ov.Model([ops.result(logits)], self.cache_writes, inputs)

    def weights(self, name: str, rows: int, columns: int) -> Node:
        values = self.tensors.read(f"{name}.weight", (rows, columns))
        if self.precision == "int8":
            return _int8_weights(values)
        return ops.convert(ops.constant(values.astype(np.float16)), "f32", name=_WIDENED + name)

    def linear(self, x: Node, name: str, size_in: int, size_out: int) -> Node:
        y = ops.matmul(x, self.weights(name, size_out, size_in), False, True)
        if name.rpartition(".")[2] in self.arch.biased:
            y = ops.add(y, _floats(self.tensors.read(f"{name}.bias", (size_out,))[None, None]))
        return y

    def norm(self, x: Node, name: str, shape: list[int]) -> Node:
        one = np.ones([1] * len(shape))
        mean_square = ops.reduce_mean(ops.power(x, _floats(2 * one)), _ints([-1]), True)
        root = ops.sqrt(ops.add(mean_square, _floats(self.arch.norm_epsilon * one)))
        gain = self.tensors.read(f"{name}.weight", (shape[-1],)).reshape(shape)
        return ops.multiply(_floats(gain), ops.multiply(x, ops.divide(_floats(one), root)))

    def feed_forward(self, x: Node, name: str) -> Node:
        narrow, wide = self.arch.hidden_size, self.arch.intermediate_size
        gate = ops.swish(self.linear(x, f"{name}.gate_proj", narrow, wide))
        gated = ops.multiply(gate, self.linear(x, f"{name}.up_proj", narrow, wide))
        return self.linear(gated, f"{name}.down_proj", wide, narrow)

    def attention(self, x: Node, name: str, layer: int) -> Node:
        arch = self.arch
        query = self.rotate(self.heads(x, name, "q", arch.heads))
        key = self.remember(self.rotate(self.heads(x, name, "k", arch.kv_heads)), layer, "key")
        value = self.remember(self.heads(x, name, "v", arch.kv_heads), layer, "value")
        scale = _floats(arch.head_size**-0.5)
        mixed = ops.scaled_dot_product_attention(query, key, value, self.causal_mask, scale)
        width = arch.heads * arch.head_size
        joined = ops.reshape(ops.transpose(mixed, _ints([0, 2, 1, 3])), _ints([0, 0, width]), True)
        return self.linear(joined, f"{name}.o_proj", width, arch.hidden_size)

    def heads(self, x: Node, name: str, letter: str, count: int) -> Node:
        """Project to [batch, head, position, size]."""
        size = self.arch.head_size
        flat = self.linear(x, f"{name}.{letter}_proj", self.arch.hidden_size, count * size)
        split = ops.reshape(flat, _ints([0, 0, count, size]), True)
        if self.arch.normed_heads and letter != "v":
            split = self.norm(split, f"{name}.{letter}_norm", [1, 1, 1, size])
        return ops.transpose(split, _ints([0, 2, 1, 3]))

    def rotate(self, x: Node) -> Node:
        half = self.arch.head_size // 2
        first, second = (
            ops.slice(x, _ints([start]), _ints([stop]), _ints([1]), _ints([3]))
            for start, stop in ((0, half), (half, np.iinfo(np.int64).max))
        )
        turned = ops.concat([ops.multiply(second, _floats([[[[-1]]]])), first], -1)
        return ops.add(ops.multiply(x, self.cos), ops.multiply(turned, self.sin))

    def remember(self, new: Node, layer: int, part: str) -> Node:
        """Append to the KV cache, and return all of it with one copy for each query head."""
        arch = self.arch
        info = VariableInfo()
        info.data_shape = ov.PartialShape([-1, arch.kv_heads, -1, arch.head_size])
        info.data_type = ov.Type.f32
        info.variable_id = f"past_key_values.{layer}.{part}present.{layer}.{part}"
        variable = Variable(info)
        empty_shape = ops.concat([self.batch_size, _ints([arch.kv_heads, 0, arch.head_size])], 0)
        past = ops.read_value(ops.broadcast(_floats(0), empty_shape), variable)
        whole = ops.concat([ops.gather(past, self.beams, _ints(0)), new], 2)
        self.cache_writes.append(ops.assign(whole, variable))
        if arch.heads == arch.kv_heads:
            return whole
        copies = _ints([1, 1, arch.heads // arch.kv_heads, 1, 1])
        spread = ops.broadcast(ops.unsqueeze(whole, _ints(2)), copies, None, "BIDIRECTIONAL")
        return ops.reshape(spread, _ints([0, arch.heads, -1, arch.head_size]), True)


def write_graph(architecture: Architecture, tensors: Tensors, precision: str, folder: Path) -> None:
    path = folder / OPENVINO_GRAPH
    ov.save_model(_Builder(architecture, tensors, precision).model(), path, compress_to_fp16=False)
    # Without this mark, which Python cannot set on a node, f16 weights are widened at load.
    tree = ElementTree.parse(path)
    for layer in tree.iter("layer"):
        if layer.get("name", "").startswith(_WIDENED):
            marks = ElementTree.SubElement(layer, "rt_info")
            ElementTree.SubElement(marks, "attribute", name="decompression", version="0")
    tree.write(path, encoding="utf-8", xml_declaration=True)
