"""The routes."""

import contextlib
import sys
import time
from collections.abc import Awaitable
from functools import cached_property
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ... import __version__
from ...errors import CogLLMError, EngineUnhealthy, ModelNotFound, UnsupportedOption, brief
from ...llm import LLM
from ...request.inputs import DEFAULTABLE
from ...text.tokenizer import Tokenizer
from ..http.failures import RULER_PATH
from ..http.guard import Guard
from ..http.metrics import Metrics
from ..http.responses import Deferred, Json, failure_response
from .bodies import ChatBody, CompletionBody, RulerBody, SamplingBody
from .choices import Choices
from .replies import ChatReplies, Replies, TextReplies

_OPENAI_DEFAULTS = {"temperature": 1.0, "top_p": 1.0}
_FROM_THE_MODEL = ("temperature", "top_p", "top_k", "repetition_penalty")
_COMPLETION_TOKENS = 16


class _Routes:
    def __init__(self, llm: LLM, metrics: Metrics) -> None:
        self._llm, self._metrics = llm, metrics
        self._created = int(time.time())

    async def chat_completions(self, body: ChatBody) -> Response:
        async def make() -> Any:
            choices = await self._prepare(body, [body.inputs()], max_tokens=sys.maxsize)
            return await _send(body, ChatReplies(choices, self._name, self._tokenizer))

        return Deferred(make)

    async def completions(self, body: CompletionBody) -> Response:
        async def make() -> Any:
            choices = await self._prepare(body, body.inputs_by_prompt(), _COMPLETION_TOKENS)
            replies = TextReplies(
                choices, self._name, self._tokenizer, echo=body.echo, echoes_only=body.echoes_only
            )
            return await _send(body, replies)

        return Deferred(make)

    async def ruler(self, body: RulerBody) -> Response:
        async def make() -> list[str]:
            self._check_window(body.max_attention_window_size)
            choices = await Choices.prepare(
                self._llm.pipeline, self._metrics, body.inputs_by_prompt(), {}
            )
            return [result.text for result in await choices.results()]

        return Deferred(make)

    async def models(self) -> Response:
        return Json({"object": "list", "data": [self._model_card()]})

    async def model(self, name: str) -> Response:
        if name != self._name:
            raise self._no_such_model(name)
        return Json(self._model_card())

    async def health(self) -> Response:
        if not (self._llm.pipeline and self._llm.healthy):
            raise EngineUnhealthy("The engine does not generate. The server's log says why.")
        return Json({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(self._metrics.render(), media_type=CONTENT_TYPE_LATEST)

    def _prepare(
        self, body: SamplingBody, inputs: list[dict[str, Any]], max_tokens: int
    ) -> Awaitable[Choices]:
        if self._llm.settings.served_model_name and body.model not in (None, self._name):
            raise self._no_such_model(body.model)
        defaults = self._sampling_defaults | {"max_tokens": max_tokens}
        return Choices.prepare(self._llm.pipeline, self._metrics, inputs, defaults, body.n)

    @cached_property
    def _sampling_defaults(self) -> dict[str, Any]:
        config, defaults = self._llm.pipeline.model.generation_config(), dict(_OPENAI_DEFAULTS)
        for name in _FROM_THE_MODEL:
            with contextlib.suppress(CogLLMError):
                defaults[name] = DEFAULTABLE[name].check(name, config.get(name))
        return defaults | ({"temperature": 0} if config.get("do_sample") is False else {})

    @property
    def _name(self) -> str:
        return self._llm.settings.served_model_name or self._llm.pipeline.model.name

    @property
    def _tokenizer(self) -> Tokenizer | None:
        return self._llm.pipeline.planner.tokenizer

    @property
    def _context_length(self) -> int:
        return self._llm.pipeline.planner.engine.limits.context_length

    def _model_card(self) -> dict[str, Any]:
        card = {"id": self._name, "object": "model", "created": self._created}
        return card | {"owned_by": "cog-llm", "max_model_len": self._context_length}

    def _no_such_model(self, name: str | None) -> ModelNotFound:
        return ModelNotFound(f"This server has {self._name!r}, not {brief(name)}.", "model")

    def _check_window(self, asked: int | None) -> None:
        """A window is fixed at the start. Any that spans the context is the same as none."""
        deployed = str(self._llm.settings.engine_args.get("max_attention_window_size", ""))
        context = self._context_length
        window = min(int(deployed), context) if deployed.isdigit() else context
        if asked is not None and min(asked, context) != window:
            raise UnsupportedOption(
                f"max_attention_window_size is {window} in this deployment, and a request cannot "
                "change it. Send that, or leave it out.",
                "max_attention_window_size",
            )


async def _send(body: SamplingBody, replies: Replies) -> Any:
    if body.stream:
        options = body.stream_options
        return replies.chunks(
            include_usage=bool(options.include_usage),
            running_usage=bool(options.continuous_usage_stats),
        )
    return await replies.whole()


def create_app(llm: LLM) -> FastAPI:
    """Every route but /metrics answers 503 until the model has started."""
    metrics = Metrics(llm)
    routes = _Routes(llm, metrics)
    # The interactive pages would load scripts from other hosts.
    app = FastAPI(title="cog-llm", version=__version__, docs_url=None, redoc_url=None)
    app.post("/v1/chat/completions")(routes.chat_completions)
    app.post("/v1/completions")(routes.completions)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.put(RULER_PATH)(routes.ruler)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)

    async def on_failure(request: Request, cause: Exception) -> Response:
        return failure_response(cause, request.scope["path"])

    for kind in (CogLLMError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, on_failure)
    app.add_middleware(Guard, api_key=llm.settings.api_key, metrics=metrics)
    return app
