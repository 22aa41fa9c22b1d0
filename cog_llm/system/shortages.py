"""Running short of descriptors, memory or disk, which passes and is no fault of an engine."""

import contextlib
import errno
import os
import resource

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
# Past this, programs that close every possible descriptor start slowly.
_ENOUGH_DESCRIPTORS = 1 << 16
_ALL = (*DISK_FULL, *NO_DESCRIPTORS, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN)
_WORDS = ("ran out of memory", "memory runs out", "can't start new thread")


def raise_descriptor_limit() -> int:
    """Most systems begin a process at 1,024, far below what they allow. Returns the new limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft, min(hard, _ENOUGH_DESCRIPTORS)), hard)
        )
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def shortage_behind(error: BaseException | None) -> int | None:
    """Its errno. Libraries wrap it in errors of their own, and programs keep only its words."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, MemoryError) or any(words in str(error) for words in _WORDS):
            return errno.ENOMEM
        for number in _ALL:
            if getattr(error, "errno", None) == number or os.strerror(number) in str(error):
                return number
        error = error.__cause__ or error.__context__
    return None


def is_own_shortage(error: BaseException | None) -> bool:
    """Whether this process ran short, and not a server whose words the error quotes."""
    while error and getattr(error, "errno", None) not in _ALL:
        if isinstance(error, MemoryError):
            return True
        error = error.__cause__ or error.__context__
    return error is not None
