"""Telling a folder, a tarball and a Hub id apart, and reaching the files of each."""

import filecmp
import os
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ...config import Settings
from ...errors import GenericError, InvalidConfig, brief
from ...request.identity import Identity
from ...system.net import public_url
from ..cache import Cache, storage_errors
from ..gguf.header import is_gguf
from ..gguf.naming import SUFFIX, names_gguf, parts_of, split_choice
from ..model import more_templates
from ..source import Source, open_folder, open_unpacked
from .local import LocalFiles

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_TARBALL = re.compile(r"\.(tar|tgz|txz|tzst|tar\.\w+)$", re.I)
# What a trainer leaves beside a model, often larger than it, and no engine reads.
TRAINING_STATE = re.compile(
    r"training_args\.bin|(optimizer|scheduler|scaler|rng_state).*\.(pt|pth|bin)"
)


def hub_cache_of(settings: Settings) -> Path | None:
    """The Hub's own cache is shared with other programs, unless we are told where files belong."""
    has_own = settings.cache_dir and not os.environ.keys() & {"HF_HOME", "HF_HUB_CACHE"}
    return settings.cache_root / "huggingface" if has_own else None


def is_hub_id(spec: str) -> bool:
    repo = split_choice(spec)[0]
    is_file = _TARBALL.search(repo) or spec == repo.removesuffix(SUFFIX) + SUFFIX
    return bool(_HUB_ID.fullmatch(repo)) and not is_file and len(repo) < 200


def open_source(
    spec: str, revision: str | None, cache: Cache, hub_cache: Path | None = None
) -> Source:
    location, checksum = _split_checksum(spec)
    if re.match(r"https?://", location, re.I):
        from .url import open_url

        source = open_url(location, checksum, cache)
    elif location.startswith("file://"):
        source = _open_path(Path(unquote(urlsplit(location).path)), checksum, cache)
    elif "://" in public_url(location):
        scheme = public_url(location).partition("://")[0]
        raise GenericError(
            f"Weights cannot come from {brief(scheme)} URLs. Use an https URL, a path or a Hub id."
        )
    elif is_hub_id(spec):
        from .hub import open_hub

        return open_hub(split_choice(spec)[0], revision, cache, hub_cache)
    else:
        source = _open_path(Path(location), checksum, cache)
    if revision:
        raise InvalidConfig(f"revision pins a Hub model, and {source.name} is not one. Remove it.")
    return source


def _split_checksum(spec: str) -> tuple[str, str | None]:
    location, mark, checksum = spec.partition("#sha256=")
    if mark and not re.fullmatch(r"[0-9a-fA-F]{64}", checksum):
        raise InvalidConfig("#sha256= must be followed by 64 hex digits, as `pack` prints them.")
    if "://" in location and "#" in location:
        raise InvalidConfig("A weights URL may end only in #sha256=<digest>. Remove what it has.")
    return location, checksum.lower() or None


def _open_path(path: Path, checksum: str | None, cache: Cache) -> Source:
    with storage_errors(Path(public_url(str(path)))):
        if not os.path.exists(path):  # noqa: PTH110 - Path's raises on a name that is too long
            raise GenericError(
                f"There is nothing at {public_url(str(path))!r}. Give a folder, a file, a URL "
                "that starts with https://, or a Hub id such as "
                "HuggingFaceTB/SmolLM2-360M-Instruct."
            )
        if path.is_dir():
            if checksum:
                raise InvalidConfig(f"#sha256= checks a tarball, and {path} is a folder.")
            return _open_directory(path, cache)
        if names_gguf(path.name) or (path.is_file() and is_gguf(path)):
            return _open_gguf(path, checksum, cache)
        return _open_tarball(path, checksum, cache)


def _open_directory(path: Path, cache: Cache) -> Source:
    def is_the_models(file: Path) -> bool:
        is_other = TRAINING_STATE.fullmatch(file.name) or _TARBALL.search(file.name)
        return file.is_file() and not file.name.startswith(".") and not is_other

    cache.hold(path)
    paths = [*filter(is_the_models, path.iterdir()), *(path / n for n in more_templates(path))]
    files = LocalFiles(str(path), paths, cache)
    source = open_folder(
        str(path),
        path,
        key=lambda: repr([str(path.absolute()), files.sha256()]),
        identity=lambda: Identity(str(path), files.version()),
    )
    return replace(source, is_local=True, stamp=files.stamp)


def _open_tarball(path: Path, checksum: str | None, cache: Cache) -> Source:
    def extract(staging: Path) -> None:
        from .archive import unpack

        unpack(path, staging, checksum)

    digest = checksum or LocalFiles(str(path), [path], cache).sha256()
    entry = cache.entry("tarballs", "", [digest], extract, [str(path)])
    return replace(open_unpacked(str(path), entry, f"sha256 {digest}"), is_local=True)


def _open_gguf(path: Path, checksum: str | None, cache: Cache) -> Source:
    parts = [part for name in parts_of(path.name) if (part := path.with_name(name)).exists()]
    files = LocalFiles(str(path), parts, cache)
    if checksum:
        from .archive import compare_checksums

        named = files if len(parts) == 1 else LocalFiles(str(path), [path], cache)
        compare_checksums(named.sha256(), checksum)
    source = open_folder(
        str(path), path.parent, lambda: files.stamp, lambda: Identity(str(path), files.version())
    )
    return replace(source, names=[part.name for part in parts], file=path.name)


def link_into(folder: Path, destination: Path, cache: Cache) -> None:
    """Make `destination` a link to a cached folder. Files that are not ours are never replaced."""
    with storage_errors(destination):
        if destination.resolve() == folder.resolve():
            return
        if destination.is_symlink() and destination.resolve().is_relative_to(cache.root.resolve()):
            destination.unlink()
        elif destination.is_dir() and {p.name for p in destination.iterdir()} <= {".gitkeep"}:
            (destination / ".gitkeep").unlink(missing_ok=True)
            destination.rmdir()
        elif destination.exists():
            if not _has_files_of(destination, folder):
                raise InvalidConfig(
                    f"{destination} has other files than these weights. Move them away, or choose "
                    "another folder."
                )
            return
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.symlink_to(folder.absolute())


def _has_files_of(copy: Path, folder: Path) -> bool:
    names = [str(path.relative_to(folder)) for path in folder.rglob("[!.]*") if path.is_file()]
    return filecmp.cmpfiles(folder, copy, names, shallow=False)[0] == names
