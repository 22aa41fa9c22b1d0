"""Adapters that stay apart from their base, for an engine that applies one to each request."""

import json
from pathlib import Path

from ...config.files import read_model_json
from ...errors import AdapterMismatch, UnsupportedModel
from ..cache import Cache
from ..convert.shards import INDEX, SINGLE, tensor_files
from ..model import Model, ServedAdapter, tokenizer_files
from ..sources.base import Source
from .config import CONFIG, TENSORS, AdapterConfig
from .source import MERGE_FORMAT, check_base_name, open_adapter

# vLLM refuses some of these, and not every version applies the rest.
_ONLY_BY_MERGING = (
    *("rank_pattern", "alpha_pattern", "use_dora", "lora_bias"),
    *("modules_to_save", "trainable_token_indices"),
)


def _only_by_merging(config: AdapterConfig, what: str) -> UnsupportedModel:
    return UnsupportedModel(
        f"The adapter {config.name} has {what}, which cannot be applied for one request. Take it "
        "out of `loras`, and merge it with `lora`."
    )


def served_adapter(adapter: Source, base: Source, model: Model, cache: Cache) -> ServedAdapter:
    """Check one of `loras` against its base, and return a folder that the engine can load."""
    config, folder = open_adapter(adapter)
    for feature in _ONLY_BY_MERGING:
        if config.values.get(feature):
            raise _only_by_merging(config, feature)

    def check_and_link(staging: Path) -> None:
        check_base_name(config, base)
        _check_tensors(config, folder, base, model)
        (staging / CONFIG).write_text(json.dumps({"r": 8, "lora_alpha": 8} | dict(config.values)))
        (staging / TENSORS).symlink_to((folder / TENSORS).absolute())

    key = [MERGE_FORMAT, "served", base.quick_key(), adapter.key()]
    checked = cache.entry("adapters", Path(adapter.name).name, key, check_and_link, [adapter.name])
    return ServedAdapter(checked, int(config.rank("")), adapter.identity())


def check_shares_template(adapter: Source, model: Model) -> None:
    """Refuse an adapter that was trained on other prompts than the base's template makes."""
    if _template(adapter.folder) not in ("", _template(model.tokenizer_folder)):
        raise AdapterMismatch(
            f"The adapter {adapter.name} has a chat template of its own, and all of `loras` share "
            "one. Merge it with `lora`, or set chat_template to the one that suits them all."
        )


def _check_tensors(config: AdapterConfig, folder: Path, base: Source, model: Model) -> None:
    """Refuse tensors that are not plain LoRA, or that do not fit the base."""
    from .edits import read_edits
    from .merge import Merge

    for name, edit in read_edits(config, folder).items():
        if edit.parts.keys() != {"down", "up"} or edit.module.endswith("lm_head"):
            raise _only_by_merging(config, f"changes to {name}")
    stated = read_model_json(model.folder / "config.json")
    if {SINGLE, INDEX} & set(base.names) and not stated.get("quantization_config"):
        files = tensor_files(base.name, model.folder, base.names)
        Merge([model.folder / name for name in files], stated, config, folder)  # which checks


def _template(folder: Path) -> str:
    if "chat_template.jinja" in tokenizer_files(folder):
        return (folder / "chat_template.jinja").read_text("utf-8", "replace").strip()
    return str(read_model_json(folder / "tokenizer_config.json").get("chat_template") or "").strip()
