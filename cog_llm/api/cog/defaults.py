"""A deployment's defaults, and where a predictor's signature has others."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from ...config import Settings
from ...request.options import DEFAULTABLE, OPTIONS
from .schema import input_fields

_BUILT_IN = {
    name: OPTIONS[name].neutral if OPTIONS[name].default is None else OPTIONS[name].default
    for name in DEFAULTABLE
}
_LEFT_TO_AN_API = {name: None for name in DEFAULTABLE if OPTIONS[name].default is not None}


def deployed_defaults(settings: Settings) -> dict[str, Any]:
    """What each input that a deployment can set is, when a request leaves it out."""
    ours = _BUILT_IN | (_LEFT_TO_AN_API if settings.engine == "remote" else {})
    return ours | {"system_prompt": None, "prompt_template": None, "stop": []} | _set(settings)


def _set(settings: Settings) -> dict[str, Any]:
    texts = {"system_prompt": settings.system_prompt, "prompt_template": settings.prompt_template}
    texts = {name: text for name, text in texts.items() if text is not None}
    stops = {"stop": list(settings.stop_sequences)} if settings.stop_sequences else {}
    return settings.defaults | texts | stops


def overridden_defaults(
    run: Callable[..., Any], settings: Settings, *, only_set: bool = False
) -> Iterator[str]:
    """A warning for each default of the signature that is not the deployment's."""
    defaults = _set(settings) if only_set else deployed_defaults(settings)
    for name, field in input_fields(inspect.signature(run)).items():
        if field.default in (None, inspect.Parameter.empty):
            continue
        if field.default != (deployed := defaults.get(name, field.default)):
            yield (
                f"{name} defaults to {field.default!r} in the predictor's signature, and to "
                f"{deployed!r} in the settings. Through Cog the signature wins. Make them agree."
            )
