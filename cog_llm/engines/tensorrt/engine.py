"""Checking that an engine fits this machine, and starting it with one MPI rank for each GPU."""

import re
from pathlib import Path

from ...config import Settings
from ...errors import EngineVersionMismatch, InvalidConfig, WorldSizeMismatch
from ...system.log import logger
from ...weights.model import Kind, Model
from ...weights.tensorrt_build import EngineBuild
from ..base import Launch
from ..placement import gpu_shares
from ..triton.client import TritonEngine
from ..triton.command import triton_launch
from ..triton.repository import write_repository
from .installation import OLDEST, Installation, release
from .model_config import model_config, read_args

_FIRST_WITH_GRAMMARS = (0, 19)


class TensorRtEngine(TritonEngine):
    """Triton's `tensorrtllm` backend, on an engine that trtllm-build made."""

    name = "tensorrt-llm"
    loads = (Kind.TENSORRT,)
    memory_advice = (
        "Lower kv_cache_free_gpu_mem_fraction in engine_args, or rebuild the engine quantised, on "
        "more GPUs, or with a smaller max_batch_size or max_num_tokens."
    )

    @classmethod
    def check_installed(cls, settings: Settings) -> None:
        Installation.find(settings)

    def __init__(self, model: Model, settings: Settings) -> None:
        build = EngineBuild.read(model)
        args = read_args(settings.engine_args)
        build.check_files(model)
        _check_settings(build, settings)
        self._installation = Installation.find(settings)
        _check_fit(build, self._installation)
        # Chunking lifts the limit on prompts, and reuse is the prefix cache. Both need a build
        # with paged context attention.
        if build.can_chunk_context:
            args = {"enable_chunked_context": True, "enable_kv_cache_reuse": True} | args
        limits = build.limits(chunked_context=args.get("enable_chunked_context", False))
        super().__init__(model, settings, limits.within(settings.context_length))
        self._world_size = build.world_size
        self.shares = gpu_shares(settings.replicas, build.world_size)
        self._config = model_config(
            model.folder,
            args,
            build.max_batch_size,
            has_grammars=release(build.version or "") >= _FIRST_WITH_GRAMMARS,
        )

    def launch(self, folder: Path, port: int) -> Launch:
        return triton_launch(
            self._installation.tritonserver,
            self._installation.backends,
            write_repository(folder, self._config),
            port,
            key=str(self.api_key),
            mpirun=self._installation.mpirun,
            world_size=self._world_size,
        )


def _check_settings(build: EngineBuild, settings: Settings) -> None:
    if settings.world_size not in (None, build.world_size):
        raise WorldSizeMismatch(
            f"world_size is {settings.world_size}, but the engine was built for "
            f"{build.world_size}. Remove the setting (or WORLD_SIZE), or rebuild the engine."
        )
    if settings.launcher == "direct":
        raise InvalidConfig("TensorRT-LLM starts through mpirun. Remove `launcher: direct`.")
    if settings.precision:
        raise InvalidConfig("An engine's precision is fixed when it is built. Remove `precision`.")


def _check_fit(build: EngineBuild, installation: Installation) -> None:
    """Refuse an engine that was built by another version, or for more GPUs than there are."""
    built = str(build.version or "0.6 or older")
    installed = installation.version
    if release(built) < OLDEST or (installed and _base(built) != _base(installed)):
        raise EngineVersionMismatch(
            f"The engine was built by TensorRT-LLM {built}, and this image has "
            f"{installed or '0.16 or later'}. Rebuild the engine with trtllm-build in the image "
            "that will serve it."
        )
    if not installed:
        logger.warning("TensorRT-LLM's version is unknown. The engine needs %s.", built)
    if installation.gpus < build.world_size:
        raise WorldSizeMismatch(
            f"The engine was built for {build.world_size} GPUs, and {installation.gpus} can be "
            "seen. Use a larger machine, or rebuild the engine with a smaller tp_size."
        )


def _base(version: str) -> str:
    """Drop a version's post-release and local parts, which change only the packaging."""
    return re.sub(r"\.post\d+|\+.*", "", version)
