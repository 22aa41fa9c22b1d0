"""Models on the Hugging Face Hub.

The small files come first, so that an unsupported model is refused before its weights are
downloaded. Every entry belongs to one commit.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ...errors import CorruptWeights, DownloadFailed
from ...request.identity import Identity
from ...system.log import logger
from .. import cog_vllm
from ..cache import Cache, key_digest
from ..convert.shards import INDEX, SINGLE, tensor_files
from ..model import MORE_TEMPLATES, TOKENIZER_FILES, Kind
from ..source import Source
from .versions import Address, Version, current_version, warn_of_old_copy

_KIND = "hub"
_SMALL_FILES = ("config.json", "generation_config.json", INDEX, cog_vllm.NAME, *TOKENIZER_FILES)
_SUFFIXES = (".xml", ".engine", ".json", ".model", ".txt", ".jinja", ".tiktoken", ".py")
_TEMPLATE = re.compile(rf"{MORE_TEMPLATES}/[^/]+\.jinja")
_WEIGHTS = (".safetensors", ".bin", ".engine")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_OLD_LISTING = ".hub.json"  # in an entry of release 0.1.0

Sizes = dict[str, int | None]  # None for a file that was found in the Hub's own cache


def open_hub(repo: str, revision: str | None, cache: Cache, hub_cache: Path | None) -> Source:
    version = current_version(_Revision(repo, revision, cache, hub_cache))
    commit = version.facts["commit"]
    sizes = version.facts["files"]

    def download(names: Sequence[str], again: Collection[str] = ()) -> list[Path]:
        from .hub_client import download_files

        return download_files(repo, commit, {n: sizes.get(n) for n in names}, hub_cache, again)

    def fetch_small_files(staging: Path) -> None:
        for path in download([name for name in _SMALL_FILES if name in sizes]):
            shutil.copyfile(path, staging / path.name)

    def fetch(names: Sequence[str], staging: Path) -> None:
        # Ours is a link to the Hub's copy, so that is damaged too.
        damaged = [name for name in names if staging.with_suffix("") / name in cache.damaged]
        for name, path in zip(names, download(names, damaged), strict=True):
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(path.resolve(), staging / name)
            except OSError:
                shutil.copyfile(path, staging / name)

    def part(names: Sequence[str]) -> Path:
        return cache.entry(_KIND, repo, [repo, commit, *names], partial(fetch, names), [repo])

    folder = cache.entry(_KIND, repo, version.key, fetch_small_files, [repo])
    templates = sorted(filter(_TEMPLATE.fullmatch, sizes))
    if templates:
        folder = part([name for name in _SMALL_FILES if name in sizes] + templates)

    def fetch_whole(staging: Path) -> None:
        # A checkpoint often has its weights in several formats, and one is enough.
        is_checkpoint = Kind.of(folder, sizes.keys()) is Kind.CHECKPOINT
        has_tensors = is_checkpoint and sizes.keys() & {INDEX, SINGLE}
        suffixes = _SUFFIXES if has_tensors else (*_SUFFIXES, ".bin")
        names = [name for name in sizes if "/" not in name and name.endswith(suffixes)]
        names += tensor_files(repo, folder, sizes.keys()) if has_tensors else []
        if _is_partial(sizes) and not any(name.endswith(_WEIGHTS) for name in names):
            raise CorruptWeights(f"{repo} has no weights.")
        fetch(names + templates, staging)

    # What is made from a copy that may lack files must not stand for the whole commit.
    scope = version.facts.get("scope", [])
    whole_key = [repo, commit, "whole", *templates, *scope]
    return Source(
        repo,
        folder,
        sizes.keys(),
        key=lambda: "@".join([repo, commit, *scope]),
        identity=lambda: Identity(repo, version.label),
        whole=lambda: cache.entry(_KIND, repo, whole_key, fetch_whole, [repo]),
        part=part,
        tensors=lambda _: download(tensor_files(repo, folder, sizes.keys()))[0].parent,
        is_on_hub=True,
    )


def _is_partial(sizes: Sizes) -> bool:
    """Say whether the Hub's own cache gave this listing, and so may have left files out."""
    return all(size is None for size in sizes.values())


class _Revision(Address):
    def __init__(
        self, repo: str, revision: str | None, cache: Cache, hub_cache: Path | None
    ) -> None:
        self.name = repo
        self.key = [_KIND, repo, revision or "main"]
        self.cache = cache
        self._revision = revision
        self._hub_cache = hub_cache

    def entry_of(self, key: Sequence[object]) -> Path:
        return self.cache.path_of(_KIND, self.name, key)

    def aliases(self, version: Version) -> list[list[Any]]:
        is_whole = not _is_partial(version.facts["files"])
        return [[_KIND, self.name, version.facts["commit"]]] if is_whole else []

    def look_up(self) -> Version:
        from .hub_client import list_files

        logger.info("Looking up %s on the Hugging Face Hub", self.name)
        snapshot = self._version_in_the_hubs_cache()
        try:
            commit, sizes = list_files(self.name, self._revision, is_patient=snapshot is None)
        except DownloadFailed as error:
            if snapshot is None:
                raise
            warn_of_old_copy(self.name, snapshot, error)
            self.cache.outage = error.detail
            return snapshot
        key = [self.name, commit, "small", *(name for name in _SMALL_FILES if name in sizes)]
        return Version(f"commit {commit}", key, {"commit": commit, "files": sizes})

    def still_has(self, version: Version) -> bool:
        commit = version.facts["commit"]
        sizes = version.facts["files"]
        if self._revision == commit and not _is_partial(sizes):
            return True
        from .hub_client import list_files

        return list_files(self.name, self._revision, is_patient=False) == (commit, sizes)

    def unrecorded_version(self) -> Version | None:
        for revision in dict.fromkeys([self._revision, None]):
            key = [self.name, revision]
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
                listing = json.loads((self.entry_of(key) / _OLD_LISTING).read_text())
                made = self.made_at(key)
                if made is not None and self._revision in (revision, listing["commit"]):
                    return Version(f"commit {listing['commit']}", key, listing, made)
        return None

    def _version_in_the_hubs_cache(self) -> Version | None:
        """Find what another program has downloaded, in the layout that the Hub documents."""
        from huggingface_hub.constants import HF_HUB_CACHE

        root = Path(self._hub_cache or HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")
        commit = self._revision or "main"
        with contextlib.suppress(OSError, ValueError):
            commit = (root / "refs" / commit).read_text().strip()
        snapshot = root / "snapshots" / commit
        if not _COMMIT.fullmatch(commit):
            return None
        names = sorted(str(p.relative_to(snapshot)) for p in snapshot.rglob("*") if p.is_file())
        if not names:
            return None
        scope = [key_digest(names)]
        facts = {"commit": commit, "files": dict.fromkeys(names), "scope": scope}
        key = [self.name, commit, *scope]
        return Version(f"commit {commit}", key, facts, snapshot.stat().st_mtime)
