"""vLLM's route that takes and gives only token ids, for the version that cannot gather tokens.

Under many streams it spares vLLM's front end about as much. 0.35 keeps it switched off.
https://github.com/vllm-project/vllm/tree/v0.26.0/vllm/entrypoints/scale_out/token_in_token_out
"""

from contextlib import aclosing
from dataclasses import dataclass

import httpx

from ...errors import CogLLMError
from ..base import EngineRequest
from . import bodies
from .engine import ServerConnection
from .upstream import Object

_VERSION = "0.26."


@dataclass(frozen=True, slots=True)
class _TokenConnection(ServerConnection):
    def request_for(self, request: EngineRequest) -> tuple[str, Object]:
        # These have another form there, or none.
        has_more = request.messages or request.grammar or request.sampling.logit_bias
        if has_more or request.logprobs is not None:
            return ServerConnection.request_for(self, request)
        options = bodies.sampling_fields(request, self.engine.supports)
        options |= {"max_tokens": request.max_tokens, "min_tokens": request.min_tokens}
        options |= {"stop_token_ids": list(request.end_ids), "detokenize": False}
        body = {"token_ids": list(request.prompt_ids), "stream": options.pop("stream")}
        return "/inference/v1/generate", body | {"sampling_params": options}


async def if_faster(usual: ServerConnection) -> ServerConnection:
    """The route is tried first, since a proxy in front of the server may not pass it on."""
    other = _TokenConnection(usual.client, usual.capabilities, usual.engine, usual.served_name)
    try:
        version = (await usual.client.get("/version", timeout=10)).json()["version"]
        if version.startswith(_VERSION):
            async with aclosing(
                other.generate(EngineRequest(prompt_ids=[0], max_tokens=1))
            ) as chunks:
                return other if [chunk async for chunk in chunks if chunk.ids] else usual
    except (httpx.HTTPError, CogLLMError, ValueError, LookupError, TypeError, AttributeError):
        pass
    return usual
