"""Reaching a model's files: on this machine, at a URL or on the Hugging Face Hub."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ...config import Settings
from ...errors import GenericError, InvalidConfig, brief
from ...system.net import is_remote, public_url
from ..cache import Cache
from ..gguf.naming import SUFFIX, split_choice
from .base import Source
from .hub import open_hub
from .local import TARBALL_NAME, open_path
from .url import open_url

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def open_source(
    spec: str, revision: str | None, cache: Cache, hub_cache: Path | None = None
) -> Source:
    """Open what a setting such as `model` names, by whether it is a URL, a Hub id or a path."""
    location, checksum = _split_checksum(spec)
    if is_remote(location):
        source = open_url(location, checksum, cache)
    elif location.startswith("file://"):
        source = open_path(Path(unquote(urlsplit(location).path)), checksum, cache)
    elif "://" in public_url(location):
        scheme = public_url(location).partition("://")[0]
        raise GenericError(
            f"Weights cannot come from {brief(scheme)} URLs. Use an https, s3, gs or az URL, a "
            "path or a Hub id."
        )
    elif is_hub_id(spec):
        repo, _ = split_choice(spec)
        return open_hub(repo, revision, cache, hub_cache)
    else:
        source = open_path(Path(location), checksum, cache)
    if revision:
        raise InvalidConfig(f"revision pins a Hub model, and {source.name} is not one. Remove it.")
    return source


def is_hub_id(spec: str) -> bool:
    repo, choice = split_choice(spec)
    is_file = TARBALL_NAME.search(repo) or (not choice and repo.endswith(SUFFIX))
    return bool(_HUB_ID.fullmatch(repo)) and not is_file and len(repo) < 200


def hub_cache_of(settings: Settings) -> Path | None:
    """Return the folder for Hub downloads, or None for the Hub's own shared cache."""
    has_own = settings.cache_dir and not os.environ.keys() & {"HF_HOME", "HF_HUB_CACHE"}
    return settings.cache_root / "huggingface" if has_own else None


def _split_checksum(spec: str) -> tuple[str, str | None]:
    location, mark, checksum = spec.partition("#sha256=")
    if mark and not re.fullmatch(r"[0-9a-fA-F]{64}", checksum):
        raise InvalidConfig("#sha256= must be followed by 64 hex digits, as `pack` prints them.")
    if "://" in location and "#" in location:
        raise InvalidConfig("A weights URL may end only in #sha256=<digest>. Remove what it has.")
    return location, checksum.lower() or None
