"""The engines, by the name that the `engine` setting gives."""

from ..config import Settings
from ..errors import EngineUnavailable
from ..weights.gguf.naming import names_gguf
from .base import Engine
from .llama_cpp.engine import LlamaCppEngine
from .openvino.engine import OpenVinoEngine
from .servers.lmdeploy import LmdeployEngine
from .servers.remote import RemoteEngine
from .servers.trtllm_serve import TrtllmServeEngine
from .servers.vllm import VllmEngine
from .tensorrt.engine import TensorRtEngine

Registry = dict[str, type[Engine]]

# GPU servers that load a checkpoint, in the order that `auto` tries them.
SERVERS: Registry = {e.name: e for e in (VllmEngine, LmdeployEngine, TrtllmServeEngine)}
LAUNCHABLE: Registry = {e.name: e for e in (OpenVinoEngine, TensorRtEngine)} | SERVERS
LAUNCHABLE[LlamaCppEngine.name] = LlamaCppEngine
ENGINES: Registry = LAUNCHABLE | {RemoteEngine.name: RemoteEngine}


def lack(name: str, settings: Settings) -> str | None:
    """What keeps an engine from running on this machine, if anything does."""
    try:
        LAUNCHABLE[name].check_installed(settings)
    except EngineUnavailable as error:
        return error.detail
    return None


def engine_of(settings: Settings) -> str:
    """As far as the settings tell it, without the weights."""
    is_gguf = settings.engine == "auto" and names_gguf(settings.model or "")
    return LlamaCppEngine.name if is_gguf else settings.engine
