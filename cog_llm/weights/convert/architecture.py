"""What a checkpoint's config says about its graph, and what of that is not implemented."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import CorruptWeights, UnsupportedModel
from ...text.tokenizer import from_transformers
from .layout import unsupported

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite", "granitemoehybrid")
_GRANITE_4 = "granitemoehybrid"


@dataclass(frozen=True, slots=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    rope_frequencies: NDArray[np.float32]
    context_length: int
    tied_embeddings: bool = True
    biased: frozenset[str] = frozenset()  # the projections that have a bias
    normed_heads: bool = False
    layers_without_rope: frozenset[int] = frozenset()
    shared_mlp: bool = False  # Granite 4's names, with gate and up as one tensor
    # Granite's multipliers. Without its own, attention is scaled by the size of a head.
    embedding_scale: float = 1.0
    attention_scale: float | None = None
    residual_scale: float = 1.0
    logit_scale: float = 1.0


def read_architecture(model: str, raw: dict[str, Any], context_length: int | None) -> Architecture:
    family = raw.get("model_type")
    if family not in FAMILIES:
        raise unsupported(
            model, f"its architecture is {family!r}, and only {', '.join(FAMILIES)} are built in"
        )
    try:
        # transformers knows each family's defaults, and both spellings of the rope settings.
        config = from_transformers("CONFIG_MAPPING")[family].from_dict(dict(raw)).to_dict()
        _refuse_unimplemented(model, config)
        head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        shared_mlp = family == _GRANITE_4
        return Architecture(
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            intermediate_size=config[
                "shared_intermediate_size" if shared_mlp else "intermediate_size"
            ],
            layers=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            kv_heads=config.get("num_key_value_heads") or config["num_attention_heads"],
            head_size=head_size,
            norm_epsilon=config["rms_norm_eps"],
            rope_frequencies=_rope_frequencies(config["rope_parameters"], head_size),
            context_length=_exact_context(model, config, context_length),
            tied_embeddings=bool(config.get("tie_word_embeddings")),
            biased=_biased_projections(family, config),
            normed_heads=family == "qwen3",
            layers_without_rope=_layers_without_rope(family, config),
            shared_mlp=shared_mlp,
            **(_multipliers(config) if family.startswith("granite") else {}),
        )
    except UnsupportedModel:
        raise
    except Exception as error:  # transformers' validators have error types of their own
        reason = " ".join(str(error).split())[:300]
        raise CorruptWeights(
            f"config.json of {model} is invalid ({type(error).__name__}: {reason}). Fix it."
        ) from error


def _refuse_unimplemented(model: str, config: dict[str, Any]) -> None:
    rope = config["rope_parameters"]
    head = (config.get("architectures") or ["ForCausalLM"])[0]
    is_hybrid = config["model_type"] == _GRANITE_4
    for name, value, implemented in (
        ("layer_types", "Mamba", not is_hybrid or set(config["layer_types"]) == {"full_attention"}),
        ("num_local_experts", "experts", not (is_hybrid and config["num_local_experts"])),
        ("architectures", head, head.endswith("ForCausalLM")),
        ("auto_map", "custom code", "AutoModelForCausalLM" not in (config.get("auto_map") or {})),
        ("quantization_config", "set", not config.get("quantization_config")),
        ("hidden_act", config["hidden_act"], config["hidden_act"] in ("silu", "swish")),
        ("rope type", rope["rope_type"], rope["rope_type"] in ("default", "linear", "llama3")),
        ("rope_interleaved", True, not config.get("rope_interleaved")),
        ("is_causal", False, config.get("is_causal", True)),
        ("partial_rotary_factor", "set", (rope | config).get("partial_rotary_factor") in (None, 1)),
    ):
        if not implemented:
            raise unsupported(model, f"{name} ({value}) is not implemented")


def _exact_context(model: str, config: dict[str, Any], wanted: int | None) -> int:
    """Sliding-window attention is plain attention for as long as the text fits the window."""
    context: int = config["max_position_embeddings"]
    window: int | None = config.get("sliding_window")
    slides = config["model_type"] == "mistral" or "sliding_attention" in (
        config.get("layer_types") or ()
    )
    if not slides or not window or window >= context:
        return context
    if wanted is None or wanted > window:
        raise unsupported(
            model,
            f"sliding_window ({window}) is not implemented. With `context_length: {window}` the "
            "model runs exactly, within that window; for more, it needs exporting",
        )
    return window


def _biased_projections(family: str, config: dict[str, Any]) -> frozenset[str]:
    biased = {"q_proj", "k_proj", "v_proj"} if family == "qwen2" else set()
    if family not in ("mistral", "qwen2") and config["attention_bias"]:
        biased |= {"q_proj", "k_proj", "v_proj", "o_proj"}
    if family in ("llama", "smollm3", "granite") and config["mlp_bias"]:
        biased |= {"gate_proj", "up_proj", "down_proj"}
    return frozenset(biased)


def _layers_without_rope(family: str, config: dict[str, Any]) -> frozenset[int]:
    layers = range(config["num_hidden_layers"])
    if family == "smollm3":  # despite its name, the list has a 1 where there is rope
        return frozenset(layer for layer in layers if not config["no_rope_layers"][layer])
    has_none = family == _GRANITE_4 and config["position_embedding_type"] != "rope"
    return frozenset(layers if has_none else ())


def _multipliers(config: dict[str, Any]) -> dict[str, Any]:
    parts = ("embedding", "attention", "residual")
    scales = {f"{part}_scale": float(config[f"{part}_multiplier"]) for part in parts}
    return scales | {"logit_scale": 1 / config["logits_scaling"]}


def _rope_frequencies(rope: dict[str, Any], head_size: int) -> NDArray[np.float32]:
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    if rope["rope_type"] == "linear":
        frequencies /= rope["factor"]
    elif rope["rope_type"] == "llama3":
        # Waves that turn often within the trained context stay, slow ones are stretched by the
        # factor, and those between are blended.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
        frequencies *= kept + (1 - kept) / rope["factor"]
    return np.asarray(frequencies, np.float32)
