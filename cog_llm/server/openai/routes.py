"""OpenAI's routes."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from starlette.responses import Response

from ...request.identity import Identity
from ..dialect import Dialect, Route
from ..streaming import Deferred, Json
from .bodies import ChatBody, CompletionBody
from .service import model_name, model_names, no_such_model, prepare

_STARTED = int(time.time())


class OpenAi(Dialect):
    def routes(self) -> Sequence[Route]:
        return [
            ("POST", "/v1/chat/completions", self.chat_completions),
            ("POST", "/v1/completions", self.completions),
            ("GET", "/v1/models", self.models),
            ("GET", "/v1/models/{name:path}", self.model),
        ]

    async def chat_completions(self, body: ChatBody) -> Response:
        return self._answer(body)

    async def completions(self, body: CompletionBody) -> Response:
        return self._answer(body)

    async def models(self) -> Response:
        return Json({"object": "list", "data": [*map(self._model_card, model_names(self.llm))]})

    async def model(self, name: str) -> Response:
        if name not in model_names(self.llm):
            raise no_such_model(self.llm, name)
        return Json(self._model_card(name))

    def _answer(self, body: ChatBody | CompletionBody) -> Deferred:
        async def make() -> Any:
            renderer = await prepare(self.llm, body, observer=self.metrics)
            if body.stream:
                return renderer.chunks(body.stream_options, response.stencil)
            return await renderer.whole()

        response = Deferred(make, self)
        return response

    def _model_card(self, name: str) -> dict[str, Any]:
        info = self.llm.info
        card = {"id": name, "object": "model", "created": _STARTED}
        identity = info.identity
        if name in info.loras:
            card["parent"] = model_name(self.llm)
            adapter = info.lora_identities.get(name, Identity(name))
            identity = replace(identity, adapters=(*identity.adapters, adapter))
        card["weights"] = identity.as_json()
        return card | {"owned_by": "cog-llm", "max_model_len": info.context_length}
