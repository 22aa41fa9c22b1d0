"""Which engine serves a model, given the settings, the weights and the machine."""

from dataclasses import replace

from ..config import DEFAULT_MODEL, Settings
from ..engines.base import Engine, Limits
from ..engines.gpus import count_gpus
from ..engines.openvino.engine import OpenVinoEngine
from ..engines.servers.engine import ServerEngine
from ..engines.servers.lmdeploy import LmdeployEngine
from ..engines.servers.remote import RemoteEngine
from ..engines.servers.trtllm_serve import TrtllmServeEngine
from ..engines.servers.vllm import VllmEngine
from ..engines.tensorrt.engine import TensorRtEngine
from ..engines.triton.client import TritonEngine
from ..engines.triton.command import pytriton_folder
from ..errors import EngineUnavailable, GenericError, InvalidConfig, UnsupportedModel
from ..system.log import logger
from ..system.net import public_url
from ..weights.model import Kind, Model
from ..weights.tensorrt_build import EngineBuild

EngineType = type[OpenVinoEngine] | type[TensorRtEngine] | type[ServerEngine]

# In the order that `auto` tries them.
SERVERS: dict[str, type[ServerEngine]] = {
    "vllm": VllmEngine,
    "lmdeploy": LmdeployEngine,
    "trtllm-serve": TrtllmServeEngine,
}
# Those that can be launched.
ENGINE_TYPES: dict[str, EngineType] = {
    "openvino": OpenVinoEngine,
    "tensorrt-llm": TensorRtEngine,
    **SERVERS,
}
_BY_KIND = {
    Kind.CHECKPOINT: ["openvino", *SERVERS],
    Kind.OPENVINO: ["openvino"],
    Kind.TENSORRT: ["tensorrt-llm"],
}


def with_model(settings: Settings) -> Settings:
    """The small default model is for trying things on a CPU. Elsewhere it would hide a mistake."""
    if settings.engine == "remote" and not (settings.model and settings.engine_url):
        raise InvalidConfig("The remote engine needs engine_url, and the API's name for a `model`.")
    if settings.model:
        return settings
    if settings.engine_url:
        raise InvalidConfig("engine_url needs `model` too, for the tokenizer and the limits.")
    if settings.engine == "tensorrt-llm" or settings.cog_triton_style or not pytriton_folder():
        raise GenericError(
            "No weights are configured. Set COG_WEIGHTS to the URL of a weights tarball, or "
            "`model` in config.yaml."
        )
    return replace(settings, model=DEFAULT_MODEL)


def lack(name: str, settings: Settings) -> str | None:
    """What keeps an engine from running on this machine, if anything does."""
    try:
        ENGINE_TYPES[name].check_installed(settings)
    except EngineUnavailable as error:
        return error.detail
    return None


def check_machine(settings: Settings) -> None:
    """Fail before any download if no weights could run here."""
    if settings.engine_url:
        return
    problems = []
    for name in ENGINE_TYPES if settings.engine == "auto" else [settings.engine]:
        if not (problem := lack(name, settings)):
            return
        problems.append(f"{name}: {problem}")
    raise EngineUnavailable(f"No engine can run here. {' '.join(problems)}")


def choose_engine(settings: Settings, kind: Kind) -> str:
    able, name = _BY_KIND[kind], settings.engine
    if name == "auto":
        is_gpu_image = not pytriton_folder()
        # `precision` is a wish for the CPU engine.
        if kind is Kind.CHECKPOINT and (is_gpu_image or not settings.precision):
            installed = [server for server in SERVERS if not lack(server, settings)]
            if installed and (is_gpu_image or count_gpus()):
                return installed[0]
        name = "tensorrt-llm" if is_gpu_image else able[0]
    if name not in able:
        advice = "Build an engine with trtllm-build, or use" if kind is Kind.CHECKPOINT else "Use"
        raise UnsupportedModel(
            f"The weights are {kind.value}, which the {name} engine cannot load. "
            f"{advice} `engine:` {' or '.join(able)}."
        )
    return name


def create_engine(settings: Settings, model: Model) -> Engine:
    if settings.engine_url:
        kind = RemoteEngine if settings.engine == "remote" else SERVERS.get(settings.engine)
        name = kind.name if kind else "the Triton"
        logger.info("Engine: %s at %s", name, public_url(settings.engine_url))
        if kind:
            return kind(model, settings)
        return TritonEngine(_stated_limits(settings, model), settings.pad_id)
    reason = f"the weights are {model.kind.value}" if settings.engine == "auto" else "it was chosen"
    if settings.engine == "auto" and model.engine in SERVERS:
        reason += ", and this is a GPU machine that has it"
    logger.info("Engine: %s, since %s", model.engine, reason)
    packed = model.predictor_config()
    if packed and packed.engine_args and model.engine != "vllm":
        logger.warning("The engine_args of predictor_config.json are for vLLM, and are not used.")
    return ENGINE_TYPES[model.engine](model, settings)


def _stated_limits(settings: Settings, model: Model) -> Limits:
    if settings.engine_args:
        raise InvalidConfig("engine_args cannot reach a server that already runs. Remove it.")
    if model.kind is Kind.TENSORRT:
        # If that server does not chunk, it refuses the longer prompts itself.
        return EngineBuild.read(model).limits(chunked_context=True).within(settings.context_length)
    return model.limits(settings.context_length)
