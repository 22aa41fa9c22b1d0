"""The routes of Anthropic's Messages API, and its shape of error."""

from collections.abc import Sequence
from typing import Any

from starlette.responses import Response

from ...errors import CogLLMError
from ..blocks.reading import aside_if_big
from ..dialect import NamedEvents, Route
from ..openai.service import prompt_ids, submit
from ..streaming import Deferred
from .bodies import MessageBody
from .rendering import MessageWriter

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_NAMES = {
    **dict.fromkeys(("prompt", "image", "continue_final_message"), "messages"),
    **dict.fromkeys(("reasoning_effort", "max_reasoning_tokens"), "thinking"),
    "json_schema": "output_config.format",
}


class Anthropic(NamedEvents):
    def routes(self) -> Sequence[Route]:
        return [
            ("POST", "/v1/messages", self.create_message),
            ("POST", "/v1/messages/count_tokens", self.count_tokens),
        ]

    def error_body(self, error: CogLLMError) -> Any:
        usual = "invalid_request_error" if error.status < 500 else "api_error"
        fields = {"message": str(error), "code": error.code, "param": error.param}
        return {"type": "error", "error": {"type": _ERROR_TYPES.get(error.status, usual), **fields}}

    async def create_message(self, body: MessageBody) -> Response:
        async def make() -> Any:
            inputs = await aside_if_big(vars(body).values(), body.inputs)
            replies, name = await submit(
                self.llm, body.model, [inputs], names=_NAMES, observer=self.metrics
            )
            writer = MessageWriter(replies, name, body, self.llm.info.context_length)
            return writer.stream() if body.stream else await writer.whole()

        return Deferred(make, self)

    async def count_tokens(self, body: MessageBody) -> Response:
        async def make() -> Any:
            inputs = await aside_if_big(vars(body).values(), body.inputs)
            return {"input_tokens": len(await prompt_ids(self.llm, body.model, inputs))}

        return Deferred(make, self)
