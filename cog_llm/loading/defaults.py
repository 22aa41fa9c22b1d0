"""The sampling defaults that a model's own files give."""

import contextlib
from typing import Any

from ..config import Settings
from ..engines.capabilities import Capabilities
from ..errors import InvalidArgument
from ..request.options import OPTIONS, TYPES
from ..system.log import logger
from ..weights.model import Model

COG_TRITON_DEFAULTS = {name: OPTIONS[name].default for name in ("temperature", "top_p")}

_FROM_THE_MODEL = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def model_defaults(model: Model, engine: Capabilities, settings: Settings) -> dict[str, Any]:
    """Return those of its generation_config.json that the engine can honour."""
    config = model.generation_config()
    defaults = {}
    for name in filter(config.__contains__, _FROM_THE_MODEL):
        with contextlib.suppress(InvalidArgument):
            defaults[name] = TYPES[name].check(name, config[name])
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    for name, value in list(defaults.items()):
        # Kept, it would fail every request that does not ask for it.
        if value != OPTIONS[name].neutral and not engine.honours(name, value):
            del defaults[name]
            if name not in settings.defaults:
                logger.warning(
                    "The model suggests %s %s, which this engine cannot honour.", name, value
                )
    return defaults
