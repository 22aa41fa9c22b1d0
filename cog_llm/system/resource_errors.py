"""Telling a machine that is short of disk, descriptors or memory from a fault of the model.

Such a shortage passes, so nothing that it causes is final.
"""

import contextlib
import errno
import os
import re
import resource
from collections.abc import Iterator
from enum import Enum
from pathlib import Path

from ..errors import CogLLMError, EngineUnavailable, StorageError

# Past this, programs that close every possible descriptor start slowly.
_ENOUGH_DESCRIPTORS = 1 << 16


class Shortage(Enum):
    """A resource that ran out, with its errnos and the words of libraries that keep none."""

    DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "basic_ios::clear|ios_base::failbit"
    DESCRIPTORS = (errno.EMFILE, errno.ENFILE), r"\[Errno 2[34]\]"
    MEMORY = (errno.ENOMEM,), "bad_alloc|failed to map segment|can't start new thread"

    def __init__(self, numbers: tuple[int, ...], words: str) -> None:
        # As Python and C quote an errno's text, and as Rust does.
        quoted = (rf"[\]:] {text}|{text} \(os error" for text in map(os.strerror, numbers))
        self.numbers = numbers
        self._words = re.compile("|".join((words, *quoted)))

    def explains(self, error: BaseException) -> bool:
        if isinstance(error, MemoryError):
            return self is Shortage.MEMORY
        is_quoted = self._words.search(str(error)) is not None
        return is_quoted or getattr(error, "errno", None) in self.numbers

    def error(self, place: object) -> CogLLMError:
        """Return the coded error that tells a user of this shortage at a file or folder."""
        if self is Shortage.DISK:
            return StorageError(
                f"Cannot use {place}: the disk is full. Free some space and try again, or use "
                "another folder (see cache_dir)."
            )
        if self is Shortage.DESCRIPTORS:
            return StorageError(
                "Too many files are open. Close some, or raise the limit with `ulimit -n`, and "
                "try again."
            )
        return EngineUnavailable(
            "Memory ran out while the model's files were read. Free some and try again, or run "
            "`cog-llm pack` on a larger machine."
        )


def shortage_behind(error: BaseException | None) -> Shortage | None:
    """Return the shortage that caused an error, however often it has been wrapped."""
    for cause in _chain(error):
        for shortage in Shortage:
            if shortage.explains(cause):
                return shortage
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and those behind it."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


@contextlib.contextmanager
def naming_shortages(place: Path) -> Iterator[None]:
    """Raise a shortage as such, even if it was first taken for a bad file or network."""
    try:
        yield
    except Exception as error:
        shortage = shortage_behind(error)
        # Such an error already says which disk is full.
        if shortage is None or (shortage is Shortage.DISK and isinstance(error, StorageError)):
            raise
        raise shortage.error(getattr(error, "filename", None) or place) from error


def is_own_shortage(error: BaseException | None) -> bool:
    """Say whether this process ran short, and not a server whose words the error quotes."""
    numbers = {number for shortage in Shortage for number in shortage.numbers}
    return any(
        isinstance(cause, MemoryError) or getattr(cause, "errno", None) in numbers
        for cause in _chain(error)
    )


def raise_descriptor_limit() -> int:
    """Raise the limit on open files from the usual 1,024, and return the new one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, min(hard, _ENOUGH_DESCRIPTORS))
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
