"""Tiny LoRA adapters with seeded random weights, laid out as peft saves them, without torch."""

import json
import re

import numpy as np
from safetensors.numpy import save_file

from .tiny_models import BASE, PROMPT_IDS, VARIANTS, VOCAB, random_tensor, shapes

TIED = "llama-tied-sharded"
BIASED = "llama-biases-no-groups"
QV = ["q_proj", "v_proj"]
ALL = [*QV, "k_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TABLES = ["embed_tokens", "lm_head"]
PATTERNS = {
    "rank_pattern": {"q_proj": 2, "layers.1.mlp.up_proj": 3},
    "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 1},
}
# For each: its base, its config, and how many tokens it adds.
ADAPTERS = {
    "plain": ("llama", {}, 0),
    "every projection": ("mistral", {"target_modules": ALL, "lora_alpha": 3}, 0),
    "rslora and patterns": ("qwen3", {"target_modules": ALL, "use_rslora": True} | PATTERNS, 0),
    "one layer": ("llama", {"layers_to_transform": [0]}, 0),
    "dora": (BIASED, {"use_dora": True}, 0),
    "biases": (BIASED, {"lora_bias": True, "bias": "lora_only"}, 0),
    "saved modules": ("llama", {"modules_to_save": ["norm", "lm_head"]}, 0),
    "added tokens": ("llama", {"modules_to_save": TABLES}, 8),
    "added tokens, tied": (TIED, {"modules_to_save": TABLES}, 8),
    "saved embeddings, tied": (TIED, {"modules_to_save": TABLES[:1]}, 0),
    "embeddings, tied": (TIED, {"target_modules": [*QV, "embed_tokens"]}, 0),
    "head, tied": (TIED, {"target_modules": [*QV, "lm_head"]}, 0),
    "trained tokens, tied": (TIED, {"trainable_token_indices": [5, PROMPT_IDS[-1]]}, 0),
}


def _tensors(variant, config, added, salt):
    def random(name, shape, scale=1.0):
        return random_tensor(f"{salt}{name}", shape) * scale

    found = {}
    for name, shape in (
        {"lm_head.weight": (VOCAB, 64)} | shapes(BASE | VARIANTS[variant][0])
    ).items():
        module, _, parameter = name.rpartition(".")
        is_table = module.endswith(tuple(TABLES))
        if module.endswith(tuple(config.get("modules_to_save", ()))):
            found[name] = random(name, (shape[0] + added * is_table, *shape[1:]))
        ids = config.get("trainable_token_indices")
        if ids and module.endswith(TABLES[0]):
            found[f"{module}.token_adapter.trainable_tokens_delta"] = random(name, (len(ids), 64))
        is_left_out = "layers_to_transform" in config and ".0." not in name
        if is_left_out or not module.endswith(tuple(config["target_modules"])):
            continue
        if parameter == "bias":
            if config.get("lora_bias"):
                found[f"{module}.base_layer.bias"] = random(name, shape)
                found[f"{module}.lora_B.bias"] = random(module, shape)
            continue
        patterns = config.get("rank_pattern", {}).items()
        rank = next((r for key, r in patterns if re.search(f"{key}$", module)), config["r"])
        down = "lora_A.weight"
        up = "lora_B.weight"
        if module.endswith(TABLES[0]):
            down = "lora_embedding_A"
            up = "lora_embedding_B"
            shape = shape[::-1]
        found[f"{module}.{down}"] = random(f"{module}.A", (rank, shape[1]))
        found[f"{module}.{up}"] = random(f"{module}.B", (shape[0], rank))
        if config.get("use_dora"):
            found[f"{module}.lora_magnitude_vector"] = random(module, shape[:1]) + 1.5
    return found


def save_adapter(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM"} | config
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2, default=str))
    named = {f"base_model.model.{name}": t for name, t in tensors.items() if t is not None}
    save_file(named, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    return folder


def write_adapter(folder, kind="plain", base="", *, tensors=None, salt="a", **overrides):
    """Write one of ADAPTERS. `tensors` adds or replaces tensors, or removes those that are None."""
    variant, changes, added = ADAPTERS[kind]
    config = {"r": 4, "lora_alpha": 8, "target_modules": QV} | changes
    values = _tensors(variant, config, added, salt) | (tensors or {})
    return save_adapter(folder, config | {"base_model_name_or_path": base} | overrides, values)


def write_smollm2_adapter(folder, base, salt=0):
    """Write an adapter strong enough to change SmolLM2-135M's wording, but not to garble it."""
    random = np.random.RandomState(salt)
    tensors = {}
    for layer in range(30):
        for name, width in (("q_proj", 576), ("v_proj", 192)):
            module = f"model.layers.{layer}.self_attn.{name}"
            tensors[f"{module}.lora_A.weight"] = random.normal(0, 0.08, (4, 576)).astype("f4")
            tensors[f"{module}.lora_B.weight"] = random.normal(0, 0.08, (width, 4)).astype("f4")
    config = {"r": 4, "lora_alpha": 8, "target_modules": QV, "base_model_name_or_path": base}
    return save_adapter(folder, config, tensors)
