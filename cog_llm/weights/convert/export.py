"""Writing a checkpoint as a folder that the CPU engine loads."""

import json
import tempfile
from pathlib import Path

from ...config.files import read_model_json
from ...errors import CorruptWeights, StorageError
from ...system.telemetry import switch_off_telemetry
from ...system.timeline import phase
from .. import cog_vllm
from ..cache import require_space
from ..model import copy_files, tokenizer_files
from ..progress import ByteProgress
from ..sources.base import Source
from .architecture import Architecture, read_architecture, text_part
from .checkpoint import Checkpoint
from .vocabulary import write_vocabulary


def export_model(
    source: Source, tokenizer: Path, target: Path, precision: str, context_length: int | None
) -> None:
    """Fill `target` with the graph, the configs, the tokenizer and its vocabulary."""
    config = read_model_json(source.folder / "config.json")
    if not config:
        raise CorruptWeights(f"{source.name} has no config.json. Give the model's own folder.")
    read_architecture(source.name, config, context_length)  # a refusal comes before the download
    with tempfile.TemporaryDirectory(dir=target) as scratch:
        files = source.tensors(Path(scratch))
        # An adapter may add tokens, or untie the embeddings.
        config = read_model_json(Path(scratch, "config.json")) or config
        architecture = read_architecture(source.name, config, context_length)
        text_only = text_part(config) is not config
        checkpoint = Checkpoint(source.name, files, text_only=text_only)
        with phase("Converted", "converting the weights"):
            _convert(source.name, architecture, checkpoint, precision, target)
    config = text_part(config)
    config["max_position_embeddings"] = architecture.context_length
    config["vocab_size"] = architecture.vocab_size
    (target / "config.json").write_text(json.dumps(config, indent=2))
    generation = read_model_json(source.folder / "generation_config.json")
    if generation:
        (target / "generation_config.json").write_text(json.dumps(generation, indent=2))
    copy_files(tokenizer_files(tokenizer), tokenizer, target)
    if (source.folder / cog_vllm.NAME).is_file():
        copy_files([cog_vllm.NAME], source.folder, target)
    write_vocabulary(tokenizer, architecture.vocab_size, target)


def _convert(
    name: str, architecture: Architecture, checkpoint: Checkpoint, precision: str, target: Path
) -> None:
    switch_off_telemetry()
    from .graph import write_graph

    width = 1 if precision == "int8" else 2
    size = architecture.value_count * width
    require_space(target, size, f"Converting {name}")
    with ByteProgress(desc=f"Converting to {precision}", total=size) as progress:
        checkpoint.on_read = lambda count: progress.update(count * width)
        try:
            write_graph(architecture, checkpoint, precision, target)
        except RuntimeError as error:
            if "ios" not in str(error):  # how C++ reports a failed write
                raise
            raise StorageError(f"Cannot write to {target}. Free some space.") from error
        progress.total = progress.n  # it was an estimate
    checkpoint.check_all_read()
