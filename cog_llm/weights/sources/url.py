"""Weights at a URL: a tarball, or a GGUF file with its other parts.

A `#sha256=` names the bytes. Without one they are known by their server's ETag, if that depends on
them. Any other file is downloaded at each start, and known by its SHA-256.
"""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from ...errors import DownloadFailed
from ...system.credentials import is_credential, without_signature
from ...system.log import logger
from ...system.net import public_url
from ..cache import Cache, storage_errors
from ..cache.store import locked
from ..gguf.naming import part_names, parts_of
from .base import Source, open_unpacked
from .retry import with_deadline
from .versions import Address, Version, current_version

_KIND = "tarballs"
_DIGEST = re.compile(r"[0-9a-f]{32}", re.I)
# The parameters that release 0.1.0 left out of its keys.
_UNKEYED = re.compile(
    r"x-amz-.*|x-goog-.*|x-oss-.*|signature|expires|policy|key-pair-id|awsaccesskeyid"
    r"|googleaccessid|(access_)?token|sig|s[eptvr]|sp[r]|sk[a-z]+|srt|ss",
    re.I,
)


def open_url(url: str, checksum: str | None, cache: Cache) -> Source:
    address = _Url(url, checksum, cache)
    if cache.skips_weights:
        return open_unpacked(address.name, address.skeleton(), "not downloaded")
    if checksum and len(address.parts) == 1:
        version = Version(f"sha256 {checksum}", [checksum], {"files": [None]})
    else:  # a checksum covers only the part that is named
        version = current_version(address)
    return open_unpacked(address.name, address.fetch(version), version.label)


class _Url(Address):
    """A URL. It imports the downloader late, since a pinned start from the cache needs none."""

    def __init__(self, url: str, checksum: str | None, cache: Cache) -> None:
        location, mark, query = url.partition("?")
        self.name = public_url(url)
        self.cache = cache
        self.parts = [part + mark + query for part in parts_of(location)]
        self._checksum = checksum
        self._checksums = [checksum if part == url else None for part in self.parts]
        self._query = sorted(parse_qsl(query, keep_blank_values=True))
        self.key = [self.name, without_signature(self._query), checksum]

    def entry_of(self, key: Sequence[object]) -> Path:
        return self.cache.path_of(_KIND, "", key)

    def look_up(self) -> Version:
        from .download import probe

        logger.info("Looking up %s", self.name)
        remotes = [probe(part) for part in self.parts]
        if not all(remote.has_content_etag for remote in remotes):
            return self._download_to_identify()
        etags = [str(remote.etag).strip('"') for remote in remotes]
        query = without_signature(self._query)
        if all(map(_DIGEST.search, etags)):  # these tell apart the files that a token may choose
            query = [pair for pair in query if not is_credential(pair[0])]
        files = [remote.stamp for remote in remotes]
        key = [self.name, query, self._checksum, files]
        return Version(f"ETag {', '.join(etags)}", key, {"files": files})

    def still_has(self, version: Version) -> bool:
        from .download import probe

        stamps = with_deadline(lambda: [probe(part, is_quick=True).stamp for part in self.parts])
        return stamps == version.facts.get("files")

    def unrecorded_version(self) -> Version | None:
        kept = [pair for pair in self._query if not _UNKEYED.fullmatch(pair[0])]
        key: list[Any] = [self._checksum] if self._checksum else [self.name, kept]
        made = self.made_at(key)
        return None if made is None else Version("an unknown version", key, {}, made)

    def fetch(self, version: Version) -> Path:
        """Return the version's entry, and download it if the cache lacks it."""

        def download(staging: Path) -> None:
            if "files" not in version.facts:
                raise DownloadFailed(
                    f"The cached copy of {self.name} is damaged, and its server cannot be "
                    "reached. Check the URL and the network."
                )
            self._download(staging, version.facts["files"])

        return self.cache.entry(_KIND, "", version.key, download, [self.name])

    def skeleton(self) -> Path:
        from .skeleton import from_url

        def write(staging: Path) -> None:
            for url, name in zip(self.parts, part_names(len(self.parts)), strict=True):
                from_url(url, staging, name)

        return self.cache.entry(_KIND, "", self.key, write, [self.name])

    def _download_to_identify(self) -> Version:
        """Download a file that has no usable ETag, and take its SHA-256 as its version."""
        place = self.entry_of(self.key)
        unpacked = place.with_suffix(".partial")
        with storage_errors(self.cache.root), locked(place):
            shutil.rmtree(unpacked, ignore_errors=True)
            unpacked.mkdir()
            try:
                digests = self._download(unpacked, [None] * len(self.parts))
                key = digests if len(digests) == 1 else [*digests, self._checksum]
                self.cache.entry(_KIND, "", key, unpacked.replace, [self.name])
            finally:
                shutil.rmtree(unpacked, ignore_errors=True)
        advice = f" Add #sha256={digests[0]} to its URL to skip that." if len(digests) == 1 else ""
        logger.info(
            "%s has no ETag that depends on its bytes, so each start downloads it.%s",
            self.name,
            advice,
        )
        return Version(f"sha256 {', '.join(digests)}", list(key), {})

    def _download(self, target: Path, stamps: Sequence[Sequence[object] | None]) -> list[str]:
        """Unpack a tarball into `target`, or put a GGUF file's parts there. Return each SHA-256."""
        from .archive import unpack
        from .download import download

        digests = []
        parts = zip(self.parts, stamps, self._checksums, part_names(len(self.parts)), strict=True)
        for url, stamp, checksum, name in parts:
            with download(url, target.with_suffix(".download"), stamp) as file:
                on_small_files = self.cache.on_small_files
                digest = unpack(
                    file.chunks, target, checksum, on_small_files, file.create_file, name
                )
            digests.append(digest)
        return digests
