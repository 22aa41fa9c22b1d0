"""Using the disk: checking for space, replacing files whole, and giving failures a code."""

import contextlib
import errno
import filecmp
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ...errors import InvalidConfig, StorageError
from ...system.log import size_text
from ...system.resource_errors import naming_shortages


@contextlib.contextmanager
def storage_errors(place: Path) -> Iterator[None]:
    """Turn an OSError into a coded error that names the file, or else `place`."""
    try:
        with naming_shortages(place):
            yield
    except OSError as error:
        problem = os.strerror(error.errno or errno.EIO)
        raise StorageError(
            f"Cannot use {error.filename or place}: {problem}. Fix that, or use another folder "
            "(see cache_dir)."
        ) from error


def free_space(place: Path) -> int:
    """Return the free bytes on the disk of `place`, which need not exist yet."""
    existing = next(filter(os.path.exists, (place, *place.absolute().parents)))
    return shutil.disk_usage(existing).free


def require_space(place: Path, size: int, purpose: str) -> None:
    free = free_space(place)
    if free < size:
        raise StorageError(
            f"{purpose} needs {size_text(size)}, but the disk of {place} has only "
            f"{size_text(free)} free. Free some space, or use another disk (see cache_dir)."
        )


def write_atomically(path: Path, text: str) -> None:
    """Replace a file so that other processes see either its old text or its new one."""
    temporary = path.with_name(f"{path.name}.{os.urandom(4).hex()}")
    try:
        temporary.write_text(text)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def link_into(folder: Path, destination: Path, cache_root: Path) -> None:
    """Make `destination` a link to a cached folder. Files that are not ours are never replaced."""
    with storage_errors(destination):
        if destination.resolve() == folder.resolve():
            return
        if destination.is_symlink() and destination.resolve().is_relative_to(cache_root.resolve()):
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
    equal, _, _ = filecmp.cmpfiles(folder, copy, names, shallow=False)
    return equal == names
