"""A file at an HTTP URL."""

import contextlib
from collections.abc import Iterator

import httpx

from ...errors import DownloadFailed
from ...system.net import is_loopback, public_url, redact
from ...system.rate_limits import retry_after
from .remote_file import READ_TIMEOUT, START_BYTES, FileFacts, RemoteFile, TransientError
from .retry import TRANSIENT_STATUSES

_CONNECT_TIMEOUT = 15.0


class HttpFile(RemoteFile):
    """A file on a web server, which may take no ranges."""

    def __init__(self, url: str, *, is_quick: bool = False) -> None:
        super().__init__(url, is_quick=is_quick)
        try:
            is_direct = is_loopback(httpx.URL(url).host)
        except httpx.InvalidURL:
            raise DownloadFailed("The weights URL is malformed. Correct it.") from None
        self._client = httpx.Client(
            follow_redirects=True, trust_env=not is_direct, headers={"Accept-Encoding": "identity"}
        )

    def __exit__(self, *exception: object) -> None:
        self._client.close()

    def describe(self) -> FileFacts:
        # A signed URL is signed for GET, so HEAD would be refused.
        with self._get((0, START_BYTES), READ_TIMEOUT) as response:
            has_ranges = response.status_code == 206
            total = response.headers.get("content-length", "")
            if has_ranges:
                total = response.headers.get("content-range", "").rpartition("/")[2]
            return FileFacts.of(
                next(response.iter_raw(START_BYTES), b""),
                int(total) if total.isdigit() else None,
                has_ranges,
                response.headers.get("etag"),
                _version_of(response),
            )

    def read(
        self, span: tuple[int, int] | None, version: str | None, timeout: float = READ_TIMEOUT
    ) -> Iterator[bytes]:
        with self._get(span, timeout) as response:
            if span:
                served = response.headers.get("content-range", "")
                is_same = _version_of(response) == version and served.startswith(
                    f"bytes {span[0]}-"
                )
            else:  # a file that is made for each request has a new time, and no ETag
                is_same = response.headers.get("etag", version) == version
            if not is_same:
                raise self.changed()
            yield from response.iter_raw()

    @contextlib.contextmanager
    def _get(self, span: tuple[int, int] | None, read_timeout: float) -> Iterator[httpx.Response]:
        headers = {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}
        timeout = httpx.Timeout(read_timeout, connect=_CONNECT_TIMEOUT)
        try:
            with self._client.stream("GET", self.url, headers=headers, timeout=timeout) as response:
                self._check_status(response)
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise TransientError(redact(str(error) or type(error).__name__)) from error

    def _check_status(self, response: httpx.Response) -> None:
        status = response.status_code
        if status in TRANSIENT_STATUSES:
            raise TransientError(f"HTTP {status}", status, retry_after(response.headers))
        if status not in (200, 206):
            advice = "Check the URL."
            if status in (400, 401, 403):
                advice = "The file may be private, or the URL's signature may have expired."
            raise self.refused(f"{public_url(self.url)} answered with HTTP {status}. {advice}")


def _version_of(response: httpx.Response) -> str | None:
    version: str | None = response.headers.get("etag") or response.headers.get("last-modified")
    return version
