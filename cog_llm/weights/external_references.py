"""Refusing a checkpoint whose JSON files would send what loads it to other files, or to code.

Code that `auto_map` names runs only under `trust_remote_code`. These keys need no such consent.
"""

from collections.abc import Iterator

from ..config.files import read_model_json
from ..errors import UnsupportedModel, brief
from . import cog_vllm
from .model import Model, leads_outside

_FILE_KEYS = {
    "weight_map",  # in an index of shards
    "transformers_weights",
    "configuration_files",
    "fast_tokenizer_files",
    "gguf_file",
}
# transformers takes a value of the form OWNER/NAME for a kernel to fetch from the Hub and run.
_KERNEL_KEYS = {
    f"{before}{part}_implementation{after}"
    for part in ("attn", "experts")
    for before, after in (("", ""), ("_", ""), ("_", "_internal"))
}
_MODEL_KEYS = {"speculators_config"}  # vLLM serves the model that this names instead


def check_holds_only_data(model: Model) -> None:
    """Refuse a model whose JSON files name anything outside its own folder."""
    paths = [*model.folder.glob("*config.json"), *model.folder.glob("*.index.json")]
    paths = [path for path in paths if path.name != cog_vllm.NAME]  # which has a check of its own
    for path in [*paths, model.tokenizer_folder / "tokenizer_config.json"]:
        for key, value in _references(read_model_json(path)):
            raise UnsupportedModel(
                f"{path.name} of {model.name} has {key} {brief(value)}, which would make the "
                "engine load something from outside these weights. Remove that key."
            )


def _references(content: object) -> Iterator[tuple[str, object]]:
    """Yield each key, at any depth, that names something outside, with its value."""
    if not isinstance(content, dict):
        return
    for key, value in content.items():
        if key in _MODEL_KEYS and value:
            yield key, value
        elif key in _KERNEL_KEYS:
            yield from ((key, text) for text in _texts(value) if "/" in text)
        elif key in _FILE_KEYS:
            yield from ((key, text) for text in _texts(value) if leads_outside(text))
        else:
            yield from _references(value)


def _texts(value: object) -> set[str]:
    if isinstance(value, dict):
        value = list(value.values())
    return set(map(str, value)) if isinstance(value, list) else {str(value)}
