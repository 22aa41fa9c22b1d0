"""A GGUF model as a folder like any other: links to its files, a config and its tokenizer."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import CorruptWeights, UnsupportedModel
from ..cache import Cache
from ..sources import Source, open_folder, part_names
from .header import read_metadata
from .naming import SUFFIX, choose, parts_of

# Raise this whenever what is taken from the file changes.
_FORMAT = 1
_SAMPLING = {"temperature": "temp", "top_p": "top_p", "top_k": "top_k"}
_SAMPLING["repetition_penalty"] = "penalty_repeat"


def gguf_source(source: Source, wanted: str, cache: Cache, *, with_tokenizer: bool) -> Source:
    names = parts_of(source.file or choose(source.name, source.names, wanted))
    for name in set(names) - set(source.names):
        raise CorruptWeights(f"{source.name} lacks its part {name!r}. Put all the parts together.")
    folder = source.part(names)

    def describe(staging: Path) -> None:
        metadata = read_metadata(folder / names[0])
        _refuse_others(source.name, metadata, len(names))
        for name, link in zip(names, part_names(len(names)), strict=True):
            (staging / link).symlink_to((folder / name).absolute())
        (staging / "config.json").write_text(json.dumps(_config(metadata)))
        (staging / "generation_config.json").write_text(json.dumps(_generation(metadata)))
        if with_tokenizer:
            from .tokenizer import write_tokenizer

            write_tokenizer(source.name, metadata, staging)

    name = f"{source.name}:{wanted}" if wanted else source.name
    key = [_FORMAT, source.key, names, with_tokenizer]
    entry = cache.entry("gguf", Path(names[0]).stem, key, describe, [name])
    return open_folder(name, entry, entry.name)


def _refuse_others(name: str, metadata: Mapping[str, Any], parts: int) -> None:
    if (kind := metadata.get("general.type", "model")) != "model":
        raise UnsupportedModel(f"{name} is a GGUF {kind}, not a model. Name the model's own file.")
    if (count := metadata.get("split.count", 0)) > parts:
        raise CorruptWeights(
            f"{name} is one of {count} parts. Keep their names, which end in "
            f"-00001-of-{count:05}{SUFFIX} and so on."
        )


def _config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    family = metadata.get("general.architecture")
    own = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}

    def by_layer(key: str, default: list[int]) -> list[int]:
        value = own.get(key, default)
        return value if isinstance(value, list) else [value] * own.get("block_count", 1)

    heads = by_layer("attention.head_count", [0])
    head_size = own.get("embedding_length", 0) // (max(heads) or 1)
    width = sum(own.get(f"attention.{part}_length", head_size) for part in ("key", "value"))
    ends = [own.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    return {
        "gguf_architecture": family,
        "max_position_embeddings": own.get("context_length"),
        "vocab_size": len(own.get("tokenizer.ggml.tokens", ())) or own.get("vocab_size"),
        "eos_token_id": [token_id for token_id in ends if token_id is not None],
        "kv_values_per_token": sum(by_layer("attention.head_count_kv", heads)) * width,
    }


def _generation(metadata: Mapping[str, Any]) -> dict[str, Any]:
    found = {name: metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    return {name: round(value, 6) for name, value in found.items() if value is not None}
