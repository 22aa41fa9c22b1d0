"""Reading a file through Replicate's pget, which knows their caches and is faster than Python.

It has no read timeout, so it can hang for ever. https://github.com/replicate/pget
"""

import contextlib
import os
import select
import subprocess
from collections.abc import Generator
from pathlib import Path

import httpx

_READ_BYTES = 1 << 20


def read_with_pget(
    program: str, url: str, part_bytes: int, folder: Path, patience: float
) -> Generator[bytes, None, None]:
    """Yield the file's bytes in order, until pget ends or gives none for `patience` seconds."""
    flags = ["--force", "--chunk-size", str(part_bytes), "--pid-file", "pget.pid"]
    with subprocess.Popen(
        [program, "multifile", "-", *flags],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # it may quote the URL in forms that cannot be redacted
        cwd=folder,
        pipesize=_READ_BYTES,
    ) as process:
        assert process.stdin
        assert process.stdout
        try:
            # On standard input, where no other user can read a signature.
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(f"{httpx.URL(url)} /dev/stdout\n".encode())
            output = select.poll()
            output.register(process.stdout)
            while output.poll(patience * 1000):
                data = os.read(process.stdout.fileno(), _READ_BYTES)
                if not data:
                    return
                yield data
        finally:
            process.kill()
