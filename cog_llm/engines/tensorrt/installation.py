"""Finding Triton, its TensorRT-LLM backend and the GPUs."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from ...config import Settings
from ...errors import EngineUnavailable
from ..gpus import count_gpus
from ..triton.command import find_mpirun, pytriton_folder

OLDEST = (0, 16)
NEWEST = (1, 2)

_NGC_TRITON = Path("/opt/tritonserver/bin/tritonserver")
_NGC_PREFIXES = [Path("/opt/venv-tritonserver"), Path("/usr/local")]
_USE_IMAGE = "Run in the GPU image, which is built on NVIDIA's trtllm-python-py3 image"


def release(version: str) -> tuple[int, ...]:
    """Return a version's major and minor numbers, or nothing if it is not a version."""
    match = re.match(r"(\d+)\.(\d+)", version)
    return tuple(map(int, match.groups())) if match else ()


@dataclass(frozen=True, slots=True)
class Installation:
    """What this machine has for running a TensorRT-LLM engine."""

    tritonserver: Path
    backends: Path
    mpirun: str
    version: str | None
    gpus: int

    @classmethod
    def find(cls, settings: Settings) -> "Installation":
        """Look for each part, and raise EngineUnavailable with all that is missing."""
        tritonserver = _find_tritonserver(settings)
        backends = settings.triton_backend_dir or tritonserver.resolve().parent.parent / "backends"
        version = installed_version()
        gpus = count_gpus()
        lacks = []
        if not any((backends / "tensorrtllm").glob("*")):
            lacks.append(
                f"Triton's tensorrtllm backend is not in {backends}. {_USE_IMAGE}, or set "
                "TRITONSERVER_BACKEND_DIR."
            )
        if version and not OLDEST <= release(version) <= NEWEST:
            lacks.append(
                f"TensorRT-LLM {version} is installed, and only 0.16 to 1.2 can serve engines "
                "here. Build the image with a TRITON_TAG from 24.12 to 26.07."
            )
        if not gpus:
            lacks.append(
                "No NVIDIA GPU is visible. Give the container one (docker run --gpus all), and "
                "check CUDA_VISIBLE_DEVICES."
            )
        if lacks:
            raise EngineUnavailable(" ".join(lacks))
        return cls(tritonserver, backends, find_mpirun(prefer_wheel=False), version, gpus)


def _find_tritonserver(settings: Settings) -> Path:
    wheel = pytriton_folder()
    places = [_NGC_TRITON, shutil.which("tritonserver"), wheel and wheel / "bin" / "tritonserver"]
    for place in [settings.tritonserver] if settings.tritonserver else places:
        if place and shutil.which(place):
            return Path(place)
    raise EngineUnavailable(
        f"There is no tritonserver at {settings.tritonserver or _NGC_TRITON}. {_USE_IMAGE}, or "
        "set COG_LLM_TRITONSERVER."
    )


def installed_version(*prefixes: Path) -> str | None:
    """Read TensorRT-LLM's version from its package's record, in whichever Python has it."""
    for prefix in [
        *prefixes,
        *(Path(folder).parent for folder in os.get_exec_path()),
        *_NGC_PREFIXES,
    ]:
        for record in prefix.glob("lib/python3*/*-packages/tensorrt_llm-*.dist-info"):
            return record.stem.partition("-")[2]
    return None
