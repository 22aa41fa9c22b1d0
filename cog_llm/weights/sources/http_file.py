"""Requests for one file on a server, with retries and coded errors."""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self, TypeVar

import httpx

from ...errors import DownloadFailed
from ...system.net import is_loopback, public_url, redact
from ...system.rate_limits import retry_after
from .archive import check_start, decompressor_for
from .retry import TRANSIENT_STATUSES, Retry, when_to_retry, with_retries

READ_TIMEOUT = 60.0
_CONNECT_TIMEOUT = 15.0

T = TypeVar("T")


class TransientError(Exception):
    """A reply that another try may not get."""

    def __init__(self, reason: str, status: int = 0, wait: float = 0) -> None:
        super().__init__(reason)
        self.status = status
        self.wait = wait


_RETRIED = (TransientError, httpx.HTTPError, httpx.InvalidURL)


@dataclass(frozen=True, slots=True)
class RemoteFile:
    """What a server says about a file."""

    size: int | None
    has_ranges: bool
    etag: str | None
    version: str | None  # its ETag, or else its time
    start: str  # the checksum of its first bytes
    is_compressed: bool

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


def probe(url: str, *, is_quick: bool = False) -> RemoteFile:
    """Describe the file from a request for its first bytes."""
    with HttpFile(url, is_quick=is_quick) as file:
        return file.probe()


class HttpFile:
    """A URL and a client for it, which several threads may share."""

    def __init__(self, url: str, *, is_quick: bool = False) -> None:
        try:
            is_direct = is_loopback(httpx.URL(url).host)
        except httpx.InvalidURL:
            raise DownloadFailed("The weights URL is malformed. Correct it.") from None
        self.url = url
        self.is_abandoned = False  # nothing is tried again
        self._is_quick = is_quick
        self._client = httpx.Client(
            follow_redirects=True, trust_env=not is_direct, headers={"Accept-Encoding": "identity"}
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._client.close()

    def probe(self) -> RemoteFile:
        # A signed URL is signed for GET, so HEAD would be refused.
        def attempt() -> RemoteFile:
            with self.get("bytes=0-511") as response:
                start = next(response.iter_raw(512), b"")
                check_start(start)
                total = response.headers.get("content-length", "")
                if response.status_code == 206:
                    total = response.headers.get("content-range", "").rpartition("/")[2]
                return RemoteFile(
                    size=int(total) if total.isdigit() else None,
                    has_ranges=response.status_code == 206,
                    etag=response.headers.get("etag"),
                    version=version_of(response),
                    start=f"{zlib.crc32(start):08x}",
                    is_compressed=decompressor_for(start) is not None,
                )

        return self.retrying(attempt)

    @contextlib.contextmanager
    def get(
        self, byte_range: str | None = None, read_timeout: float = READ_TIMEOUT
    ) -> Iterator[httpx.Response]:
        """Request the file or a range of it, and yield a reply that has it."""
        headers = {"Range": byte_range} if byte_range else {}
        timeout = httpx.Timeout(read_timeout, connect=_CONNECT_TIMEOUT)
        with self._client.stream("GET", self.url, headers=headers, timeout=timeout) as response:
            status = response.status_code
            if status in TRANSIENT_STATUSES:
                raise TransientError(f"HTTP {status}", status, retry_after(response.headers))
            if status not in (200, 206):
                advice = "Check the URL."
                if status in (400, 401, 403):
                    advice = "The file may be private, or the URL's signature may have expired."
                raise DownloadFailed(
                    f"{public_url(self.url)} answered with HTTP {status}. {advice}"
                )
            yield response

    def retrying(self, attempt: Callable[[], T], position: Callable[[], int] = lambda: 0) -> T:
        """Call `attempt` with retries, and turn its last failure into a coded error."""
        try:
            return with_retries(attempt, self._classify, is_quick=self._is_quick, progress=position)
        except _RETRIED as error:
            advice = "Check the URL and the network."
            if isinstance(error, TransientError) and (error.status == 429 or error.wait):
                advice = f"The server limits requests. Try again {when_to_retry(error.wait)}."
            reason = _describe(error)
        # Raised outside the handler, since the library's error may quote a signed URL.
        raise DownloadFailed(
            f"Cannot download {public_url(self.url)} ({reason}). {advice} The next start goes on "
            "from the parts that have arrived."
        )

    def changed(self) -> DownloadFailed:
        return DownloadFailed(f"{public_url(self.url)} changed during the download. Start again.")

    def _classify(self, error: Exception) -> Retry | None:
        if self.is_abandoned or not isinstance(error, _RETRIED):
            return None
        wait = error.wait if isinstance(error, TransientError) else 0
        return Retry(f"The download was interrupted ({_describe(error)})", wait)


def _describe(error: Exception) -> str:
    return redact(str(error) or type(error).__name__)


def version_of(response: httpx.Response) -> str | None:
    version: str | None = response.headers.get("etag") or response.headers.get("last-modified")
    return version
