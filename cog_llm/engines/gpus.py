"""The NVIDIA GPUs that this process may use."""

import os
import re
import subprocess
from itertools import takewhile
from pathlib import Path


def count_gpus() -> int:
    """Count the GPUs or MIG devices that CUDA would see."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=30, check=True)
        found = re.findall(rb"^\s*(GPU|MIG) ", listing.stdout, re.MULTILINE)
        count = max(found.count(b"GPU"), found.count(b"MIG"))
    except (OSError, subprocess.SubprocessError):
        count = len(list(Path("/dev").glob("nvidia[0-9]*")))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        # CUDA reads the list up to its first invalid entry.
        named = takewhile(lambda name: name.strip()[:1] not in ("", "-"), visible.split(","))
        count = min(count, len(list(named)))
    return count


def visible_gpus() -> list[str]:
    """Return the GPUs' names, as CUDA_VISIBLE_DEVICES takes them."""
    count = count_gpus()
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return [name.strip() for name in named[:count]] if named[0] else [*map(str, range(count))]
