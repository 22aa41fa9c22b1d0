"""Following an address whose content can change: a Hub branch, or a URL without a checksum.

The cache records the version that each address had at its last good start. A start begins on that
version, and meanwhile asks the source whether it still holds.
"""

import contextlib
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ...errors import UserError
from ...system.log import logger
from ..cache.disk import write_atomically
from ..cache.store import FORMAT, INVENTORY, Cache, NotCached, key_digest

_RECORDS = "versions"


@dataclass(frozen=True, slots=True)
class Version:
    """What an address held at some time."""

    label: str  # such as "commit 12fd25f..."
    key: list[Any]  # of the cache entry that has its files
    facts: dict[str, Any]  # the source's own description, to compare with what it says later
    seen: float = field(default_factory=time.time)

    @property
    def when(self) -> str:
        return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(self.seen))


class Address(ABC):
    """A place whose weights can be replaced by newer ones."""

    name: str  # safe to show
    key: list[Any]  # the same for every way to write this address
    cache: Cache

    @abstractmethod
    def entry_of(self, key: Sequence[object]) -> Path:
        """Return where the cache keeps the version with this key."""

    @abstractmethod
    def look_up(self) -> Version:
        """Ask the source for its version, and wait out failures that may pass."""

    @abstractmethod
    def still_has(self, version: Version) -> bool:
        """Check quickly that the source still has this version. Raise a UserError if unsure."""

    @abstractmethod
    def unrecorded_version(self) -> Version | None:
        """Return the version of a copy from release 0.1.0, which kept no records."""

    def aliases(self, version: Version) -> list[list[Any]]:
        """Return the keys of other addresses that name this version."""
        return []

    def made_at(self, key: Sequence[object]) -> float | None:
        """Return when the entry with this key was made, if there is one."""
        try:
            return (self.entry_of(key) / INVENTORY).stat().st_mtime
        except (FileNotFoundError, NotADirectoryError):
            return None


def current_version(address: Address) -> Version:
    """Return the version to serve. A cache that may not build leaves the check to its owner."""
    cache = address.cache
    cached = _recorded_version(address) or address.unrecorded_version()
    if not cache.may_build:
        if cached is None:
            raise NotCached
        cache.checks.append(partial(_is_outdated, address, cached))
        return cached
    if cached and not _is_outdated(address, cached):
        return cached
    version = address.look_up()
    if cached and cached.label != version.label:
        logger.info(
            "%s now has %s. The cached copy from %s has %s.",
            address.name,
            version.label,
            cached.when,
            cached.label,
        )
    cache.on_success.append(partial(_record, address, version))
    return version


def warn_of_old_copy(name: str, version: Version, error: UserError) -> None:
    logger.warning(
        "%s cannot be checked for newer weights, so the cached copy from %s serves (%s). %s",
        name,
        version.when,
        version.label,
        error.detail.partition(". ")[0].rstrip(".") + ".",
    )


def _is_outdated(address: Address, version: Version) -> bool:
    try:
        return not address.still_has(version)
    except UserError as error:
        warn_of_old_copy(address.name, version, error)
        return False


def _record_path(root: Path, key: Sequence[object]) -> Path:
    return root / FORMAT / _RECORDS / f"{key_digest(key)}.json"


def _recorded_version(address: Address) -> Version | None:
    try:
        record = json.loads(_record_path(address.cache.root, address.key).read_text())
        version = Version(**record["version"])
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
        return None
    return None if address.made_at(version.key) is None else version


def _record(address: Address, version: Version) -> None:
    entry = address.entry_of(version.key).relative_to(address.cache.root)
    text = json.dumps({"entry": str(entry), "version": asdict(version)})
    for key in (address.key, *address.aliases(version)):
        path = _record_path(address.cache.root, key)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, text)


def forget_removed_versions(root: Path) -> None:
    """Delete the records of entries that the cache no longer has."""
    for path in (root / FORMAT / _RECORDS).glob("*.json"):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if not (root / json.loads(path.read_text())["entry"]).exists():
                path.unlink()
