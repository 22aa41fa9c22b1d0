"""How each family of models differs from Llama, where its config does not say."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

_QKV = ("q_proj", "k_proj", "v_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True, slots=True)
class Family:
    """One `model_type`. The defaults describe a Llama without biases."""

    # The names of its tensors. One name for several projections means that they are stacked.
    attention_inputs: tuple[str, ...] = _QKV
    mlp: str = "mlp"
    mlp_inputs: tuple[str, ...] = _MLP[:2]
    mlp_output: str = _MLP[2]
    # The norms before and after each half of a layer, where it has them.
    attention_norms: tuple[str, str] = ("input_layernorm", "")
    mlp_norms: tuple[str, str] = ("post_attention_layernorm", "")
    head_norms: Literal["", "each", "together"] = ""  # of the query's heads and the key's
    norm_offset: float = 0.0  # added to the stored weights of its norms
    scales_embeddings: bool = False  # by the root of their size
    always_slides: bool = False  # a window, if it has one, is that of every layer
    # For each key of its config, the projections to which that gives a bias. "" is always true.
    biases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Our name for a value, and the key that this family has for it.
    keys: Mapping[str, str] = field(default_factory=dict)


_ATTENTION_BIAS = {"attention_bias": (*_QKV, "o_proj")}
_LLAMA = Family(biases=_ATTENTION_BIAS | {"mlp_bias": _MLP})
_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "attention_scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_divisor": "logits_scaling",
}
_NORMS_AFTER = ("post_attention_layernorm", "post_feedforward_layernorm")
_GEMMA_2 = Family(
    attention_norms=("input_layernorm", _NORMS_AFTER[0]),
    mlp_norms=("pre_feedforward_layernorm", _NORMS_AFTER[1]),
    norm_offset=1.0,
    scales_embeddings=True,
    biases=_ATTENTION_BIAS,
    keys={
        "hidden_act": "hidden_activation",
        "query_size": "query_pre_attn_scalar",
        "logit_cap": "final_logit_softcapping",
    },
)
_OLMO_2 = Family(
    attention_norms=("", _NORMS_AFTER[0]),
    mlp_norms=("", _NORMS_AFTER[1]),
    head_norms="together",
    biases=_ATTENTION_BIAS,
)

FAMILIES = {
    "llama": _LLAMA,
    "mistral": Family(always_slides=True),
    "qwen2": Family(biases={"": _QKV}),
    "qwen3": Family(head_norms="each", biases=_ATTENTION_BIAS),
    "smollm3": replace(_LLAMA, keys={"layers_with_rope": "no_rope_layers"}),  # despite its name
    "granite": replace(_LLAMA, keys=_MULTIPLIERS),
    "granitemoehybrid": Family(
        mlp="shared_mlp",
        mlp_inputs=("input_linear",),
        mlp_output="output_linear",
        biases=_ATTENTION_BIAS,
        keys=_MULTIPLIERS
        | {"intermediate_size": "shared_intermediate_size", "positions": "position_embedding_type"},
    ),
    "gemma2": _GEMMA_2,
    "gemma3_text": replace(_GEMMA_2, head_norms="each"),
    "phi3": Family(("qkv_proj",), mlp_inputs=("gate_up_proj",), always_slides=True),
    "olmo2": _OLMO_2,
    "olmo3": _OLMO_2,
}
# Vision models, and the family of their text part, which alone is converted.
TEXT_PARTS = {"gemma3": "gemma3_text"}
