"""Telling a machine that is short of disk, descriptors or memory from a fault of the model."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from enum import Enum
from pathlib import Path

from ..errors import CogLLMError, EngineUnavailable, StorageError


class Shortage(Enum):
    """Each has its errnos, and the words of the libraries that keep none."""

    DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "basic_ios::clear|ios_base::failbit"
    DESCRIPTORS = (errno.EMFILE, errno.ENFILE), r"\[Errno 2[34]\]"
    MEMORY = (errno.ENOMEM,), "bad_alloc|failed to map segment|can't start new thread"

    def __init__(self, numbers: tuple[int, ...], words: str) -> None:
        quoted = (rf"[\]:] {t}|{t} \(os error" for t in map(os.strerror, numbers))
        self._numbers, self._words = numbers, re.compile("|".join((words, *quoted)))

    def explains(self, error: BaseException) -> bool:
        if isinstance(error, MemoryError):
            return self is Shortage.MEMORY
        is_quoted = self._words.search(str(error)) is not None
        return is_quoted or getattr(error, "errno", None) in self._numbers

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
