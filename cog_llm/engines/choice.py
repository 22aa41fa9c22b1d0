"""Which engine serves a model, given the settings, the weights and the machine."""

from dataclasses import replace

from ..config import DEFAULT_MODEL, Settings
from ..errors import EngineUnavailable, GenericError, InvalidConfig, UnsupportedModel
from ..log import logger
from ..net import public_url
from ..weights.model import Kind, Model
from .base import Engine, Limits
from .openvino.engine import OpenVinoEngine
from .tensorrt.build import EngineBuild
from .tensorrt.engine import TensorRtEngine
from .triton.client import TritonEngine
from .triton.command import pytriton_folder

EngineType = type[OpenVinoEngine] | type[TensorRtEngine]

ENGINE_TYPES: dict[str, EngineType] = {"openvino": OpenVinoEngine, "tensorrt-llm": TensorRtEngine}
_BY_KIND = {Kind.CHECKPOINT: "openvino", Kind.OPENVINO: "openvino", Kind.TENSORRT: "tensorrt-llm"}


def with_model(settings: Settings) -> Settings:
    """The small default model is for trying things on a CPU. Elsewhere it would hide a mistake."""
    if settings.model:
        return settings
    if settings.engine_url:
        raise InvalidConfig("engine_url needs `model` too, for the tokenizer and the limits.")
    if settings.engine == "tensorrt-llm" or settings.cog_triton_style or not pytriton_folder():
        raise GenericError(
            "No weights are configured. Set COG_WEIGHTS to the URL of an engine tarball, or "
            "`model` in config.yaml."
        )
    return replace(settings, model=DEFAULT_MODEL)


def check_machine(settings: Settings) -> None:
    """Fail before any download if no weights could run here."""
    if settings.engine_url:
        return
    problems = []
    for name in ENGINE_TYPES if settings.engine == "auto" else [settings.engine]:
        try:
            ENGINE_TYPES[name].check_installed(settings)
            return
        except EngineUnavailable as error:
            problems.append(f"{name}: {error.detail}")
    raise EngineUnavailable(f"No engine can run here. {' '.join(problems)}")


def choose_engine(settings: Settings, kind: Kind) -> EngineType:
    name = _BY_KIND[kind]
    is_gpu_image = settings.engine == "auto" and not pytriton_folder()
    if settings.engine not in ("auto", name) or (is_gpu_image and kind is not Kind.TENSORRT):
        engine = "tensorrt-llm" if is_gpu_image else settings.engine
        advice = "Build an engine from it with trtllm-build" if name == "openvino" else "Use a GPU"
        raise UnsupportedModel(
            f"The weights are {kind.value}, which the {engine} engine cannot load. {advice}, or "
            f"serve it with `engine: {name}`."
        )
    return ENGINE_TYPES[name]


def create_engine(settings: Settings, model: Model) -> Engine:
    if settings.engine_url:
        logger.info("Engine: the Triton at %s", public_url(settings.engine_url))
        return TritonEngine(_stated_limits(settings, model), settings.pad_id)
    engine = choose_engine(settings, model.kind)
    reason = f"the weights are {model.kind.value}" if settings.engine == "auto" else "it was chosen"
    logger.info("Engine: %s, since %s", engine.name, reason)
    return engine(model, settings)


def _stated_limits(settings: Settings, model: Model) -> Limits:
    if settings.engine_args:
        raise InvalidConfig("engine_args cannot reach a server that already runs. Remove it.")
    if model.kind is Kind.TENSORRT:
        # If that server does not chunk, it refuses the longer prompts itself.
        return EngineBuild.read(model).limits(chunked_context=True).within(settings.context_length)
    return model.limits(settings.context_length)
