"""The rotary embedding's frequencies, in each of the ways that they are stretched."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Parameters = dict[str, Any]
_TRAINED = "original_max_position_embeddings"


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: tuple[float, ...]  # fewer than half a head's size if only its start is rotated
    gain: float = 1.0


def read_rope(rope: Parameters, head_size: int, longest: int, context: int) -> Rope:
    """Compute the frequencies for `context`, in a model whose own limit is `longest`."""
    size = int(head_size * (rope.get("partial_rotary_factor") or 1))
    plain = float(rope["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    factor = rope.get("factor") or longest / rope.get(_TRAINED, longest)
    frequencies, gain = KINDS[rope["rope_type"]](
        plain, rope | {"factor": factor, "context": context}
    )
    return Rope(tuple(frequencies.tolist()), gain)


def _llama3(plain: Floats, rope: Parameters) -> tuple[Floats, float]:
    """Stretch the low frequencies, and keep those that turn often within the trained context."""
    turns = rope[_TRAINED] * plain / (2 * math.pi)
    low = rope["low_freq_factor"]
    high = rope["high_freq_factor"]
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return plain * (kept + (1 - kept) / rope["factor"]), 1.0


def _yarn(plain: Floats, rope: Parameters) -> tuple[Floats, float]:
    """Stretch the low frequencies, blending by dimension. https://arxiv.org/abs/2309.00071"""

    def dimension_with(turns: float) -> float:
        return len(plain) * math.log(rope[_TRAINED] / (2 * math.pi * turns), rope["rope_theta"])

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope["factor"], 1))

    low = dimension_with(rope.get("beta_fast") or 32)
    high = dimension_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * len(plain) - 1)
    stretched = np.clip((np.arange(len(plain)) - low) / (high - low or 0.001), 0, 1)
    gain = sharpening(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = sharpening(rope["mscale"]) / sharpening(rope["mscale_all_dim"])
    frequencies = plain * (1 - stretched + stretched / rope["factor"])
    return frequencies, rope.get("attention_factor") or gain


def _longrope(plain: Floats, rope: Parameters) -> tuple[Floats, float]:
    """Apply one set of factors. transformers switches as a text grows, which a KV cache cannot."""
    factors = rope["long_factor" if rope["context"] > rope[_TRAINED] else "short_factor"]
    gain = math.sqrt(1 + math.log(max(rope["factor"], 1), rope[_TRAINED]))
    return plain / np.array(factors), rope.get("attention_factor") or gain


KINDS: dict[str, Callable[[Floats, Parameters], tuple[Floats, float]]] = {
    "default": lambda plain, rope: (plain, 1.0),
    "linear": lambda plain, rope: (plain / rope["factor"], 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
