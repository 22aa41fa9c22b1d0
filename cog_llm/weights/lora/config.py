"""What `adapter_config.json` says, and what of that is not implemented.

https://github.com/huggingface/peft/blob/main/src/peft/tuners/lora/config.py
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...config.files import read_model_json
from ...errors import CorruptWeights, UnsupportedModel, brief

CONFIG = "adapter_config.json"
TENSORS = "adapter_model.safetensors"

_IMPLEMENTED_SWITCHES = ("use_rslora", "use_dora")
# These shape the training, and leave an ordinary adapter.
_TRAINING_ONLY = ("eva_config", "velora_config", "runtime_config")
_NOT_IMPLEMENTED = ("alora_invocation_tokens", "layer_replication", "target_parameters")
# Other initialisations change the base too, in a way that the adapter's file does not hold.
_PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal")


def cannot_merge(name: str, reason: str) -> UnsupportedModel:
    return UnsupportedModel(
        f"The adapter {name} cannot be applied: {reason}. Merge it with peft's merge_and_unload(), "
        "save the result with save_pretrained(), and set `model` to that folder."
    )


@dataclass(frozen=True, slots=True)
class AdapterConfig:
    """An adapter's config. `read` refuses the variants of LoRA that cannot be merged exactly."""

    name: str  # safe to show
    values: Mapping[str, Any]

    @classmethod
    def read(cls, name: str, folder: Path) -> "AdapterConfig":
        values = read_model_json(folder / CONFIG)
        for key, value in values.items():
            if not _is_implemented(key, value):
                raise cannot_merge(name, f"its {key} ({brief(value)}) is not implemented")
        return cls(name, values)

    @property
    def base(self) -> str:
        return str(self.values.get("base_model_name_or_path") or "").strip()

    def rank(self, module: str) -> float:
        return self._for_module("r", "rank_pattern", module)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = self._for_module("lora_alpha", "alpha_pattern", module)
        return alpha / (math.sqrt(rank) if self.values.get("use_rslora") else rank)

    def has_own_copy(self, module: str) -> bool:
        """Say whether peft trained a copy of the module, which a tied module does not share."""
        saved = self.values.get("modules_to_save") or ()
        return any(module.endswith(str(name)) for name in saved)

    def trained_tokens(self, module: str) -> object:
        indices = self.values.get("trainable_token_indices")
        if not isinstance(indices, dict):
            return indices
        return next((ids for name, ids in indices.items() if module.endswith(name)), None)

    def _for_module(self, key: str, exceptions: str, module: str) -> float:
        """Return the value of `key`, unless a pattern under `exceptions` matches the module."""
        try:
            patterns = (self.values.get(exceptions) or {}).items()
            matches = (v for k, v in patterns if re.fullmatch(rf"(.*\.)?({k})", module))
            value = next(matches, self.values.get(key, 8))
        except (AttributeError, re.error):
            value = None
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise CorruptWeights(f"{CONFIG} of {self.name} has an invalid {key} or {exceptions}.")
        return value


def _is_implemented(key: str, value: Any) -> bool:
    if key == "peft_type":
        return str(value).upper() == "LORA"
    if key == "task_type":
        return value in (None, "CAUSAL_LM")
    if key == "init_lora_weights":
        return str(value).lower() in _PLAIN_INITS
    # Each new variant of LoRA has had a key of one of these two forms.
    is_variant = key.startswith("use_") or key.endswith("_config") or key in _NOT_IMPLEMENTED
    return not (value and is_variant) or key in _IMPLEMENTED_SWITCHES + _TRAINING_ONLY
