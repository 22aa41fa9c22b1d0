"""How much a model's KV cache grows with each token, from its config."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..text.tokenizer import from_transformers

# Other names that configs have for Llama's keys.
_NAMES = {
    "num_hidden_layers": ("n_layer", "num_layers", "n_layers"),
    "num_attention_heads": ("n_head", "num_heads", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "multi_query_group_num"),
    "hidden_size": ("n_embd", "d_model"),
    "head_dim": ("head_size", "kv_channels"),
}
# The kinds of layer that keep a key and a value for each token, and the key of each one's reach.
_WINDOW_KEYS = {
    "attention": "",
    "full_attention": "",
    "hybrid": "",
    "sliding_attention": "sliding_window",
    "chunked_attention": "attention_chunk_size",
}


@dataclass(frozen=True, slots=True)
class Attention:
    """The layers that have a KV cache."""

    windows: tuple[int | None, ...]  # for each, the tokens that it keeps, if not all
    values: int  # that one of them keeps for a token
    heads: int = 0  # 0 if they are not known
    kv_heads: int = 1  # among which GPUs can share out the cache

    def cached_values(self, tokens: int, *, slides: bool) -> int:
        """Count one request's values. An engine that `slides` forgets what a window has left."""
        kept = (min(tokens, window) if window and slides else tokens for window in self.windows)
        return self.values * sum(kept)


def read_attention(config: Mapping[str, Any]) -> Attention | None:
    """Read a config.json, or return None if it does not describe its attention in a known way."""
    if "kv_values_per_token" in config:  # of a GGUF file
        return Attention((None,), config["kv_values_per_token"])
    text = _with_defaults(config.get("pretrained_config") or config)

    def number(name: str) -> int:
        values = (text.get(key) for key in (name, *_NAMES.get(name, ())))
        return next((value for value in values if isinstance(value, int) and value > 0), 0)

    layers = number("num_hidden_layers")
    heads = number("num_attention_heads")
    if not (layers and heads):
        return None
    kv_heads = 1 if text.get("multi_query") else number("num_key_value_heads") or heads
    values = 2 * kv_heads * (number("head_dim") or number("hidden_size") // heads)
    if number("kv_lora_rank"):  # latent attention keeps one short vector for all heads
        kv_heads = 1
        values = number("kv_lora_rank") + number("qk_rope_head_dim")
    slides = number("sliding_window") and text.get("use_sliding_window", True)
    usual = "sliding_attention" if slides else "full_attention"
    kinds = text.get("layer_types") or text.get("layers_block_type") or [usual] * layers
    kinds = kinds[: layers - number("num_kv_shared_layers")]
    windows = [number(_WINDOW_KEYS[kind]) or None for kind in kinds if kind in _WINDOW_KEYS]
    return Attention(tuple(windows), values, heads, kv_heads)


def _with_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config of the model's text part, with what transformers knows of its family."""
    full = dict(config)
    with contextlib.suppress(Exception):  # a family that it lacks, or one of its own errors
        full = from_transformers("CONFIG_MAPPING")[config["model_type"]].from_dict(full).to_dict()
    return full | (full.get("text_config") or {})
