"""Writing a checkpoint with an adapter merged in."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import CorruptWeights
from ..cache import require_space
from ..convert.shards import INDEX, SINGLE
from ..progress import ByteProgress
from ..tensors import FLOAT_TYPES, Tensor, list_tensors, row_blocks, write_tensors
from .config import AdapterConfig, cannot_merge
from .edits import Edit, mismatch, read_edits

# transformers nests a model in these, and not always as its checkpoint does.
_NESTING = ("model", "language_model", "transformer")
_EMBEDDINGS = [f"{n}.weight" for n in ("embed_tokens", "wte", "word_embeddings", "tok_embeddings")]
_HEAD = "lm_head.weight"
_CONV_FAMILIES = ("gpt2", "gpt-sw3", "openai-gpt")
_LAYER = re.compile(r"\.(\d+)\.")


def _bare(name: str) -> str:
    """Return a parameter's name without the modules that only nest it."""
    return ".".join(word for word in name.split(".") if word not in _NESTING)


class Merge:
    """A base's tensors with an adapter applied, ready to write.

    Making one checks the adapter against the base, and reads no weights but tied embeddings.
    """

    def __init__(
        self,
        files: Sequence[Path],
        model_config: Mapping[str, Any],
        adapter: AdapterConfig,
        adapter_folder: Path,
        *,
        for_converter: bool = False,
    ) -> None:
        self.config: dict[str, Any] = copy.deepcopy(dict(model_config))
        self._adapter = adapter
        self._for_converter = for_converter
        self._base = {name: t for file in files for name, t in list_tensors(file).items()}
        self._by_bare_name: dict[str, list[str]] = {}
        for name in self._base:
            self._by_bare_name.setdefault(_bare(name), []).append(name)
        self._embeddings = next(filter(None, map(self._find, _EMBEDDINGS)), "")
        self._head = self._find(_HEAD) or re.sub(r"(?<!\w)model\..*", _HEAD, self._embeddings)
        if self._head == self._embeddings:
            self._head = _HEAD
        self.tensors: dict[str, Tensor] = dict(self._base)
        edits = {
            self._checkpoint_name(name): e
            for name, e in read_edits(adapter, adapter_folder).items()
        }
        self._check_depth(edits)
        self._check_saved(edits)
        if self._is_tied() and edits.keys() & {self._embeddings, self._head}:
            self._edit_tied(edits.pop(self._embeddings, None), edits.pop(self._head, None))
        for name, edit in edits.items():
            self.tensors[name] = self._edited(name, edit)
        self._update_vocab_size()

    def _find(self, name: str) -> str | None:
        """Return the one tensor of the base that has this name, however it is nested."""
        found = [name] if name in self._base else self._by_bare_name.get(_bare(name), [])
        return found[0] if len(found) == 1 else None

    def _is_tied(self) -> bool:
        stated = (self.config | (self.config.get("text_config") or {})).get("tie_word_embeddings")
        return bool(self._embeddings) and (self._head not in self._base or bool(stated))

    def _checkpoint_name(self, name: str) -> str:
        """Return the checkpoint's name for a parameter, or refuse one that it lacks."""
        place = self._head if _bare(name) == _HEAD and self._embeddings else self._find(name)
        if place:
            return place
        if name.endswith(".bias") and self._find(name.removesuffix("bias") + "weight"):
            raise cannot_merge(self._adapter.name, f"it adds {name}, which the base lacks")
        raise mismatch(self._adapter, f"the base has no {name}")

    def _check_depth(self, edits: Mapping[str, Edit]) -> None:
        """Refuse an adapter of a shallower model of the same width, which fits every shape."""
        values = self._adapter.values
        targets = values.get("target_modules")
        if not isinstance(targets, list) or re.search(r"\d\.", " ".join(map(str, targets))):
            return
        if values.get("layers_to_transform") is not None or values.get("exclude_modules"):
            return
        depth = self.config.get("num_hidden_layers") or self.config.get("n_layer") or 0
        for name in [name for name, edit in edits.items() if "down" in edit.parts]:
            for layer in range(depth):
                other = _LAYER.sub(f".{layer}.", name, 1)
                if other in self._base and other not in edits:
                    raise mismatch(self._adapter, f"it has nothing for the base's {other}")

    def _check_saved(self, edits: Mapping[str, Edit]) -> None:
        """Refuse an adapter that lacks the tensors of one of its modules_to_save.

        peft's configs list modules that a model may not have, and it saves one of a tied pair.
        """
        saved = [name for name, edit in edits.items() if "whole" in edit.parts]
        if self._adapter.values.get("ensure_weight_tying") and {self._embeddings, self._head} & {
            *saved
        }:
            saved += [self._embeddings, self._head]
        for module in self._adapter.values.get("modules_to_save") or ():
            is_in_base = any(f"{module}." in name for name in (*self._base, self._head))
            if is_in_base and not any(f"{module}." in name for name in saved):
                raise CorruptWeights(
                    f"{self._adapter.name} lists {module} in modules_to_save, and has no tensors "
                    "for it. Save the adapter again."
                )

    def _edited(self, name: str, edit: Edit) -> Tensor:
        base = self._base.get(name) or self._base[self._embeddings]
        if base.dtype not in FLOAT_TYPES:
            raise cannot_merge(self._adapter.name, f"the base's {name} is stored as {base.dtype}")
        shape = edit.parts.get("whole", base).shape
        is_embedding = name in (self._embeddings, self._head)
        has_token_rows = is_embedding or _bare(name) == "lm_head.bias"
        first_fixed = 1 if has_token_rows else 0  # an adapter may add tokens
        if shape[first_fixed:] != base.shape[first_fixed:]:
            raise mismatch(self._adapter, f"its {name} is {list(shape)}, not {list(base.shape)}")
        is_conv = self.config.get("model_type") in _CONV_FAMILIES or bool(
            self.config.get("auto_map") and self._adapter.values.get("fan_in_fan_out")
        )
        # The converter stores f16, and bf16 on the way would round off more of the adapter.
        dtype = "F16" if self._for_converter and base.dtype == "BF16" else base.dtype
        return edit.applied(base, dtype, is_conv=is_conv and not is_embedding)

    def _edit_tied(self, embeddings: Edit | None, head: Edit | None) -> None:
        """Edit tied embeddings and lm_head, and untie them if the adapter makes them differ."""
        adapter = self._adapter
        embeddings = embeddings or Edit(adapter, "embed_tokens")
        head = head or Edit(adapter, "lm_head")
        for edit, other in ((embeddings, head), (head, embeddings)):
            is_shared = not adapter.has_own_copy(other.module)
            if "whole" in other.parts and (is_shared or adapter.values.get("ensure_weight_tying")):
                edit.parts.setdefault("whole", other.parts["whole"])
        if "tokens" in embeddings.parts and not adapter.has_own_copy(head.module):
            head = replace(head, parts={"tokens": embeddings.parts["tokens"]} | head.parts)
            if "down" not in head.parts:
                head.module = embeddings.module
        first = self._edited(self._embeddings, embeddings)
        second = self._edited(self._head, head)
        are_equal = first.shape == second.shape and all(
            np.array_equal(first.read(rows), second.read(rows)) for rows in row_blocks(first.shape)
        )
        self.tensors[self._embeddings] = first
        if self._head in self._base or not are_equal:
            self.tensors[self._head] = second
        if not are_equal:
            self.config["tie_word_embeddings"] = False
            (self.config.get("text_config") or {})["tie_word_embeddings"] = False

    def _update_vocab_size(self) -> None:
        if not self._embeddings:
            return
        count = self.tensors[self._embeddings].shape[0]
        if self._head in self.tensors and self.tensors[self._head].shape[0] != count:
            raise CorruptWeights(
                f"The adapter {self._adapter.name} adds tokens, but holds only one of the "
                "embeddings and lm_head. Save it with both in modules_to_save."
            )
        if count != self._base[self._embeddings].shape[0]:
            for section in (self.config, self.config.get("text_config") or {}):
                if "vocab_size" in section:
                    section["vocab_size"] = count

    def write(self, target: Path) -> None:
        """Write the checkpoint in `target`, with the same shards as its base."""
        files = {
            n: (self._base.get(n) or self._base[self._embeddings]).path.name for n in self.tensors
        }
        size = sum(tensor.size for tensor in self.tensors.values())
        require_space(target, size, f"Merging {self._adapter.name}")
        with ByteProgress(desc="Merging", total=size) as progress:
            for file in sorted(set(files.values())):
                shard = {name: t for name, t in self.tensors.items() if files[name] == file}
                write_tensors(target / file, shard, progress.update)
        if set(files.values()) != {SINGLE}:
            index = {"metadata": {"total_size": size}, "weight_map": files}
            (target / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))
        (target / "config.json").write_text(json.dumps(self.config, indent=2))
