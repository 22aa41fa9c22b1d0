"""From the settings to the sources of the weights, with any adapter, and of the tokenizer."""

from ..config import Settings
from ..errors import CorruptWeights, TokenizerNotFound
from ..text.tokenizer import has_tokenizer
from .cache import Cache
from .lora.tuning import base_of, has_adapter, tuned
from .manifest import verify_manifest
from .sources import Source, hub_cache_of, open_source

_WEIGHTS = (".safetensors", ".bin", ".engine", ".xml")
_NOT_WEIGHTS = ("adapter_model", "training_args", "optimizer", "scheduler", "pytorch_model_fsdp")
_MAX_ADAPTERS = 8


def open_sources(settings: Settings, cache: Cache) -> tuple[Source, Source]:
    assert settings.model
    hub_cache = hub_cache_of(settings)

    def open_model(spec: str, revision: str | None, depth: int = 0) -> Source:
        base = source = open_source(spec, revision, cache, hub_cache)
        if not has_adapter(source):
            return source
        if depth == _MAX_ADAPTERS:
            raise CorruptWeights(f"The adapter {source.name} is its own base. Correct its config.")
        if not _has_weights(source):
            base = open_model(*base_of(source), depth + 1)
        verify_manifest(base.folder)
        return tuned(source.name, base, source, cache)

    source = open_model(settings.model, settings.revision)
    if settings.lora:
        adapter = open_source(settings.lora, None, cache, hub_cache)
        if adapter.name not in source.merged:
            verify_manifest(source.folder)
            source = tuned(source.name, source, adapter, cache)
    tokenizer = source
    if settings.tokenizer:
        tokenizer = open_source(settings.tokenizer, None, cache, hub_cache)
    if not has_tokenizer(tokenizer.folder):
        raise TokenizerNotFound(
            f"{tokenizer.name} has no tokenizer.json or tokenizer.model. Add the tokenizer's "
            "files to it, or set `tokenizer` to a folder or Hub model that has them."
        )
    return source, tokenizer


def _has_weights(source: Source) -> bool:
    """Of its own, beside the adapter's and whatever else a trainer leaves."""
    names = [name for name in source.names if "/" not in name]
    return any(name.endswith(_WEIGHTS) and not name.startswith(_NOT_WEIGHTS) for name in names)
