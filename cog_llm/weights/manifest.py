"""The manifest that `cog-llm pack` puts in a tarball."""

import json
from collections.abc import Mapping
from pathlib import Path

from ..config.files import read_model_json
from ..errors import CorruptWeights, UnsupportedModel
from .cache import first_damaged

NAME = "cog-llm.json"
FORMAT = 1


def manifest_bytes(source: str, engine: str, sizes: Mapping[str, int]) -> bytes:
    content = {"format": FORMAT, "source": source, "engine": engine, "files": sizes}
    return json.dumps(content, indent=2).encode() + b"\n"


def verify_manifest(folder: Path) -> bool:
    """Say whether the folder has a manifest, and refuse one that the folder does not match."""
    if not (folder / NAME).is_file():
        return False
    manifest = read_model_json(folder / NAME)
    version, sizes = manifest.get("format"), manifest.get("files")
    if isinstance(version, int) and version > FORMAT:
        raise UnsupportedModel(
            f"These weights were packed in format {version}, and this cog-llm reads up to "
            f"{FORMAT}. Upgrade it."
        )
    if version != FORMAT or not isinstance(sizes, dict):
        raise CorruptWeights(f"{folder / NAME} is not a manifest. Pack the weights again.")
    # A deployer may well edit the JSON files and templates of an unpacked folder.
    fixed = {name: size for name, size in sizes.items() if not name.endswith((".json", ".jinja"))}
    missing = next((name for name in sizes if not (folder / name).is_file()), None)
    if damaged := missing or first_damaged(folder, fixed):
        raise CorruptWeights(
            f"{damaged!r} is missing from {folder}, or is not the size that its manifest gives. "
            "Pack or unpack the weights again."
        )
    return True
