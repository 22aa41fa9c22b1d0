"""From the settings to a model whose folder the chosen engine can load."""

import os
from dataclasses import replace
from pathlib import Path

from ..config import Settings
from ..engines.registry import SERVERS
from ..weights.cache import Cache
from ..weights.manifest import verify_manifest
from ..weights.model import VOCABULARY_FILE, VOCABULARY_NAME, Kind, Model
from ..weights.sources import Source, open_sources
from .choice import choose_engine

# Raise this whenever the converter's output changes, so that cached models are converted again.
CONVERTER_FORMAT = 2
_NO_FILES = Path(os.devnull)


def resolve_model(settings: Settings, cache: Cache) -> Model:
    """Download, unpack and convert, as far as the cache lacks it. This blocks."""
    if settings.engine == "remote":
        return Model(str(settings.model), Kind.HOSTED, _NO_FILES, _NO_FILES)
    source, tokenizer = open_sources(settings, cache)
    kind = Kind.of(source.folder, source.names)
    model = Model(
        source.name, kind, source.folder, tokenizer.folder, verify_manifest(source.folder)
    )
    if settings.engine_url:
        return model
    # Refusals come before the long work.
    model.predictor_config()
    engine = choose_engine(settings, kind)
    converts = engine == "openvino" and kind is Kind.CHECKPOINT
    folder = _converted(source, tokenizer, settings, cache) if converts else source.whole()
    model = replace(model, folder=folder, engine=engine)
    if source is tokenizer and engine in SERVERS:
        return replace(model, tokenizer_folder=folder)
    if engine != "openvino":
        return model
    return replace(model, vocabulary_folder=_vocabulary(model, tokenizer, cache))


def _converted(source: Source, tokenizer: Source, settings: Settings, cache: Cache) -> Path:
    precision = settings.precision or "f16"

    def convert(staging: Path) -> None:
        from ..weights.convert.export import export_model

        export_model(source, tokenizer.folder, staging, precision, settings.context_length)

    key = [CONVERTER_FORMAT, source.key, tokenizer.key, precision]
    return cache.entry("openvino", f"{Path(source.name).name}-{precision}", key, convert)


def _vocabulary(model: Model, tokenizer: Source, cache: Cache) -> Path:
    """An export made elsewhere is left as it is, and gets its vocabulary in the cache."""
    own = model.folder / VOCABULARY_FILE
    if own.is_file() and VOCABULARY_NAME.encode() in own.read_bytes():
        return model.folder
    size = model.config().get("vocab_size")

    def write(staging: Path) -> None:
        from ..weights.convert.vocabulary import write_vocabulary

        write_vocabulary(tokenizer.folder, size, staging)

    return cache.entry("vocabularies", "", [CONVERTER_FORMAT, tokenizer.key, size], write)
