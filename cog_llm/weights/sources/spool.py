"""The bytes of a download that are on disk, so that the next start can go on from them.

Each file in the spool is a segment: it has the download's bytes from the offset in its name on, as
far as it goes. `N.part` is a range that has arrived, and is deleted once it has been read. `N.file`
is a hard link to a file that was unpacked from a plain tarball, and so takes no room of its own.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

_LABEL = "version"
_PART = ".part"
_FILE = ".file"


@dataclass(frozen=True, slots=True)
class Span:
    """The download's bytes from `start` to `end`, and the segment that has them or is to."""

    path: Path
    start: int
    end: int
    has_arrived: bool

    def read(self, block_bytes: int) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.start - int(self.path.stem))
            for start in range(self.start, self.end, block_bytes):
                yield file.read(min(block_bytes, self.end - start))

    def discard(self) -> None:
        """Free the segment's room, unless it is an unpacked file."""
        if self.path.suffix == _PART:
            self.path.unlink()


class Spool:
    """A folder of segments of one version of one file."""

    def __init__(self, folder: Path, size: int, version: str | None) -> None:
        """Open the folder, and empty it unless its segments are of this version."""
        self._folder = folder
        self._size = size
        # Segments are not synced to the disk, so a power cut may have damaged them.
        label = json.dumps([size, version, psutil.boot_time()])
        path = folder / _LABEL
        if not (version and path.exists() and path.read_bytes() == label.encode()):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            path.write_text(label)

    def spans(self, position: int, part_bytes: int) -> list[Span]:
        """Cover the file from `position` on, with the segments and with new parts between them."""
        spans = []
        for start, end, path in [*self._segments(), (self._size, self._size, self._folder)]:
            for offset in range(position, start, part_bytes):
                part = self._folder / f"{offset}{_PART}"
                spans.append(Span(part, offset, min(offset + part_bytes, start), has_arrived=False))
            position = max(position, start)
            if position < end:
                spans.append(Span(path, position, end, has_arrived=True))
                position = end
        return spans

    def arrived(self, position: int = 0) -> int:
        """Count the bytes from `position` on that need no download."""
        spans = self.spans(position, self._size)
        return sum(span.end - span.start for span in spans if span.has_arrived)

    def link(self, path: Path, offset: int) -> None:
        """Create the file that is to get the bytes from `offset` on, as a segment too.

        It may have some of them already. Overwrite those, and do not truncate it.
        """
        segment = self._folder / f"{offset}{_FILE}"
        if segment.exists():
            os.link(segment, path)
            return
        path.touch()
        with contextlib.suppress(OSError):  # without hard links, these bytes would come again
            os.link(path, segment)

    def _segments(self) -> list[tuple[int, int, Path]]:
        paths = [path for path in self._folder.iterdir() if path.suffix in (_PART, _FILE)]
        sizes = {path: path.stat().st_size for path in paths}
        return sorted((int(p.stem), int(p.stem) + size, p) for p, size in sizes.items() if size)
