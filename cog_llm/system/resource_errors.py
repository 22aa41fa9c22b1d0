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
_NO_MEMORY = ["bad_alloc", "failed to map segment", "can't start new thread"]
_NO_MEMORY += ["ran out of memory", "memory runs out"]  # our words for an engine's end


class Shortage(Enum):
    """Each has its errnos, and the words of the libraries that keep none."""

    DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "basic_ios::clear|ios_base::failbit"
    DESCRIPTORS = (errno.EMFILE, errno.ENFILE), r"\[Errno 2[34]\]"
    MEMORY = (errno.ENOMEM,), "|".join(_NO_MEMORY)

    def __init__(self, numbers: tuple[int, ...], words: str) -> None:
        quoted = (rf"[\]:] {t}|{t} \(os error" for t in map(os.strerror, numbers))
        self.numbers = numbers
        self._words = re.compile("|".join((words, *quoted)))

    def explains(self, error: BaseException) -> bool:
        if isinstance(error, MemoryError):
            return self is Shortage.MEMORY
        is_quoted = self._words.search(str(error)) is not None
        return is_quoted or getattr(error, "errno", None) in self.numbers

    def error(self, place: object) -> CogLLMError:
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
    """Libraries wrap it in errors of their own, and so do we."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        for shortage in Shortage:
            if shortage.explains(error):
                return shortage
        error = error.__cause__ or error.__context__
    return None


@contextlib.contextmanager
def naming_shortages(place: Path) -> Iterator[None]:
    """Whatever a shortage was first taken for, such as a bad tokenizer or a broken network."""
    try:
        yield
    except Exception as error:
        shortage = shortage_behind(error)
        # Such an error already says which disk is full.
        if shortage is None or (shortage is Shortage.DISK and isinstance(error, StorageError)):
            raise
        raise shortage.error(getattr(error, "filename", None) or place) from error


def is_own_shortage(error: BaseException | None) -> bool:
    """Whether this process ran short, and not a server whose words the error quotes."""
    numbers = {number for shortage in Shortage for number in shortage.numbers}
    while error and not (isinstance(error, MemoryError) or getattr(error, "errno", 0) in numbers):
        error = error.__cause__ or error.__context__
    return error is not None


def raise_descriptor_limit() -> int:
    """Most systems begin a process at 1,024, far below what they allow. Returns the new limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, min(hard, _ENOUGH_DESCRIPTORS))
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
