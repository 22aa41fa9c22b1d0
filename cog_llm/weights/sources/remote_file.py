"""One file on a server or in a bucket: what a download needs of it, with retries."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self, TypeVar

from ...errors import DownloadFailed
from ...system.net import public_url
from .archive import check_start, decompressor_for
from .retry import Retry, when_to_retry, with_retries

READ_TIMEOUT = 60.0
START_BYTES = 512

T = TypeVar("T")


class TransientError(Exception):
    """A failure that another try may not have. Its text is safe to show."""

    def __init__(self, reason: str, status: int = 0, wait: float = 0) -> None:
        super().__init__(reason)
        self.status = status
        self.wait = wait


@dataclass(frozen=True, slots=True)
class FileFacts:
    """What a server says about a file."""

    size: int | None
    has_ranges: bool
    etag: str | None
    version: str | None  # its ETag, or else its time
    start: str  # the checksum of its first bytes
    is_compressed: bool

    @classmethod
    def of(
        cls, start: bytes, size: int | None, has_ranges: bool, etag: str | None, version: str | None
    ) -> Self:
        """Describe a file that starts with these bytes, and refuse one that cannot be weights."""
        check_start(start)
        is_compressed = decompressor_for(start) is not None
        return cls(size, has_ranges, etag, version, f"{zlib.crc32(start):08x}", is_compressed)

    @property
    def has_content_etag(self) -> bool:
        """Whether its ETag changes when its bytes do.

        A weak one need not. nginx and Apache join the size and the time in hex, and a time can be
        the same for two files.
        """
        if not self.etag or self.etag.startswith("W/"):
            return False
        fields = self.etag.strip('"').split("-")
        is_from_time = f"{self.size or 0:x}" in fields and 1 < len(fields) <= 3
        return not is_from_time or max(map(len, fields)) >= 32

    @property
    def stamp(self) -> list[object]:
        """What is compared to tell whether the file has changed."""
        return [self.size, self.etag, self.start]


class RemoteFile(ABC):
    """A file's address and a client for it, which several threads may share."""

    def __init__(self, url: str, *, is_quick: bool = False) -> None:
        self.url = url
        self.is_abandoned = False  # nothing is tried again
        self._is_quick = is_quick

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:  # noqa: B027 - not every client needs closing
        """Close the client."""

    @abstractmethod
    def describe(self) -> FileFacts:
        """Make one request for the file's first bytes, and describe it."""

    @abstractmethod
    def read(
        self, span: tuple[int, int] | None, version: str | None, timeout: float = READ_TIMEOUT
    ) -> Iterator[bytes]:
        """Make one request for this version's bytes, from a start to an end or else all."""

    def probe(self) -> FileFacts:
        return self.retrying(self.describe)

    def retrying(self, attempt: Callable[[], T], position: Callable[[], int] = lambda: 0) -> T:
        """Call `attempt` with retries, and turn its last failure into a coded error."""
        try:
            return with_retries(attempt, self._classify, is_quick=self._is_quick, progress=position)
        except TransientError as error:
            advice = "Check the URL and the network."
            if error.status == 429 or error.wait:
                advice = f"The server limits requests. Try again {when_to_retry(error.wait)}."
            reason = str(error)
        # Raised outside the handler, since the library's error behind it may quote a signed URL.
        raise DownloadFailed(
            f"Cannot download {public_url(self.url)} ({reason}). {advice} The next start goes on "
            "from the parts that have arrived."
        )

    def refused(self, detail: str) -> DownloadFailed:
        error = DownloadFailed(detail)
        error.is_refusal = True
        return error

    def changed(self) -> DownloadFailed:
        return DownloadFailed(f"{public_url(self.url)} changed during the download. Start again.")

    def _classify(self, error: Exception) -> Retry | None:
        if self.is_abandoned or not isinstance(error, TransientError):
            return None
        return Retry(f"The download was interrupted ({error})", error.wait)
