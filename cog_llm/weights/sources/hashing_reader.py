"""A stream of chunks as a file that tarfile can read, hashed as it passes."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

_SKIP_BYTES = 1 << 20


class HashingReader:
    """Reads and seeks only forwards. The hash has a thread of its own, being half of the work."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._buffer = b""
        self._offset = 0  # in the buffer
        self._position = 0
        self._hash = hashlib.sha256()
        self._hasher = ThreadPoolExecutor(1)
        self._hashed: Future[None] = self._hasher.submit(self._hash.update, b"")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._hasher.shutdown()

    def peek(self, size: int) -> bytes:
        """Return the next `size` bytes, or all that is left, without moving on."""
        lacking = size - (len(self._buffer) - self._offset)
        if lacking > 0:
            self._buffer = self._buffer[self._offset :] + self._take(lacking)
            self._offset = 0
        return self._buffer[self._offset : self._offset + size]

    def read(self, size: int) -> bytes:
        data = self.peek(size)
        self._offset += len(data)
        self._position += len(data)
        return data

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> int:
        if position < self._position:
            raise ValueError("its entries overlap")
        while self._position < position and self.read(min(position - self._position, _SKIP_BYTES)):
            pass
        return self._position

    def sha256(self) -> str:
        """Read to the end, and return the digest of all the bytes."""
        while self._take(_SKIP_BYTES):
            pass
        self._hashed.result()
        return self._hash.hexdigest()

    def _take(self, size: int) -> bytes:
        """Take and hash at least `size` new bytes, or all that are left."""
        pieces = []
        while size > 0 and (chunk := next(self._chunks, b"")):
            pieces.append(chunk)
            size -= len(chunk)
        data = b"".join(pieces)
        self._hashed.result()  # so that they do not pile up
        self._hashed = self._hasher.submit(self._hash.update, data)
        return data
