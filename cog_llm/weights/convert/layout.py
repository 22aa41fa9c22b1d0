"""Which files of a checkpoint hold its tensors."""

import shlex
from collections.abc import Collection
from pathlib import Path

from ...config.files import read_model_json
from ...errors import CorruptWeights, UnsupportedModel

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"


def unsupported(model: str, reason: str) -> UnsupportedModel:
    return UnsupportedModel(
        f"{model} cannot be converted: {reason}. Export it in an environment of its own, with "
        "`pip install 'optimum-intel[openvino]'` and `optimum-cli export openvino --model "
        f"{shlex.quote(model)} --task text-generation-with-past exported`, then set `model` to "
        "that folder."
    )


def tensor_files(model: str, folder: Path, names: Collection[str]) -> list[str]:
    if SINGLE in names:
        return [SINGLE]
    if INDEX not in names:
        raise unsupported(model, f"it has no {SINGLE} or {INDEX}")
    shards = read_model_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise CorruptWeights(f"{INDEX} of {model} lists no tensors. Fetch the model again.")
    files = sorted(set(map(str, shards.values())))
    for name in files:
        if name not in names or "/" in name:
            raise CorruptWeights(f"{model} lacks its shard {name!r}. Fetch the model again.")
    return files
