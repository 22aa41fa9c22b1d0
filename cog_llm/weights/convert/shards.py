"""Which files of a checkpoint hold its tensors."""

from collections.abc import Collection
from pathlib import Path

from ...config.files import read_model_json
from ...errors import CorruptWeights
from .refusals import unsupported

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"


def tensor_files(model: str, folder: Path, names: Collection[str]) -> list[str]:
    """Return the checkpoint's safetensors files, given the `names` of all its files."""
    if SINGLE in names:
        return [SINGLE]
    if INDEX not in names and any(name.startswith("pytorch_model") for name in names):
        save = "load it with transformers and `save_pretrained` it, which writes safetensors"
        raise unsupported(model, "its weights are pickled (pytorch_model.bin)", save)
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
