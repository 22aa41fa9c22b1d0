"""The `predictor_config.json` in cog-vllm's weights tarballs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.files import read_model_json
from ..errors import CorruptWeights, InvalidPredictorConfig, brief, suggest

NAME = "predictor_config.json"
_KEYS = ("prompt_template", "engine_args")


@dataclass(frozen=True, slots=True)
class PredictorConfig:
    chat_template: str | None  # Jinja, which cog-vllm calls prompt_template
    engine_args: dict[str, Any]


def read_predictor_config(folder: Path) -> PredictorConfig | None:
    if not (folder / NAME).is_file():
        return None
    try:
        content = read_model_json(folder / NAME)
    except CorruptWeights as error:
        raise InvalidPredictorConfig(error.detail) from None
    for key in content:
        if key not in _KEYS:
            raise InvalidPredictorConfig(f"{NAME} has the key {brief(key)}. {suggest(key, _KEYS)}")
    template = content.get("prompt_template")
    args = content.get("engine_args")
    if not (isinstance(template, str | None) and isinstance(args, dict | None)):
        raise InvalidPredictorConfig(
            f"In {NAME}, prompt_template must be text and engine_args an object."
        )
    return PredictorConfig(template or None, args or {})
