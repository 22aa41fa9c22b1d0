"""A Llama-like decoder as a stateful OpenVINO graph.

The shapes of the sub-graphs matter as well as their results: OpenVINO finds the norms, the rotary
embedding and the KV cache by pattern, and replaces them with fused kernels and paged attention.
Each node has a fixed cost in every step, so projections of one input are joined into one.
"""

from collections.abc import Mapping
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
    """Each row gets its own scale. A zero point would slow every step, and gain next to nothing."""
    scale = np.maximum(abs(values).max(axis=1, keepdims=True) / 127, 1e-6).astype(np.float16)
    levels = np.rint(values / scale).clip(-127, 127).astype(np.int8)
    stored = ops.convert(ops.constant(levels), "f16")
    return ops.convert(ops.multiply(stored, ops.constant(scale)), "f32")


def _split(x: Node, axis: int, sizes: list[int]) -> list[Node]:
    return list(ops.variadic_split(x, _ints(axis), _ints(sizes)).outputs())


def _scaled(x: Node, factor: float) -> Node:
    return x if factor == 1 else ops.multiply(x, _floats([[[factor]]]))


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

        # The heads of query, key and value are rotated as one, the value's by no angle.
        turned = [1] * (architecture.heads + architecture.kv_heads) + [0] * architecture.kv_heads
        turns = np.outer(turned, np.tile(architecture.rope_frequencies, 2))[None, :, None]
        positions = ops.convert(ops.unsqueeze(self.positions, _ints([1, 3])), "f32")
        angles = ops.multiply(positions, _floats(turns))
        self.cos, self.sin = ops.cos(angles), ops.sin(angles)

        # Paged attention drops this mask. Plain inference needs it, and is never padded here.
        length = ops.gather(ops.shape_of(self.mask), _ints(1), _ints(0))
        key_positions = ops.range(_ints(0), length, _ints(1), "i64")
        visible = ops.less_equal(key_positions, ops.unsqueeze(self.positions, _ints([1, 3])))
        self.causal_mask = ops.select(visible, _floats(0), _floats(-1e30))

    def model(self) -> Any:
        arch = self.arch
        head = embeddings = self.weights(arch.hidden_size, {"model.embed_tokens": arch.vocab_size})
        hidden = ops.gather(embeddings, ops.convert(self.ids, "i32"), _ints(0))
        hidden = _scaled(hidden, arch.embedding_scale)
        for layer in range(arch.layers):
            name = f"model.layers.{layer}"
            normed = self.norm(hidden, f"{name}.input_layernorm", [1, 1, arch.hidden_size])
            change = self.attention(normed, f"{name}.self_attn", layer)
            hidden = ops.add(hidden, _scaled(change, arch.residual_scale))
            normed = self.norm(hidden, f"{name}.post_attention_layernorm", [1, 1, arch.hidden_size])
            hidden = ops.add(hidden, _scaled(self.feed_forward(normed, name), arch.residual_scale))
        if "lm_head.weight" in self.tensors or not arch.tied_embeddings:
            head = self.weights(arch.hidden_size, {"lm_head": arch.vocab_size})
        normed = self.norm(hidden, "model.norm", [1, 1, arch.hidden_size])
        # Scaled first, since the pipeline expects the last node to be this product.
        logits = ops.matmul(_scaled(normed, arch.logit_scale), head, False, True)
        logits.output(0).set_names({"logits"})
        inputs = [self.ids, self.mask, self.positions, self.beams]
        return ov.Model([ops.result(logits)], self.cache_writes, inputs)

    def weights(self, columns: int, parts: Mapping[str, int]) -> Node:
        """`parts` has the rows of each tensor, and they are stacked."""
        read = [self.tensors.read(f"{name}.weight", (n, columns)) for name, n in parts.items()]
        values = np.concatenate(read) if read[1:] else read[0]
        if self.precision == "int8":
            return _int8_weights(values)
        name = _WIDENED + next(iter(parts))
        return ops.convert(ops.constant(values.astype(np.float16)), "f32", name=name)

    def linear(self, x: Node, module: str, size_in: int, **sizes_out: int) -> Node:
        parts = {f"{module}.{name}": size for name, size in sizes_out.items()}
        y = ops.matmul(x, self.weights(size_in, parts), False, True)
        if not any(name in self.arch.biased for name in sizes_out):
            return y
        biases = [self.tensors.read(f"{name}.bias", (size,)) for name, size in parts.items()]
        return ops.add(y, _floats(np.concatenate(biases)[None, None]))

    def norm(self, x: Node, name: str, shape: list[int]) -> Node:
        one = np.ones([1] * len(shape))
        mean_square = ops.reduce_mean(ops.power(x, _floats(2 * one)), _ints([-1]), True)
        root = ops.sqrt(ops.add(mean_square, _floats(self.arch.norm_epsilon * one)))
        gain = self.tensors.read(f"{name}.weight", (shape[-1],)).reshape(shape)
        return ops.multiply(_floats(gain), ops.multiply(x, ops.divide(_floats(one), root)))

    def feed_forward(self, x: Node, layer: str) -> Node:
        narrow, wide = self.arch.hidden_size, self.arch.intermediate_size
        name, inner, outer = f"{layer}.mlp", {"gate_proj": wide, "up_proj": wide}, "down_proj"
        if self.arch.shared_mlp:
            name, inner, outer = f"{layer}.shared_mlp", {"input_linear": 2 * wide}, "output_linear"
        gate, up = _split(self.linear(x, name, narrow, **inner), -1, [wide, wide])
        return self.linear(ops.multiply(ops.swish(gate), up), name, wide, **{outer: narrow})

    def attention(self, x: Node, name: str, layer: int) -> Node:
        arch = self.arch
        counts = [arch.heads, arch.kv_heads, arch.kv_heads]
        heads = self.heads(x, name, counts)
        if layer not in arch.layers_without_rope:
            heads = self.rotate(heads)
        query, key, value = _split(heads, 1, counts)
        key, value = self.remember(key, layer, "key"), self.remember(value, layer, "value")
        scale = _floats(arch.attention_scale or arch.head_size**-0.5)
        mixed = ops.scaled_dot_product_attention(query, key, value, self.causal_mask, scale)
        width = arch.heads * arch.head_size
        joined = ops.reshape(ops.transpose(mixed, _ints([0, 2, 1, 3])), _ints([0, 0, width]), True)
        return self.linear(joined, name, width, o_proj=arch.hidden_size)

    def heads(self, x: Node, name: str, counts: list[int]) -> Node:
        """Project to [batch, head, position, size]: the query's heads, the key's, the value's."""
        size = self.arch.head_size
        widths = {f"{part}_proj": count * size for part, count in zip("qkv", counts, strict=True)}
        flat = self.linear(x, name, self.arch.hidden_size, **widths)
        heads = ops.reshape(flat, _ints([0, 0, sum(counts), size]), True)
        if self.arch.normed_heads:
            query, key, value = _split(heads, 2, counts)
            query = self.norm(query, f"{name}.q_norm", [1, 1, 1, size])
            key = self.norm(key, f"{name}.k_norm", [1, 1, 1, size])
            heads = ops.concat([query, key, value], 2)
        return ops.transpose(heads, _ints([0, 2, 1, 3]))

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
