"""The routes of the Responses API."""

from collections.abc import Sequence
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from ...errors import UnsupportedOption
from ...llm import LLM
from ..dialect import NamedEvents, Route
from ..metrics import Metrics
from ..openai.service import prompt_ids
from ..streaming import Deferred, Json
from .bodies import ResponseBody
from .service import prepare_response, read_request
from .store import ResponseStore


class Responses(NamedEvents):
    def __init__(self, llm: LLM, metrics: Metrics) -> None:
        super().__init__(llm, metrics)
        self._store = ResponseStore()

    def routes(self) -> Sequence[Route]:
        return [
            ("POST", "/v1/responses", self.create_response),
            ("POST", "/v1/responses/input_tokens", self.count_input_tokens),
            ("GET", "/v1/responses/{response_id}", self.get_response),
            ("DELETE", "/v1/responses/{response_id}", self.delete_response),
        ]

    async def create_response(self, body: ResponseBody) -> Response:
        async def make() -> Any:
            writer = await prepare_response(self.llm, body, self._store, observer=self.metrics)
            return writer.events_or_failure() if body.stream else await writer.whole()

        return Deferred(make, self)

    async def count_input_tokens(self, body: ResponseBody) -> Response:
        async def make() -> Any:
            request = await read_request(body, self._store)
            ids = await prompt_ids(self.llm, body.model, request.inputs)
            return {"object": "response.input_tokens", "input_tokens": len(ids)}

        return Deferred(make, self)

    async def get_response(self, response_id: str, request: Request) -> Response:
        if request.query_params.get("stream", "false") != "false":
            raise UnsupportedOption("A stored response cannot stream. Leave stream out.", "stream")
        return Response(self._store.get(response_id).response, media_type="application/json")

    async def delete_response(self, response_id: str) -> Response:
        self._store.remove(response_id)
        return Json({"id": response_id, "object": "response", "deleted": True})
