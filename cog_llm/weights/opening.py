"""From the settings to the sources of the weights, with any adapter, and of the tokenizer."""

import re
from pathlib import Path

from ..config import Settings
from ..errors import (
    CorruptWeights,
    DownloadFailed,
    InvalidConfig,
    ModelGated,
    ModelNotFound,
    TokenizerNotFound,
    UnsupportedModel,
)
from ..system.log import logger
from ..text.tokenizer import has_tokenizer
from .cache import Cache
from .gguf.naming import models_among, split_choice
from .gguf.source import gguf_source
from .lora.config import CONFIG
from .lora.source import base_of, has_adapter, is_merged_in, tuned, without_adapter
from .manifest import with_manifest
from .source import Source
from .sources import hub_cache_of, open_source

_OWN_WEIGHTS = re.compile(
    r"(model|pytorch_model|consolidated|openvino_model)(-\d.*|\..*)?\.(safetensors|bin)|[^.].*\.engine"
)
_MAX_ADAPTERS = 8


def open_named(spec: str, revision: str | None, settings: Settings, cache: Cache) -> Source:
    return with_manifest(open_source(spec, revision, cache, hub_cache_of(settings)))


def open_sources(settings: Settings, cache: Cache) -> tuple[Source, Source]:
    assert settings.model

    def open_model(spec: str, revision: str | None, depth: int = 0) -> Source:
        source = open_named(spec, revision, settings, cache)
        wanted = split_choice(spec)[1] if source.is_on_hub else ""
        if wanted or _is_gguf(source, settings):
            if settings.adapter or settings.loras or depth:
                raise UnsupportedModel(
                    f"An adapter cannot be applied to {source.name}, which is a GGUF file. Use the "
                    "checkpoint that it was trained on, or merge it before you make the GGUF."
                )
            return gguf_source(source, wanted, cache, with_tokenizer=not settings.tokenizer)
        if not has_adapter(source):
            _mention_subfolders(source, is_used=bool(settings.lora or settings.loras))
            return source
        if _has_weights(source):
            is_decided = settings.lora and (not settings.adapter or _is_own_adapter(settings))
            if not ((is_decided and not depth) or is_merged_in(source)):
                raise _ambiguous(source, is_base=depth > 0)
            return without_adapter(source, cache)
        if depth == _MAX_ADAPTERS:
            raise CorruptWeights(f"The adapter {source.name} is its own base. Correct its config.")
        if not depth and settings.lora and not settings.adapter:
            raise InvalidConfig(f"{source.name} is only an adapter. Remove `lora: none`.")
        named = base_of(source)
        try:
            base = open_model(*named, depth + 1)
        except (ModelNotFound, ModelGated, DownloadFailed) as error:
            at = f", at the revision {named[1]!r}," if named[1] else ""
            raise type(error)(
                f"{error.detail} This{at} is the base that the adapter {source.name} names. "
                "For another, set `model` to the base and `lora` to the adapter."
            ) from None
        return tuned(source.name, base, source, cache)

    source = open_model(settings.model, settings.revision)
    if settings.adapter:
        revision = settings.revision if _is_own_adapter(settings) else None
        adapter = open_named(settings.adapter, revision, settings, cache)
        source = tuned(source.name, source, adapter, cache)
    tokenizer = source
    if settings.tokenizer:
        tokenizer = open_source(settings.tokenizer, None, cache, hub_cache_of(settings))
    if not has_tokenizer(tokenizer.folder):
        raise TokenizerNotFound(
            f"{tokenizer.name} has no tokenizer.json or tokenizer.model. Add the tokenizer's "
            "files to it, or set `tokenizer` to a folder or Hub model that has them."
        )
    return source, tokenizer


def _is_own_adapter(settings: Settings) -> bool:
    return settings.lora == settings.model


def _ambiguous(source: Source, *, is_base: bool) -> InvalidConfig:
    """Nothing in the files tells merged weights from their base."""
    advice = (
        "If they are merged, as merge_and_unload() leaves them, set `lora: none`. If they are the "
        "base, set `lora` to the same place as `model`."
    )
    if is_base:
        advice = "To use it as a base, remove the adapter's files from a copy, and name that."
    return InvalidConfig(
        f"{source.name} has both full weights and a LoRA adapter, so the adapter might be applied "
        f"twice or not at all. {advice}"
    )


def _is_gguf(source: Source, settings: Settings) -> bool:
    """Beside other weights, such files are taken only for the engine that needs them."""
    is_wanted = settings.engine == "llama.cpp" and not settings.engine_url
    has_others = _has_weights(source) or has_adapter(source)
    return bool(source.file or (models_among(source.names) and (is_wanted or not has_others)))


def _has_weights(source: Source) -> bool:
    """Of its own, beside the adapter's and whatever else a trainer leaves."""
    return any(map(_OWN_WEIGHTS.fullmatch, source.names))


def _mention_subfolders(source: Source, *, is_used: bool) -> None:
    """A trainer saves an adapter in a subfolder for each of its checkpoints."""
    local = (str(path.relative_to(source.folder)) for path in source.folder.glob(f"*/{CONFIG}"))
    found = sorted(
        {Path(n).parent.name for n in (*source.names, *local) if n.endswith(f"/{CONFIG}")}
    )
    if found and "config.json" not in source.names:
        raise CorruptWeights(
            f"{source.name} has no model of its own, but adapters in {', '.join(found[-5:])}. Set "
            "`model` to one of those folders."
        )
    if found and not is_used:
        logger.warning(
            "The adapter in %s/%s is not applied. To use it, set `lora`.", source.name, found[-1]
        )
