"""Telling a folder, a tarball and a Hub id apart, and reaching the files of each."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from ..config import Settings
from ..errors import GenericError, InvalidConfig, brief
from ..system.log import logger
from ..system.net import public_url
from . import digests
from .cache import INVENTORY, Cache, storage_errors
from .gguf.header import is_gguf
from .gguf.naming import SUFFIX, names_gguf, parts_of, split_choice
from .model import more_templates

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_TARBALL = re.compile(r"\.(tar|tgz|txz|tzst|tar\.\w+)$", re.I)
# The query parameters that sign a URL. They change while the file stays the same.
_SIGNING = re.compile(
    r"x-amz-.*|x-goog-.*|x-oss-.*|signature|expires|policy|key-pair-id|awsaccesskeyid"
    r"|googleaccessid|(access_)?token|sig|s[eptvr]|sp[r]|sk[a-z]+|srt|ss",
    re.I,
)


@dataclass(frozen=True, slots=True)
class Source:
    name: str  # safe to show
    folder: Path  # holds at least the config and the tokenizer
    names: Collection[str]  # of all its files, fetched or not
    key: str  # changes when the files do
    # Each returns a folder. `whole` has the weights too, and `part` at least the named files.
    whole: Callable[[], Path]
    part: Callable[[Sequence[str]], Path]
    # For reading the weights once. It may fill the empty folder that it is given.
    tensors: Callable[[Path], Path]
    is_on_hub: bool = False
    base: "Source | None" = None  # if it is this with an adapter merged in
    adapter: str = ""  # that adapter's name
    file: str = ""  # the one GGUF file that was named, among the folder's others

    @property
    def merged(self) -> list[str]:
        return [*self.base.merged, self.adapter] if self.base else []

    @property
    def origins(self) -> list[str]:
        return [*self.base.origins, self.adapter] if self.base else [self.name]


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
        source = _open_url(location, checksum, cache)
    elif location.startswith("file://"):
        source = _open_path(Path(unquote(urlsplit(location).path)), checksum, cache)
    elif "://" in location:
        raise GenericError(
            f"Weights cannot come from {brief(location.partition('://')[0])} URLs. Use an https "
            "URL, a path or a Hub id."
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


def _open_url(url: str, checksum: str | None, cache: Cache) -> Source:
    def fetch(staging: Path) -> None:
        from .archive import unpack, verify_checksum
        from .download import downloaded

        location, mark, query = url.partition("?")
        for part, name in zip(parts := parts_of(location), part_names(len(parts)), strict=True):
            own = checksum if part == location else None
            with downloaded(part + mark + query, staging.with_suffix(".download")) as file:
                if is_gguf(file):
                    verify_checksum(file, own)
                    file.rename(staging / name)
                else:
                    unpack(file, staging, own)

    query = parse_qsl(url.partition("?")[2], keep_blank_values=True)
    kept = sorted(pair for pair in query if not _SIGNING.fullmatch(pair[0]))
    key = [checksum] if checksum else [public_url(url), kept]
    name = public_url(url)
    return _open_unpacked(name, cache.entry("tarballs", "", key, fetch, [name]))


def part_names(count: int) -> list[str]:
    return parts_of(f"model-00001-of-{count:05}{SUFFIX}" if count > 1 else f"model{SUFFIX}")


def _open_path(path: Path, checksum: str | None, cache: Cache) -> Source:
    def extract(staging: Path) -> None:
        from .archive import unpack

        unpack(path, staging, checksum)

    with storage_errors(path):
        if path.is_dir():
            if checksum:
                raise InvalidConfig(f"#sha256= checks a tarball, and {path} is a folder.")
            files = sorted(i for i in path.iterdir() if i.is_file() and i.name != digests.NAME)
            files += [path / name for name in more_templates(path)]
            cache.hold(path)
            return open_folder(str(path), path, repr([_stamp(file) for file in files]))
        if not path.exists():
            raise GenericError(
                f"There is nothing at {str(path)!r}. Give a folder, a file, an https URL, or a "
                "Hub id such as HuggingFaceTB/SmolLM2-360M-Instruct."
            )
        if names_gguf(path.name) or (path.is_file() and is_gguf(path)):
            return _open_gguf(path, checksum, cache)
        key = [checksum] if checksum else _stamp(path)
    return _open_unpacked(str(path), cache.entry("tarballs", "", key, extract, [str(path)]))


def _open_gguf(path: Path, checksum: str | None, cache: Cache) -> Source:
    def verify(_: Path) -> None:
        from .archive import verify_checksum

        verify_checksum(path, checksum)

    parts = [part for name in parts_of(path.name) if (part := path.with_name(name)).exists()]
    key = repr([_stamp(part) for part in parts])
    if checksum:  # an empty entry, so that it is read through only once
        cache.entry("gguf", path.stem, [key, checksum], verify, [str(path)])
    source = open_folder(str(path), path.parent, key)
    return replace(source, names=[part.name for part in parts], file=path.name)


def _stamp(path: Path) -> list[object]:
    stat = path.stat()
    return [str(path.absolute()), stat.st_size, stat.st_mtime_ns]


def _open_unpacked(name: str, entry: Path) -> Source:
    folder = entry
    while not any((folder / n).exists() for n in ("config.json", "adapter_config.json")):
        inside = [p for p in folder.iterdir() if p.is_dir() and not p.is_symlink()]
        inside = [p for p in inside if not p.name.startswith((".", "__MACOSX"))]
        if len(inside) != 1:
            break
        folder = inside[0]  # a wrapping folder
    return open_folder(name, folder, entry.name)


def open_folder(name: str, folder: Path, key: str) -> Source:
    names = [path.name for path in folder.iterdir() if path.name not in (INVENTORY, digests.NAME)]
    if all(item.startswith(".") for item in names):
        raise GenericError(f"{name} is empty. Put the model's files there, or name another model.")
    return Source(name, folder, names, key, lambda: folder, lambda _: folder, lambda _: folder)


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
            logger.warning("%s already has files, and is left as it is.", destination)
            return
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.symlink_to(folder.absolute())
