"""From a request's body to its replies, the same over HTTP and in a batch file."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

from ...errors import CogLLMError, ConflictingInputs, ModelNotFound, brief
from ...llm import LLM, Observer
from ...request.options import TYPES
from .bodies import ChatBody, CompletionBody
from .rendering import ChatRenderer, Renderer, TextRenderer

_FROM_THE_MODEL = ("temperature", "top_p", "top_k", "repetition_penalty")
_COMPLETION_TOKENS = 16


def model_name(llm: LLM) -> str:
    return llm.settings.served_model_name or llm.info.name


def model_names(llm: LLM) -> list[str]:
    return [model_name(llm), *llm.info.loras]


def no_such_model(llm: LLM, name: str | None) -> ModelNotFound:
    names = ", ".join(map(repr, model_names(llm)))
    return ModelNotFound(f"This server has {names}, not {brief(name)}.", "model")


def chosen_adapter(llm: LLM, model: str | None, lora: object) -> object:
    """Where there are adapters, a misspelt name must not get the base's text."""
    is_strict = llm.settings.served_model_name or llm.settings.loras
    if is_strict and model not in (None, *model_names(llm)):
        raise no_such_model(llm, model)
    if model not in llm.settings.loras:
        return lora
    if lora and lora != model:
        raise ConflictingInputs("model and lora name two adapters. Send one.", "lora")
    return model


async def prepare(
    llm: LLM,
    body: ChatBody | CompletionBody,
    *,
    observer: Observer | None = None,
    wait: bool = False,
) -> Renderer:
    lora = chosen_adapter(llm, body.model, body.given_options().get("lora"))
    defaults = _sampling_defaults(llm.info.generation_config)
    defaults["max_tokens"] = sys.maxsize if isinstance(body, ChatBody) else _COMPLETION_TOKENS
    requests = [request | {"lora": lora} for request in body.requests()]
    try:
        replies = await llm.prepare(
            requests, body.n, defaults=defaults, observer=observer, wait=wait
        )
    except CogLLMError as error:
        error.param = "logprobs" if error.param == "prompt_logprobs" else error.param  # with echo
        raise
    # Only a request for log-probs needs it, and an engine without one refuses those.
    tokenizer = None if requests[0].get("logprobs") is None else llm.info.tokenizer
    name = str(lora or model_name(llm))
    if isinstance(body, ChatBody):
        inline, thinks = llm.settings.reasoning_format == "inline", llm.info.thinks
        return ChatRenderer(replies, name, tokenizer, inline=inline, thinks=thinks)
    return TextRenderer(replies, name, tokenizer, body)


def _sampling_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {"temperature": 1.0, "top_p": 1.0}  # OpenAI's
    for name in config.keys() & _FROM_THE_MODEL:
        with contextlib.suppress(CogLLMError):
            defaults[name] = TYPES[name].check(name, config[name])
    return defaults | ({"temperature": 0} if config.get("do_sample") is False else {})
