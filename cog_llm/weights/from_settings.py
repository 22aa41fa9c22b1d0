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
from .lora.source import base_of, has_adapter, is_merged_in, merged_source, without_adapter
from .manifest import with_manifest
from .sources import hub_cache_of, open_source
from .sources.base import Source

_OWN_WEIGHTS = re.compile(
    r"(model|pytorch_model|consolidated|openvino_model)(-\d.*|\..*)?\.(safetensors|bin)|[^.].*\.engine"
)
_MAX_ADAPTERS = 8


def open_sources(settings: Settings, cache: Cache) -> tuple[Source, Source]:
    """Return the source of the weights, with any adapter merged in, and that of the tokenizer."""
    assert settings.model
    source = _open_model(settings.model, settings.revision, settings, cache)
    if settings.adapter:
        revision = settings.revision if _is_own_adapter(settings) else None
        adapter = open_named(settings.adapter, revision, settings, cache)
        source = merged_source(source.name, source, adapter, cache)
    tokenizer = source
    if settings.tokenizer:
        tokenizer = open_source(settings.tokenizer, None, cache, hub_cache_of(settings))
    if not has_tokenizer(tokenizer.folder):
        raise TokenizerNotFound(
            f"{tokenizer.name} has no tokenizer.json or tokenizer.model. Add the tokenizer's "
            "files to it, or set `tokenizer` to a folder or Hub model that has them."
        )
    return source, tokenizer


def open_named(spec: str, revision: str | None, settings: Settings, cache: Cache) -> Source:
    """Open one source as it is, with what its manifest says."""
    return with_manifest(open_source(spec, revision, cache, hub_cache_of(settings)))


def _open_model(
    spec: str, revision: str | None, settings: Settings, cache: Cache, depth: int = 0
) -> Source:
    """Open a checkpoint, a GGUF file, or an adapter over its base.

    `depth` counts the adapters that have led here, each by naming the next as its base.
    """
    source = open_named(spec, revision, settings, cache)
    is_base = depth > 0
    wanted = split_choice(spec)[1] if source.is_on_hub else ""
    if wanted or _is_gguf(source, settings):
        if settings.adapter or settings.loras or is_base:
            raise UnsupportedModel(
                f"An adapter cannot be applied to {source.name}, which is a GGUF file. Use the "
                "checkpoint that it was trained on, or merge it before you make the GGUF."
            )
        return gguf_source(source, wanted, cache, with_tokenizer=not settings.tokenizer)
    if not has_adapter(source):
        _check_subfolders(source, uses_adapters=bool(settings.lora or settings.loras))
        return source
    is_lora_none = bool(settings.lora) and not settings.adapter
    if _has_weights(source):
        is_decided = not is_base and (is_lora_none or _is_own_adapter(settings))
        if not (is_decided or is_merged_in(source)):
            raise _ambiguous(source, is_base=is_base)
        return without_adapter(source, cache)
    if depth == _MAX_ADAPTERS:
        raise CorruptWeights(f"The adapter {source.name} is its own base. Correct its config.")
    if is_lora_none and not is_base:
        raise InvalidConfig(f"{source.name} is only an adapter. Remove `lora: none`.")
    base_spec, base_revision = base_of(source)
    try:
        base = _open_model(base_spec, base_revision, settings, cache, depth + 1)
    except (ModelNotFound, ModelGated, DownloadFailed) as error:
        at = f", at the revision {base_revision!r}," if base_revision else ""
        raise type(error)(
            f"{error.detail} This{at} is the base that the adapter {source.name} names. "
            "For another, set `model` to the base and `lora` to the adapter."
        ) from None
    return merged_source(source.name, base, source, cache)


def _is_own_adapter(settings: Settings) -> bool:
    return settings.lora == settings.model


def _ambiguous(source: Source, *, is_base: bool) -> InvalidConfig:
    """Return the error for weights beside an adapter, which may or may not be merged into them."""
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
    """Say whether to load a GGUF file. Beside other weights, one is taken only for llama.cpp."""
    is_wanted = settings.engine == "llama.cpp" and not settings.engine_url
    has_others = _has_weights(source) or has_adapter(source)
    return bool(source.file or (models_among(source.names) and (is_wanted or not has_others)))


def _has_weights(source: Source) -> bool:
    """Say whether it has full weights, and not only an adapter and what a trainer leaves."""
    return any(map(_OWN_WEIGHTS.fullmatch, source.names))


def _check_subfolders(source: Source, *, uses_adapters: bool) -> None:
    """Warn of adapters in subfolders, where a trainer saves them, or refuse if that is all."""
    local = (str(path.relative_to(source.folder)) for path in source.folder.glob(f"*/{CONFIG}"))
    found = sorted(
        {Path(n).parent.name for n in (*source.names, *local) if n.endswith(f"/{CONFIG}")}
    )
    if found and "config.json" not in source.names:
        raise CorruptWeights(
            f"{source.name} has no model of its own, but adapters in {', '.join(found[-5:])}. Set "
            "`model` to one of those folders."
        )
    if found and not uses_adapters:
        logger.warning(
            "The adapter in %s/%s is not applied. To use it, set `lora`.", source.name, found[-1]
        )
