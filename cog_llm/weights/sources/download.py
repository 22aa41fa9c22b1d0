"""One large file as a stream of bytes, while its ranges arrive in parallel."""

import contextlib
import shutil
import threading
import zlib
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from ...errors import DownloadFailed
from ...system.log import logger, size_text
from ...system.net import is_in_bucket, public_url
from ...system.resource_errors import Shortage, shortage_behind
from ...system.timeline import phase
from ..cache import require_space
from ..cache.disk import free_space
from ..progress import ByteProgress
from .http_file import HttpFile
from .pget import read_with_pget
from .remote_file import READ_TIMEOUT, FileFacts, RemoteFile, TransientError
from .spool import Span, Spool

# Parts are a small share of the file, so that unpacking starts early and ends soon after the last.
_PARTS = 256
MIN_PART_BYTES = 1 << 20
MAX_PART_BYTES = 32 << 20
_CONNECTIONS = 8
_PARTS_AHEAD = 16  # of the reader
_BLOCK_BYTES = 1 << 20
# The reader waits for every part, so a silent connection is soon replaced. Retries wait longer.
STALL_SECONDS = 15.0


def open_remote(url: str, *, is_quick: bool = False) -> RemoteFile:
    if is_in_bucket(url):
        from .buckets import BucketFile

        return BucketFile(url, is_quick=is_quick)
    return HttpFile(url, is_quick=is_quick)


def probe(url: str, *, is_quick: bool = False) -> FileFacts:
    """Describe the file from a request for its first bytes."""
    with open_remote(url, is_quick=is_quick) as file:
        return file.probe()


@contextlib.contextmanager
def download(url: str, folder: Path, stamp: Sequence[object] | None = None) -> Iterator["Download"]:
    """Open the file, which must still have the `stamp` of its probe.

    If the download fails, what has arrived stays in `folder` for the next try.
    """
    logger.info("Downloading %s", public_url(url))
    can_resume = False
    try:
        with phase("Downloaded", "downloading the weights"), open_remote(url) as file:
            remote = file.probe()
            if stamp and remote.stamp != stamp:
                raise file.changed()
            opened = Download(file, remote, folder)
            with contextlib.closing(opened.chunks):
                yield opened
    except Exception as error:
        # On a full disk the parts would only be in the way.
        is_transient = shortage_behind(error) in (Shortage.DESCRIPTORS, Shortage.MEMORY)
        can_resume = is_transient or isinstance(error, DownloadFailed)
        raise
    finally:
        if not can_resume:
            shutil.rmtree(folder, ignore_errors=True)


class Download:
    """A file that is read once, from `chunks`."""

    def __init__(self, file: RemoteFile, remote: FileFacts, folder: Path) -> None:
        self._file = file
        self._remote = remote
        self._folder = folder
        self._size = remote.size or 0
        self._part_bytes = min(max(self._size // _PARTS, MIN_PART_BYTES), MAX_PART_BYTES)
        self._spool = None
        if self._size and remote.has_ranges:
            self._spool = Spool(folder, self._size, remote.version)
        self._arrived = self._spool.arrived() if self._spool else 0
        require_space(folder, self._size - self._arrived, "Downloading the weights")
        # A decompressor cannot start in the middle, so resuming needs every part from the first.
        self._keeps_parts = remote.is_compressed and free_space(folder) > 3 * self._size
        self._lock = threading.Lock()
        self.chunks = self._read()

    def create_file(self, path: Path, offset: int, size: int) -> None:
        """Create a file that is to get `size` of the bytes as they are, from `offset` on."""
        if self._spool and size >= self._part_bytes:
            self._spool.link(path, offset)
        else:
            path.touch()

    def _read(self) -> Generator[bytes, None, None]:
        total = self._remote.size
        with ByteProgress(desc="Downloading", total=total, initial=self._arrived) as progress:
            self._progress = progress
            if not self._spool:
                yield from self._read_whole()
                return
            program = shutil.which("pget")
            position = 0
            if program and not self._arrived and isinstance(self._file, HttpFile):
                position = yield from self._read_with_pget(program)
            yield from self._read_spans(self._spool.spans(position, self._part_bytes))

    def _read_with_pget(self, program: str) -> Generator[bytes, None, int]:
        """Yield as much as pget gives, and return how much that was."""
        logger.info("Downloading %s with pget", size_text(self._size))
        url = self._file.url
        position = 0
        chunks = read_with_pget(program, url, self._part_bytes, self._folder, STALL_SECONDS)
        with contextlib.closing(chunks):
            for chunk in chunks:
                position += len(chunk)
                self._progress.update(len(chunk))
                yield chunk
        if (
            position > self._size or self._has_changed()
        ):  # pget does not compare its parts' versions
            raise self._file.changed()
        if position < self._size:
            logger.warning("pget stopped after %s. Going on without it.", size_text(position))
        return position

    def _has_changed(self) -> bool:
        try:
            return probe(self._file.url, is_quick=True).stamp != self._remote.stamp
        except DownloadFailed:  # as when its signature has expired meanwhile
            return False

    def _read_spans(self, spans: Sequence[Span]) -> Iterator[bytes]:
        """Yield the spans' bytes in order, while the next few are fetched."""
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            fetches = (pool.submit(self._fetch, span) for span in spans)
            ahead: deque[Future[None]] = deque(islice(fetches, _PARTS_AHEAD))
            try:
                for span in spans:
                    ahead.popleft().result()
                    ahead.extend(islice(fetches, 1))
                    yield from span.read(_BLOCK_BYTES)
                    if not self._keeps_parts:
                        span.discard()
            finally:
                self._file.is_abandoned = True

    def _fetch(self, span: Span) -> None:
        """Write a span's segment, unless it has arrived already."""
        if span.has_arrived or self._file.is_abandoned:
            return
        position = span.start
        timeouts = iter([STALL_SECONDS])

        def attempt() -> None:
            nonlocal position
            timeout = next(timeouts, READ_TIMEOUT)
            for chunk in self._file.read((position, span.end), self._remote.version, timeout):
                written = segment.write(chunk[: span.end - position])
                position += written
                with self._lock:
                    self._progress.update(written)
            if position < span.end:
                raise TransientError("the reply was cut short")

        with span.path.open("wb") as segment:
            self._file.retrying(attempt, lambda: position)

    def _read_whole(self) -> Iterator[bytes]:
        """Yield the file from a server that takes no ranges. A retry skips what was given."""
        position = 0
        crc = 0
        reply: Iterator[bytes] | None = None

        def next_chunk() -> bytes:
            nonlocal reply
            current = reply or self._request_whole(position, crc)
            reply = None  # until it has proved to work
            chunk = next(current, b"")
            reply = current
            return chunk

        while chunk := self._file.retrying(next_chunk):
            position += len(chunk)
            crc = zlib.crc32(chunk, crc)
            self._progress.update(len(chunk))
            yield chunk

    def _request_whole(self, skip: int, skipped_crc: int) -> Iterator[bytes]:
        """Yield the file after its first `skip` bytes, which must still have this checksum."""
        crc = 0
        for chunk in self._file.read(None, self._remote.version):
            skipped = chunk[:skip]
            skip -= len(skipped)
            crc = zlib.crc32(skipped, crc)
            if not skip and crc != skipped_crc:
                raise self._file.changed()
            if len(chunk) > len(skipped):
                yield chunk[len(skipped) :]
        if skip:
            raise self._file.changed()
