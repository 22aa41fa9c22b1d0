"""What an adapter's tensors do to each weight of its base."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from ...errors import AdapterMismatch, CorruptWeights
from ..tensors import FLOAT_TYPES, MAX_FLOAT16, ComputedTensor, Floats, StoredTensor, list_tensors
from .config import TENSORS, AdapterConfig, cannot_merge

# How a tensor's name ends, with the parameter that it changes and the part that it plays.
_ROLES = {
    r"lora_A(\.default)?\.weight": ("weight", "down"),
    r"lora_B(\.default)?\.weight": ("weight", "up"),
    r"lora_embedding_A(\.default)?": ("weight", "embedding_down"),
    r"lora_embedding_B(\.default)?": ("weight", "embedding_up"),
    r"lora_magnitude_vector(\.default)?(\.weight)?": ("weight", "magnitude"),
    r"token_adapter\.trainable_tokens_delta": ("weight", "tokens"),
    r"lora_B(\.default)?\.bias": ("bias", "bias_delta"),
}
_WRAPPER = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.)")
_PREFIX = "base_model.model."


def mismatch(config: AdapterConfig, problem: str) -> AdapterMismatch:
    trained = f" It names {config.base!r} as its base." if config.base else ""
    return AdapterMismatch(
        f"The adapter {config.name} does not fit this base: {problem}.{trained} Set `model` to the "
        "model that it was trained on."
    )


@dataclass(slots=True)
class Edit:
    """The changes to one parameter. The part "whole" replaces it before the others apply."""

    config: AdapterConfig
    module: str  # as peft names it
    parts: dict[str, StoredTensor] = field(default_factory=dict)

    def applied(self, base: StoredTensor, dtype: str, *, is_conv: bool = False) -> ComputedTensor:
        """Return the parameter with these changes. GPT-2's `is_conv` layers are transposed."""
        parts = self.parts
        start = parts.get("whole", base)
        down = parts.get("down") or parts.get("embedding_down")
        up = parts.get("up") or parts.get("embedding_up")
        is_transposed = is_conv or "embedding_down" in parts
        self._check(start, down, up, is_transposed)
        scale = self.config.scale(self.module) if down or "bias_delta" in parts else 0
        token_ids = self._token_ids(start) if "tokens" in parts else []

        @cache
        def factors() -> tuple[Floats, Floats]:
            """Read the two matrices whose product is the change, once for all blocks of rows."""
            assert up
            assert down
            return (down.read().T, up.read().T) if is_transposed else (up.read(), down.read())

        def read(rows: slice) -> Floats:
            values = start.read(rows)
            if down:
                left, right = factors()
                values += (left[rows] * scale) @ right
            if rows.stop == start.shape[0]:
                factors.cache_clear()
            if "magnitude" in parts:  # DoRA
                magnitudes = parts["magnitude"].read(rows).ravel()
                values *= (magnitudes / np.linalg.norm(values, axis=1))[:, None]
            if "bias_delta" in parts:
                values += parts["bias_delta"].read(rows) * scale
            for place, token_id in enumerate(token_ids):
                if rows.start <= token_id < rows.stop:
                    values[token_id - rows.start] = parts["tokens"].read(slice(place, place + 1))
            limit = MAX_FLOAT16 if dtype == "F16" else np.finfo(np.float32).max
            if not np.abs(values).max(initial=0) <= limit:
                raise CorruptWeights(
                    f"The adapter {self.config.name} gives {self.module} values that are NaN or "
                    "too large. Its training may have diverged: use an earlier checkpoint."
                )
            return values

        return ComputedTensor(dtype, start.shape, read)

    def _check(
        self,
        start: StoredTensor,
        down: StoredTensor | None,
        up: StoredTensor | None,
        is_transposed: bool,
    ) -> None:
        """Refuse parts that do not fit each other, the config or the base."""
        config = self.config
        module = self.module
        parts = self.parts
        needs_magnitude = bool(down and config.values.get("use_dora"))
        if bool(down) != bool(up) or needs_magnitude != ("magnitude" in parts):
            raise CorruptWeights(f"{config.name} has only some of the tensors for {module}.")
        if "magnitude" in parts and is_transposed:
            raise cannot_merge(config.name, f"DoRA on {module} is not implemented")
        if "bias_delta" in parts and parts["bias_delta"].shape != start.shape:
            raise mismatch(config, f"the bias of {module} has another size")
        if not (down and up):
            return
        if {len(down.shape), len(up.shape), len(start.shape)} != {2}:
            raise cannot_merge(config.name, f"{module} is not a linear or embedding layer")
        if not down.shape[0] == up.shape[1] == config.rank(module) > 0:
            raise CorruptWeights(
                f"{module} of {config.name} has rank {down.shape[0]}, and its config says "
                f"{config.rank(module)}. Use the config that belongs to these tensors."
            )
        shape = (down.shape[1], up.shape[0]) if is_transposed else (up.shape[0], down.shape[1])
        if shape != start.shape:
            raise mismatch(config, f"its {module} is {list(shape)}, not {list(start.shape)}")

    def _token_ids(self, table: StoredTensor) -> list[int]:
        ids = self.config.trained_tokens(self.module)
        rows = self.parts["tokens"].shape
        if not isinstance(ids, list) or rows[:1] != (len(ids),):
            raise CorruptWeights(
                f"trainable_token_indices of {self.config.name} do not match its tensors."
            )
        if rows[1:] != table.shape[1:] or not all(i in range(table.shape[0]) for i in ids):
            raise mismatch(self.config, f"the tokens that it trained are not in {self.module}")
        return ids


def read_edits(config: AdapterConfig, folder: Path) -> Mapping[str, Edit]:
    """Return the adapter's edits, by the name that transformers gives each parameter."""
    edits: dict[str, Edit] = {}
    for key, tensor in list_tensors(folder / TENSORS).items():
        if ".original_module." in key:  # the untrained copy, which early versions saved too
            continue
        if tensor.dtype not in FLOAT_TYPES or not tensor.shape:
            raise cannot_merge(config.name, f"{key} is stored as {tensor.dtype}")
        if not tensor.size:
            raise CorruptWeights(
                f"{key} of {config.name} is empty, as when a sharded model is saved without "
                "gathering it. Save the adapter again."
            )
        module, parameter, role = _role(config, key.removeprefix(_PREFIX))
        edits.setdefault(f"{module}.{parameter}", Edit(config, module)).parts[role] = tensor
    if not edits:
        raise CorruptWeights(f"{TENSORS} of {config.name} has no tensors. Save the adapter again.")
    return edits


def _role(config: AdapterConfig, key: str) -> tuple[str, str, str]:
    """Return the module and the parameter that a tensor changes, and its role in that."""
    for ending, (parameter, role) in _ROLES.items():
        match = re.fullmatch(rf"(.+)\.{ending}", key)
        if match:
            return match[1], parameter, role
    if ".lora_" in key:
        raise cannot_merge(config.name, f"its tensor {key} is not implemented")
    module, _, parameter = _WRAPPER.sub("", key).rpartition(".")
    return module, parameter, "whole"
