"""Tiny checkpoints with seeded random weights, written without torch."""

import json
import zlib

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

VOCAB = 512
BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.11,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
}
GRANITE_4 = GRANITE | {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 80,
    "position_embedding_type": "rope",
}
WINDOW = {"sliding_window": 40}
GEMMA = WINDOW | {
    "head_dim": 32,
    "query_pre_attn_scalar": 24,
    "tie_word_embeddings": False,
    "layer_types": ["sliding_attention", "full_attention"],
    "pad_token_id": 0,
}
GEMMA_3 = GEMMA | {
    "model_type": "gemma3_text",
    "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256}
PHI = {"model_type": "phi3", "pad_token_id": 0}
PHI_4_MINI = PHI | {
    "partial_rotary_factor": 0.75,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
        "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
    },
}
# For each: its config, the type of its tensors and its number of shards.
VARIANTS = {
    "llama": ({"model_type": "llama"}, "bf16", 1),
    "llama-tied-sharded": ({"model_type": "llama", "tie_word_embeddings": True}, "f16", 3),
    "llama-biases-no-groups": (
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
        "f32",
        1,
    ),
    "llama3-rope": ({"model_type": "llama", "rope_scaling": LLAMA3_ROPE}, "bf16", 1),
    "llama-linear-rope": (
        {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 4.0}},
        "bf16",
        1,
    ),
    "mistral": ({"model_type": "mistral", "sliding_window": None, "head_dim": 32}, "bf16", 2),
    "qwen2": (
        {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": False},
        "bf16",
        1,
    ),
    "qwen3": (
        {
            "model_type": "qwen3",
            "head_dim": 32,
            "tie_word_embeddings": True,
            "rope_theta": None,
            "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
        },
        "bf16",
        1,
    ),
    "smollm3": (
        {"model_type": "smollm3", "no_rope_layers": [1, 0], "pad_token_id": None},
        "bf16",
        1,
    ),
    "granite3": (
        GRANITE | {"model_type": "granite", "attention_bias": True, "mlp_bias": True},
        "bf16",
        1,
    ),
    "granite4": (GRANITE_4, "bf16", 1),
    "granite4-no-rope": (GRANITE_4 | {"position_embedding_type": "nope"}, "bf16", 1),
    "mistral-window": (WINDOW | {"model_type": "mistral"}, "bf16", 1),
    "qwen2-window": (
        {
            "model_type": "qwen2",
            "sliding_window": 8,
            "use_sliding_window": True,
            "max_window_layers": 1,
        },
        "bf16",
        1,
    ),
    "qwen3-yarn": ({"model_type": "qwen3", "head_dim": 32, "rope_scaling": YARN}, "bf16", 1),
    "llama-yarn-tuned": (
        {
            "model_type": "llama",
            "rope_scaling": YARN
            | {"beta_fast": 8, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False},
        },
        "bf16",
        1,
    ),
    "gemma2": (
        GEMMA
        | {"model_type": "gemma2", "attn_logit_softcapping": None, "final_logit_softcapping": 3.0},
        "bf16",
        1,
    ),
    "gemma3": (GEMMA_3, "bf16", 1),
    "phi3": (PHI | WINDOW, "bf16", 1),
    "phi4-mini": (PHI_4_MINI | {"original_max_position_embeddings": 128}, "bf16", 1),
    "phi4-mini-long": (PHI_4_MINI | {"original_max_position_embeddings": 64}, "bf16", 1),
    "olmo2": ({"model_type": "olmo2", "pad_token_id": 0}, "f32", 1),
    "olmo3": (GEMMA | {"model_type": "olmo3", "head_dim": 16, "rope_scaling": YARN}, "bf16", 1),
}
PROMPT_IDS = np.random.RandomState(7).randint(3, VOCAB, 100).tolist()

_DTYPES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32}


def shapes(config):
    hidden = config["hidden_size"]
    wide = config["intermediate_size"]
    head = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries = head * config["num_attention_heads"]
    keys = head * config["num_key_value_heads"]
    found = {"model.embed_tokens.weight": (VOCAB, hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        found["lm_head.weight"] = (VOCAB, hidden)
    attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
    attention["o"] = (hidden, queries)
    mlp = {"gate": (wide, hidden), "up": (wide, hidden), "down": (hidden, wide)}
    family = config["model_type"]
    norms = ["post_attention", "input"]
    if family.startswith("olmo"):
        norms = ["post_attention", "post_feedforward"]
    elif family.startswith("gemma"):
        norms += ["post_feedforward", "pre_feedforward"]
    if family == "phi3":
        attention = {"qkv": (queries + 2 * keys, hidden), "o": attention["o"]}
        mlp = {"gate_up": (2 * wide, hidden), "down": mlp["down"]}
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        for norm in norms:
            found[f"{prefix}.{norm}_layernorm.weight"] = (hidden,)
        for letter, shape in attention.items():
            found[f"{prefix}.self_attn.{letter}_proj.weight"] = shape
            if config.get("attention_bias") or (config["model_type"] == "qwen2" and letter != "o"):
                found[f"{prefix}.self_attn.{letter}_proj.bias"] = shape[:1]
            if family in ("qwen3", "gemma3_text", "olmo2", "olmo3") and letter in "qk":
                size = shape[0] if "olmo" in family else head
                found[f"{prefix}.self_attn.{letter}_norm.weight"] = (size,)
        shared = config.get("shared_intermediate_size")
        if shared:
            found[f"{prefix}.shared_mlp.input_linear.weight"] = (2 * shared, hidden)
            found[f"{prefix}.shared_mlp.output_linear.weight"] = (hidden, shared)
            continue
        for name, shape in mlp.items():
            found[f"{prefix}.mlp.{name}_proj.weight"] = shape
            if config.get("mlp_bias"):
                found[f"{prefix}.mlp.{name}_proj.bias"] = shape[:1]
    return found


def random_tensor(name, shape):
    values = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.2, shape)
    # Rounded so that every stored type holds the same numbers.
    return (np.round(values * 64) / 64 + ("norm" in name)).astype(np.float32)


def write_checkpoint(folder, variant="llama", *, tensors=None, **overrides):
    """Write one of VARIANTS. `tensors` adds or replaces tensors, or removes those that are None."""
    changes, dtype, shard_count = VARIANTS[variant]
    config = BASE | changes
    if config["rope_theta"] is None:
        del config["rope_theta"]
    values = {k: random_tensor(k, s).astype(_DTYPES[dtype]) for k, s in shapes(config).items()}
    values = {k: v for k, v in (values | (tensors or {})).items() if v is not None}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | overrides))
    files = [f"model-{n:05d}-of-{shard_count:05d}.safetensors" for n in range(1, shard_count + 1)]
    if shard_count == 1:
        files = ["model.safetensors"]
    places = {name: files[index % shard_count] for index, name in enumerate(values)}
    for file in files:
        shard = {name: values[name] for name in values if places[name] == file}
        save_file(shard, folder / file, metadata={"format": "pt"})
    if shard_count > 1:
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder
