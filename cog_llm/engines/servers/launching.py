"""Finding a server's program, and turning `engine_args` into its flags."""

import json
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...config import Settings
from ...config.values import typed
from ...errors import EngineUnavailable, UnexpectedEngineArg, brief
from ...system.net import LOOPBACK
from ...system.package_data import IMPORT_ROOT
from . import key_guard

MODULES = "python"  # in the run folder: what the server imports from us
_GUARD_MODULE = "cog_llm_key_guard"
KEY_GUARD = f"--middleware={_GUARD_MODULE}.{key_guard.RequireKey.__name__}"
_NAME = re.compile(r"[A-Za-z][\w.]*", re.ASCII)
_NO_REPORTS = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_NO_REPORTS |= {"VLLM_NO_USAGE_STATS": "1", "TRTLLM_NO_USAGE_STATS": "1"}
# Workers on one machine would otherwise meet on its public address.
_ON_LOOPBACK = {"VLLM_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# So that the first requests after a lull find their connections open.
_KEEP_ALIVE = {"VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "60"}
# Where compiled graphs and kernels go, which take most of a first start.
_CACHES = {"VLLM_CACHE_ROOT": "vllm", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
_CACHES |= {"TRITON_CACHE_DIR": "triton", "FLASHINFER_WORKSPACE_BASE": "flashinfer"}
_CACHES |= {"CUDA_CACHE_PATH": "cuda", "DG_JIT_CACHE_DIR": "deep-gemm"}


def find_program(name: str, settings: Settings, engine: str = "") -> Path:
    """Find a server's program on PATH, or at `engine_executable`, which may be its folder."""
    given = settings.engine_executable
    if given is None:
        folders = [*os.get_exec_path(), str(Path(sys.executable).parent)]
        found = shutil.which(name, path=os.pathsep.join(folders))
    elif given.is_dir():
        found = shutil.which(name, path=os.pathsep.join([str(given / "bin"), str(given)]))
    else:
        is_meant = settings.engine == (engine or name) or name in given.name
        found = shutil.which(given) if is_meant else None
    if found is None:
        raise EngineUnavailable(
            f"There is no `{name}` program {f'at {given}' if given else 'on PATH'}. Install it, in "
            "any environment, and set engine_executable to it."
        )
    return Path(found).absolute()


def environment(
    program: Path, devices: Sequence[str] | None, compile_cache: Path | None
) -> dict[str, str]:
    """Return a server's variables: ours, less our Python's paths, and with reporting off."""
    caches = {name: str(compile_cache / part) for name, part in _CACHES.items() if compile_cache}
    env = {
        **_ON_LOOPBACK,
        **_KEEP_ALIVE,
        **caches,
        **os.environ,
        **_NO_REPORTS,
        "PYTHONUNBUFFERED": "1",
    }
    # As if its environment were active, and not ours, whose packages would shadow its own.
    env["PATH"] = os.pathsep.join([str(program.parent), *os.get_exec_path()])
    paths = env.pop("PYTHONPATH", "").split(os.pathsep)
    kept = [path for path in paths if path and Path(path) != IMPORT_ROOT]
    if kept:
        env["PYTHONPATH"] = os.pathsep.join(kept)
    if devices is not None:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    return env


def install_key_guard(folder: Path, key: str, env: Mapping[str, str]) -> dict[str, str]:
    """Return the environment in which the server can import `KEY_GUARD`, and that finds the key."""
    modules = folder / MODULES
    modules.mkdir()
    shutil.copyfile(key_guard.__file__, modules / f"{_GUARD_MODULE}.py")
    paths = filter(None, [env.get("PYTHONPATH"), str(modules)])
    return {**env, "PYTHONPATH": os.pathsep.join(paths), key_guard.VARIABLE: key}


def read_devices(devices: object) -> list[str] | None:
    """Return the GPUs that `devices` in engine_args lists."""
    if devices is None:
        return None
    listed = devices if isinstance(devices, list | tuple) else str(devices).split(",")
    names = [str(item).strip() for item in listed]
    if not all(re.fullmatch(r"\d+|(GPU|MIG)-[\w/-]+", name) for name in names):
        raise UnexpectedEngineArg("devices in engine_args must list GPUs, as in [0, 1].")
    return names


def normalised(args: Mapping[str, Any], aliases: Mapping[str, str]) -> dict[str, Any]:
    """Return arguments with underscores in their keys, and True for a bare flag."""
    found: dict[str, Any] = {}
    for written, value in args.items():
        key = written.lstrip("-").replace("-", "_")
        if not _NAME.fullmatch(key):
            raise UnexpectedEngineArg(f"{brief(written)} in engine_args is not a flag's name.")
        key = aliases.get(key, key)
        if key in found:
            raise UnexpectedEngineArg(f"engine_args has {key} twice. Keep one.")
        if value is None:
            found[key] = True
        elif isinstance(value, str) and value.lower() in ("true", "false"):
            found[key] = typed(value)
        else:
            found[key] = value
    return found


def as_word(value: Any) -> str:
    """Return a flag's value as text, and a nested one as JSON."""
    return json.dumps(typed(value)) if isinstance(value, Mapping | list | tuple) else str(value)


def flag_words(flag: str, value: Any) -> list[str]:
    """Return a flag with its value, such that no value can be mistaken for another flag."""
    if isinstance(value, bool):
        return [flag] if value else []
    items = [as_word(item) for item in value] if isinstance(value, list | tuple) else None
    words = [f"{flag}={as_word(value)}"] if items is None else [flag, *items]
    if any(item.startswith("-") for item in items or ()) or any("\0" in word for word in words):
        raise UnexpectedEngineArg(f"{flag} in engine_args has a value that cannot be passed.")
    return words
