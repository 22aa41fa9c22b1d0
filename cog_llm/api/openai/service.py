"""From a request's body to its replies, the same over HTTP and in a batch file."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

from ...errors import CogLLMError, ModelNotFound, brief
from ...llm import LLM, Observer
from ...request.options import TYPES
from .bodies import ChatBody, CompletionBody
from .rendering import ChatRenderer, Renderer, TextRenderer

_FROM_THE_MODEL = ("temperature", "top_p", "top_k", "repetition_penalty")
_COMPLETION_TOKENS = 16


def model_name(llm: LLM) -> str:
    return llm.settings.served_model_name or llm.info.name


def no_such_model(llm: LLM, name: str | None) -> ModelNotFound:
    return ModelNotFound(f"This server has {model_name(llm)!r}, not {brief(name)}.", "model")


async def prepare(
    llm: LLM,
    body: ChatBody | CompletionBody,
    *,
    observer: Observer | None = None,
    wait: bool = False,
) -> Renderer:
    if llm.settings.served_model_name and body.model not in (None, model_name(llm)):
        raise no_such_model(llm, body.model)
    defaults = _sampling_defaults(llm.info.generation_config)
    defaults["max_tokens"] = sys.maxsize if isinstance(body, ChatBody) else _COMPLETION_TOKENS
    requests = body.requests()
    try:
        replies = await llm.prepare(
            requests, body.n, defaults=defaults, observer=observer, wait=wait
        )
    except CogLLMError as error:
        error.param = "logprobs" if error.param == "prompt_logprobs" else error.param  # with echo
        raise
    # Only a request for log-probs needs it, and an engine without one refuses those.
    tokenizer = None if requests[0].get("logprobs") is None else llm.info.tokenizer
    if isinstance(body, ChatBody):
        inline, thinks = llm.settings.reasoning_format == "inline", llm.info.thinks
        return ChatRenderer(replies, model_name(llm), tokenizer, inline=inline, thinks=thinks)
    return TextRenderer(replies, model_name(llm), tokenizer, body)


def _sampling_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {"temperature": 1.0, "top_p": 1.0}  # OpenAI's
    for name in config.keys() & _FROM_THE_MODEL:
        with contextlib.suppress(CogLLMError):
            defaults[name] = TYPES[name].check(name, config[name])
    return defaults | ({"temperature": 0} if config.get("do_sample") is False else {})
