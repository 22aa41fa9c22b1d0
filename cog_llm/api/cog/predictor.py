"""What `predict.py` does, apart from its signature."""

import importlib.util
import os
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any

from cog.input import FieldInfo

from ...config import Settings, load_settings
from ...llm import LLM
from ...system.log import logger, show_logs
from ...system.shipped import PREDICTOR

# How `cog-llm serve` passes its flags to the process that Cog starts.
SETTINGS_VARIABLE = "COG_LLM_HANDOVER"

# What a web form sends for these when they are left alone.
_UNTOUCHED: list[tuple[str, Any]] = [("choices", []), ("continue_final_message", False)]
_METRICS = (
    *("input_token_count", "output_token_count", "finish_reason"),
    *("time_to_first_token", "tokens_per_second"),
)


def predictor_class() -> Any:
    """The `Predictor` of `predict.py`, which is a file beside the package or inside the wheel."""
    spec = importlib.util.spec_from_file_location("predict", PREDICTOR)
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Predictor


async def start_model(weights: object, settings: Settings | None) -> LLM:
    show_logs()
    if settings is None and (path := os.environ.get(SETTINGS_VARIABLE)):
        settings = Settings.take_over(path)
    settings = settings or load_settings(weights=str(weights) if weights else None)
    show_logs(settings.log_level)
    llm = LLM(settings)
    await llm.start()
    return llm


async def predict(
    llm: LLM, arguments: Mapping[str, Any], record_metric: Callable[[str, Any], None]
) -> AsyncGenerator[str, None]:
    # Called from Python rather than by Cog, an input that is left out is still its `Input(...)`.
    inputs = {k: v for k, v in arguments.items() if k != "self" and not isinstance(v, FieldInfo)}
    inputs = {k: v for k, v in inputs.items() if (k, v) not in _UNTOUCHED}
    async with llm.stream(**inputs) as stream:
        async for text in stream:
            yield text
    # Cog's output is text, so calls come in one format whichever the model wrote.
    for call in stream.result.tool_calls:
        yield call.as_text()
    if stream.result.tool_calls:
        record_metric("tool_calls", [call.as_openai() for call in stream.result.tool_calls])
    if stream.result.reasoning_token_count:
        record_metric("reasoning_token_count", stream.result.reasoning_token_count)
    for name in _METRICS:
        record_metric(name, getattr(stream.result, name))
    # Replicate shows custom metrics only for some models.
    logger.info("Random seed used: `%d`", stream.result.seed)
    logger.info("Finish reason: %s", stream.result.finish_reason)
