"""Downloading one large file: with pget where it is installed, else in parallel ranges."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import httpx

from ...errors import DownloadFailed, StorageError
from ...system.log import logger, phase, size_text
from ...system.net import is_loopback, public_url, redact
from ...system.rate_limits import retry_after
from ...system.resource_errors import Shortage, shortage_behind
from ..cache import require_space
from ..gguf.naming import names_gguf
from ..progress import ByteProgress
from .archive import check_start
from .retry import TRANSIENT_STATUSES, Retry, when_to_retry, with_retries

PART_BYTES = 32 << 20
_CONNECTIONS = 8
# Beside the file: a journal of the parts that have arrived.
_JOURNAL = "parts"

T = TypeVar("T")


class _TransientError(Exception):
    """A reply that another try may not get."""

    def __init__(self, reason: str, status: int = 0, wait: float = 0) -> None:
        super().__init__(reason)
        self.status = status
        self.wait = wait


_RETRIED = (_TransientError, httpx.HTTPError, httpx.InvalidURL)


@dataclass(frozen=True, slots=True)
class RemoteFile:
    """What a server says about a file."""

    size: int | None
    has_ranges: bool
    etag: str | None
    version: str | None  # its ETag, or else its time
    start: str  # the checksum of its first bytes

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
    with _client(url) as client:
        return _Transfer(client, url, Path(os.devnull), is_quick=is_quick).probe()


@contextlib.contextmanager
def downloaded(url: str, folder: Path, stamp: Sequence[object] | None = None) -> Iterator[Path]:
    """Download the file and yield its path. It must still have the `stamp` of its probe.

    Parts of a download that fails stay in `folder`, for the next try.
    """
    keep = False
    try:
        folder.mkdir(exist_ok=True)
        with phase("Downloaded"):
            _download(url, folder / "file", stamp)
        yield folder / "file"
    except Exception as error:
        # On a full disk the parts would only be in the way.
        is_transient = shortage_behind(error) in (Shortage.DESCRIPTORS, Shortage.MEMORY)
        keep = (is_transient or isinstance(error, DownloadFailed)) and (folder / _JOURNAL).exists()
        raise
    finally:
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)


def _client(url: str) -> httpx.Client:
    try:
        direct = is_loopback(httpx.URL(url).host)
    except httpx.InvalidURL:
        raise DownloadFailed("The weights URL is malformed. Correct it.") from None
    return httpx.Client(
        follow_redirects=True,
        timeout=httpx.Timeout(60, connect=15),
        trust_env=not direct,
        headers={"Accept-Encoding": "identity"},
    )


def _download(url: str, path: Path, stamp: Sequence[object] | None) -> None:
    logger.info("Downloading %s", public_url(url))
    with _client(url) as client:
        transfer = _Transfer(client, url, path)
        remote = transfer.probe()
        if stamp and remote.stamp != stamp:
            raise _changed(url)
        if remote.size:
            held = path.stat().st_blocks * 512 if path.exists() else 0
            copies = 1 if names_gguf(url) else 2
            require_space(
                path, copies * remote.size - held, "Downloading and unpacking the weights"
            )
        if not (remote.size and remote.has_ranges):
            transfer.whole(remote.size, remote.version)
        elif not _pget(url, path, remote.size):
            transfer.in_parts(remote.size, remote.version)
        elif stamp and _has_changed(url, remote):  # pget does not compare its parts' versions
            raise _changed(url)


def _has_changed(url: str, before: RemoteFile) -> bool:
    try:
        return probe(url, is_quick=True).stamp != before.stamp
    except DownloadFailed:  # as when its signature has expired meanwhile
        return False


def _changed(url: str) -> DownloadFailed:
    return DownloadFailed(f"{public_url(url)} changed during the download. Start again.")


def _pget(url: str, path: Path, size: int) -> bool:
    """Download with pget, if it is installed and there is nothing to resume. Say if it worked."""
    pget = shutil.which("pget")
    if not pget or path.with_name(_JOURNAL).exists():
        return False
    logger.info("Downloading %s with pget", size_text(size))
    path.unlink(missing_ok=True)
    # On standard input, where no other user can read a signature.
    result = subprocess.run(
        [pget, "multifile", "-", "--pid-file", "pget.pid"],
        input=f"{httpx.URL(url)} {path.name}\n".encode(),
        cwd=path.parent,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    if result.returncode == 0 and path.is_file() and path.stat().st_size == size:
        return True
    # Its own words may quote the URL in forms that cannot be redacted safely.
    logger.warning("pget failed (exit code %d). Downloading without it.", result.returncode)
    path.unlink(missing_ok=True)
    return False


class _Transfer:
    """Fetches one URL into `path`, whole or in parts."""

    def __init__(
        self, client: httpx.Client, url: str, path: Path, *, is_quick: bool = False
    ) -> None:
        self._client = client
        self._url = url
        self._path = path
        self._is_quick = is_quick
        self._abandoned = threading.Event()
        self._lock = threading.Lock()

    def probe(self) -> RemoteFile:
        # A signed URL is signed for GET, so HEAD would be refused.
        def attempt() -> RemoteFile:
            with self._get("bytes=0-511") as response:
                start = next(response.iter_raw(512), b"")
                check_start(start)
                total = response.headers.get("content-length", "")
                if response.status_code == 206:
                    total = response.headers.get("content-range", "").rpartition("/")[2]
                return RemoteFile(
                    size=int(total) if total.isdigit() else None,
                    has_ranges=response.status_code == 206,
                    etag=response.headers.get("etag"),
                    version=_version(response),
                    start=f"{zlib.crc32(start):08x}",
                )

        return self._retrying(attempt)

    def whole(self, size: int | None, version: str | None) -> None:
        """Fetch the file in one request, from a server that takes no ranges."""

        def attempt() -> None:
            with (
                self._get(None) as response,
                self._path.open("wb") as file,
                ByteProgress(desc="Downloading", total=size) as progress,
            ):
                if response.headers.get("etag", version) != version:
                    raise _changed(self._url)
                for data in response.iter_raw():
                    progress.update(file.write(data))

        self._retrying(attempt)

    def in_parts(self, size: int, version: str | None) -> None:
        """Fetch the parts that are not on disk yet, several at once."""
        journal = self._path.with_name(_JOURNAL)
        done = self._resume(journal, size, version)
        starts = [start for start in range(0, size, PART_BYTES) if str(start) not in done]
        parts = [(start, min(start + PART_BYTES, size)) for start in starts]
        left = sum(end - start for start, end in parts)
        self._path.touch()
        with (
            self._path.open("r+b") as file,
            journal.open("a", buffering=1) as log,
            ByteProgress(desc="Downloading", total=size, initial=size - left) as progress,
            ThreadPoolExecutor(_CONNECTIONS) as pool,
        ):

            def fetch(part: tuple[int, int]) -> None:
                if self._abandoned.is_set():
                    return
                try:
                    self._fetch_part(file.fileno(), *part, version, progress)
                    os.fdatasync(file.fileno())
                except BaseException:
                    self._abandoned.set()
                    raise
                with self._lock:
                    log.write(f"{part[0]}\n")

            list(pool.map(fetch, parts))

    def _resume(self, journal: Path, size: int, version: str | None) -> set[str]:
        """Return the offsets of the parts on disk, after discarding those of another version.

        The journal's first line names the version, and each further line a part's offset.
        """
        header = json.dumps([size, version, PART_BYTES])
        lines = journal.read_text().split("\n")[:-1] if journal.exists() else []
        if not (version and lines[:1] == [header] and self._path.exists()):
            lines = [header]
            self._path.unlink(missing_ok=True)
        journal.write_text("\n".join([*lines, ""]))
        return set(lines[1:])

    def _fetch_part(
        self, descriptor: int, start: int, end: int, version: str | None, progress: ByteProgress
    ) -> None:
        position = start

        def attempt() -> None:
            nonlocal position
            with self._get(f"bytes={position}-{end - 1}") as response:
                served = response.headers.get("content-range", "")
                if _version(response) != version or not re.match(f"bytes {position}-", served):
                    raise _changed(self._url)
                for chunk in response.iter_raw():
                    data = chunk[: end - position]
                    if os.pwrite(descriptor, data, position) < len(data):
                        raise StorageError(f"The disk of {self._path} is full. Free some space.")
                    position += len(data)
                    with self._lock:
                        progress.update(len(data))
            if position < end:
                raise _TransientError("the reply was cut short")

        self._retrying(attempt, lambda: position)

    @contextlib.contextmanager
    def _get(self, byte_range: str | None) -> Iterator[httpx.Response]:
        headers = {"Range": byte_range} if byte_range else {}
        with self._client.stream("GET", self._url, headers=headers) as response:
            status = response.status_code
            if status in TRANSIENT_STATUSES:
                raise _TransientError(f"HTTP {status}", status, retry_after(response.headers))
            if status not in (200, 206):
                advice = "Check the URL."
                if status in (400, 401, 403):
                    advice = "The file may be private, or the URL's signature may have expired."
                raise DownloadFailed(
                    f"{public_url(self._url)} answered with HTTP {status}. {advice}"
                )
            yield response

    def _retrying(self, attempt: Callable[[], T], position: Callable[[], int] = lambda: 0) -> T:
        """Call `attempt` with retries, and turn its last failure into a coded error."""
        try:
            return with_retries(attempt, _classify, is_quick=self._is_quick, progress=position)
        except _RETRIED as error:
            advice = "Check the URL and the network."
            if isinstance(error, _TransientError) and (error.status == 429 or error.wait):
                advice = f"The server limits requests. Try again {when_to_retry(error.wait)}."
            reason = _describe(error)
        # Raised outside the handler, since the library's error may quote a signed URL.
        raise DownloadFailed(
            f"Cannot download {public_url(self._url)} ({reason}). {advice} The next start goes on "
            "from the parts that have arrived."
        )


def _classify(error: Exception) -> Retry | None:
    if not isinstance(error, _RETRIED):
        return None
    wait = error.wait if isinstance(error, _TransientError) else 0
    return Retry(f"The download was interrupted ({_describe(error)})", wait)


def _describe(error: Exception) -> str:
    return redact(str(error) or type(error).__name__)


def _version(response: httpx.Response) -> str | None:
    version: str | None = response.headers.get("etag") or response.headers.get("last-modified")
    return version
