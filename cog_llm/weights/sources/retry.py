"""Asking a server again after a failure that may pass."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from ...errors import DownloadFailed
from ...system.log import logger
from ...system.tasks import in_daemon_thread

TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)
RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0, 8.0)
_MAX_WAIT_SECONDS = 360  # a little over the Hub's window of five minutes
# For a quick check, which a start can do without because it has a cached copy.
CHECK_SECONDS = 4.0
_CHECK_RETRY_DELAYS = (0.2, 0.4)
_CHECK_MAX_WAIT_SECONDS = 1

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Retry:
    """Why a request is worth another try."""

    reason: str  # a sentence for the log, without its full stop
    wait: float = 0  # the seconds that the server asked for
    max_retries: int = len(RETRY_DELAYS)


def with_retries(
    attempt: Callable[[], T],
    classify: Callable[[Exception], Retry | None],
    *,
    is_quick: bool = False,
    progress: Callable[[], int] = lambda: 0,
) -> T:
    """Call `attempt` until it succeeds, or raise its last error.

    An error for which `classify` returns None is final. A try that raises `progress` does not count
    against the limit. With `is_quick` there are fewer tries, no long wait and no log.
    """
    delays = _CHECK_RETRY_DELAYS if is_quick else RETRY_DELAYS
    max_wait = _CHECK_MAX_WAIT_SECONDS if is_quick else _MAX_WAIT_SECONDS
    failures = 0
    while True:
        before = progress()
        try:
            return attempt()
        except Exception as error:
            retry = classify(error)
            failures = 0 if progress() > before else failures + 1
            if not retry or retry.wait > max_wait or failures > min(retry.max_retries, len(delays)):
                raise
        pause = retry.wait + delays[max(failures - 1, 0)]
        if not is_quick:
            logger.warning("%s. Trying again in %.0f s.", retry.reason, pause)
        time.sleep(pause)


def with_deadline(check: Callable[[], T]) -> T:
    """Give a quick check a few seconds in all, which a socket's timeouts do not."""
    try:
        return in_daemon_thread(check).result(CHECK_SECONDS)
    except TimeoutError:
        raise DownloadFailed(f"No answer came within {CHECK_SECONDS:g} s.") from None


def when_to_retry(wait: float) -> str:
    """Return the words that follow "Try again" in an error about a rate limit."""
    return f"in {wait:.0f} s, as it asks" if wait else "later"
