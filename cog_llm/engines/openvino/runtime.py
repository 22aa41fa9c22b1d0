"""Triton from its wheel, set up so that its Python backend runs in our environment."""

import importlib.util
import os
import sys
import sysconfig
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from ...errors import EngineUnavailable
from ...system.machine import with_huge_pages
from ...system.package_data import IMPORT_ROOT
from ...system.telemetry import NO_TELEMETRY
from ..triton.command import pytriton_folder

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_STUB = "triton_python_backend_stub"


def ascii_path(path: Path, link: Path) -> str:
    """Return the path, or a `link` to it if it is not ASCII, which the stub cannot open."""
    if str(path).isascii():
        return str(path)
    link.symlink_to(path)
    return str(link)


def worker_variables() -> dict[str, str]:
    """Return the environment variables that tune the worker's process."""
    # Nothing there multiplies matrices with numpy, whose idle threads would spin.
    return with_huge_pages(NO_TELEMETRY | {"OPENBLAS_NUM_THREADS": "1"})


@dataclass(frozen=True, slots=True)
class Runtime:
    """Where Triton's wheel and this Python's shared library are."""

    triton: Path
    libpython: Path

    @classmethod
    def find(cls) -> "Runtime":
        triton = pytriton_folder()
        if triton is None or importlib.util.find_spec("openvino_genai") is None:
            raise EngineUnavailable(
                "The CPU engine is not installed: it needs nvidia-pytriton and openvino-genai. "
                "Run `pip install -r requirements.txt`."
            )
        if not version("numpy").startswith("1."):
            raise EngineUnavailable(
                f"Triton's Python backend fails with numpy {version('numpy')}. Run "
                "`pip install 'numpy<2'`, on Python 3.11 or 3.12."
            )
        name = f"libpython{_PYTHON}.so.1.0"
        folders = [Path(sys.base_prefix, "lib"), Path(sysconfig.get_config_var("LIBDIR") or "/")]
        for folder in folders:
            if (folder / name).is_file():
                return cls(triton, folder / name)
        raise EngineUnavailable(
            f"Triton needs {name}, which this Python lacks. Install it (on Debian and Ubuntu: "
            f"`apt install libpython{_PYTHON}`), or use a Python from uv."
        )

    @property
    def tritonserver(self) -> Path:
        return self.triton / "bin" / "tritonserver"

    def write_backends(self, folder: Path) -> Path:
        """Link the Python backend and the stub for this Python into one folder."""
        backend = folder / "backends" / "python"
        backend.mkdir(parents=True)
        stub = self.triton / "python_backend_stubs" / _PYTHON / _STUB
        for path in (*(self.triton / "backends" / "python").iterdir(), stub):
            if path.is_file():
                (backend / path.name).unlink(missing_ok=True)
                (backend / path.name).symlink_to(path)
        return backend.parent

    def write_environment(self, folder: Path) -> dict[str, str]:
        """Return the variables under which the stub imports exactly what we do.

        It ignores PYTHONPATH, and takes the environment of the first `python3` on PATH. So that
        is a small virtual environment which points at our own import path.
        https://github.com/triton-inference-server/python_backend/blob/main/src/stub_launcher.cc
        """
        home = folder / "python"
        packages = home / "lib" / f"python{_PYTHON}" / "site-packages"
        packages.mkdir(parents=True)
        paths = [str(IMPORT_ROOT), *(entry for entry in sys.path if "-packages" in entry)]
        paths += os.environ.get("PYTHONPATH", "").split(os.pathsep)
        links = [
            ascii_path(Path(path), home / f"path-{index}")
            for index, path in enumerate(filter(os.path.isabs, paths))
        ]
        (packages / "cog_llm.pth").write_text("\n".join(links))
        (home / "pyvenv.cfg").write_text("include-system-site-packages = false\n")
        (home / "bin").mkdir()
        (home / "bin" / "python3").symlink_to(Path(sys.executable).resolve())
        # Only this one library, so that Python's folder cannot shadow Triton's libraries.
        (home / "lib" / self.libpython.name).symlink_to(self.libpython)
        env = {**os.environ, **worker_variables()}
        for name, first in (("PATH", home / "bin"), ("LD_LIBRARY_PATH", home / "lib")):
            env[name] = os.pathsep.join(filter(None, (str(first), env.get(name))))
        return env
