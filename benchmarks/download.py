"""Peak memory while a tarball is downloaded, verified and unpacked, for a small and a large one."""

import hashlib
import subprocess
import sys
import tempfile

from tests.support.file_server import FileServer
from tests.weights.test_tarballs import tarball

FETCH = """
import pathlib, re, sys
from cog_llm.weights.cache import Cache
from cog_llm.weights.sources import open_source
open_source(sys.argv[1], None, Cache(pathlib.Path(sys.argv[2])))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def peak_bytes(size):
    data = tarball({"config.json": b"{}", "weights": bytes(size)})
    with FileServer({"/w.tar": data}) as server, tempfile.TemporaryDirectory() as cache:
        url = f"{server.url}/w.tar#sha256={hashlib.sha256(data).hexdigest()}"
        return 1024 * int(subprocess.check_output([sys.executable, "-c", FETCH, url, cache]))


if __name__ == "__main__":
    small = peak_bytes(300_000_000)
    large = peak_bytes(3_000_000_000)
    print(f"300 MB: {small / 1e6:.0f} MB, 3 GB: {large / 1e6:.0f} MB: ratio {large / small:.2f}")
