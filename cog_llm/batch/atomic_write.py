"""Writing files so that they are whole whenever the process dies."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import StorageError


@contextmanager
def disk_errors(path: Path) -> Iterator[None]:
    """Turn a failure of the disk into a coded error."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror or error}. Fix that and run the same command "
            "again: the results so far are kept."
        ) from None


def replace_file(
    path: Path, content: Iterable[bytes], before_rename: Callable[[Path], None] | None = None
) -> None:
    """Write a file under another name, and rename it once it is on the disk."""
    # A fixed name, so that the next run clears what a killed one left.
    staging = path.with_name(f".{path.name}.cog-llm-tmp")
    with disk_errors(path):
        try:
            staging.unlink(missing_ok=True)
            with staging.open("xb") as file:
                with suppress(FileNotFoundError):
                    staging.chmod(stat.S_IMODE(path.stat().st_mode))
                file.writelines(content)
                file.flush()
                os.fsync(file.fileno())
            if before_rename:
                before_rename(staging)
            staging.replace(path)
        finally:
            staging.unlink(missing_ok=True)
    with suppress(OSError):  # not every file system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
