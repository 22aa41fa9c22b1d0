"""Triton's `generate_stream`, for a model with the tensors of TensorRT-LLM's `tensorrt_llm`."""

import json
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path
from typing import Any

import httpx

from ...errors import (
    CogLLMError,
    EngineStartFailed,
    InvalidArgument,
    PromptTooLong,
    TritonMalformedEvent,
    TritonMalformedJSON,
    TritonStreamBroken,
    TritonTokenizerError,
    TritonUnknownError,
    brief,
    find_error,
)
from ...system.sse import receive_sse
from ..base import Engine, Event, Launch, Limits, Logprob, Request
from .dialect import MODEL_NAME, Dialect

_MODEL_PATH = f"/v2/models/{MODEL_NAME}"
_PROBE_TIMEOUT = 5
_TOO_LONG = re.compile(r"[Pp]rompt length[^.]*? exceeds maximum input length \(\d+\)")
_BAD_TOKEN = re.compile(r"EndId \(-?\d+\) is not within|Sparse list must not|stop sequence IDs")


class TritonEngine(Engine):
    """As it is, a Triton at `engine_url`. Subclasses say how to start one."""

    name = "triton"

    def __init__(self, limits: Limits, pad_id: int | None = None) -> None:
        self.limits = limits
        self._pad_id = pad_id
        self.dialect = Dialect()

    def launch(self, folder: Path, port: int) -> Launch:
        raise InvalidArgument("A Triton that someone else runs needs engine_url.")

    async def is_ready(self, client: httpx.AsyncClient, folder: Path | None) -> bool:
        server = await _get_object(client, "/v2")
        if folder and server.get("name") != folder.name:
            return False  # someone else's server has the port, and ours is about to say so
        if "version" not in server:
            raise EngineStartFailed("The server at engine_url is not Triton. Correct engine_url.")
        if (await client.get("/v2/health/ready", timeout=_PROBE_TIMEOUT)).status_code != 200:
            return False
        config = await _get_object(client, f"{_MODEL_PATH}/config")
        self.dialect = Dialect.learn(await _get_object(client, _MODEL_PATH), config)
        self.limits = self.limits.within(self.dialect.context_length)
        return True

    def check(self, request: Request) -> None:
        self.dialect.check(request)

    async def generate(
        self, client: httpx.AsyncClient, request: Request
    ) -> AsyncGenerator[Event, None]:
        body = self.dialect.body(request, self._pad_id)
        heard, count, last_id = False, 0, -1
        try:
            async with client.stream("POST", f"{_MODEL_PATH}/generate_stream", json=body) as reply:
                if reply.status_code != 200:
                    raise _http_error(reply.status_code, await reply.aread())
                async with aclosing(receive_sse(reply)) as messages:
                    async for message in messages:
                        event = parse_event(message.data, request.logprobs is not None)
                        heard = True
                        if event.ids:
                            count, last_id = count + len(event.ids), event.ids[-1]
                        yield event
        except httpx.HTTPError as error:
            raise TritonStreamBroken(
                f"The connection to Triton failed after {count} tokens ({type(error).__name__}: "
                f"{error}). Send the request again."
            ) from error
        if count < request.max_tokens and last_id not in request.end_ids:
            if self.dialect.sends_end_token or not request.end_ids or not heard:
                raise TritonStreamBroken(
                    f"Triton's stream ended after {count} tokens, before the reply did. Send the "
                    "request again."
                )
            # TensorRT-LLM may leave out the end token, and gives no finish reason.
            yield Event(ids=request.end_ids[:1])


def parse_event(data: str, with_logprobs: bool = False) -> Event:
    try:
        content = json.loads(data)
    except ValueError:
        raise TritonMalformedJSON(f"Triton sent {brief(data, 200)}, which is not JSON.") from None
    if isinstance(content, dict):
        if "error" in content:
            raise triton_error(str(content["error"]))
        ids = _as_list(content.get("output_ids"))
        if all(type(token_id) is int and -1 <= token_id < 2**31 for token_id in ids):
            event = Event([token_id for token_id in ids if token_id >= 0])  # -1 is padding
            if with_logprobs and event.ids:
                event.logprobs = _parse_logprobs(content, len(event.ids))
            return event
    raise TritonMalformedEvent(f"Triton sent {brief(data, 200)}, without output_ids or an error.")


def _parse_logprobs(content: dict[str, Any], count: int) -> list[Logprob]:
    values = _as_list(content.get("output_log_probs"))[-count:]
    if len(values) != count or not all(isinstance(value, int | float) for value in values):
        raise TritonMalformedEvent("Triton sent tokens without the log-probs that were asked for.")
    top_ids, top_values = (
        _as_list(content.get(f"top_{name}", [])) for name in ("ids", "log_probs")
    )
    pairs, width = list(zip(top_ids, top_values, strict=False)), len(top_ids) // count
    return [Logprob(value, pairs[n * width :][:width]) for n, value in enumerate(values)]


def _as_list(tensor: Any) -> list[Any]:
    # A tensor of one element comes as a bare scalar.
    return tensor if isinstance(tensor, list) else [tensor]


def triton_error(message: str) -> CogLLMError:
    if error := find_error(message):  # the CPU engine's model speaks in our codes
        return error
    if match := _TOO_LONG.search(message):
        return PromptTooLong(f"{match[0]}. Shorten the prompt.", "prompt")
    if _BAD_TOKEN.search(message):
        return TritonTokenizerError(
            f"{message[:500]} Use the tokenizer that the engine was built for, and check end_ids."
        )
    return TritonUnknownError(f"Triton says: {message[:1000]}")


def _http_error(status: int, body: bytes) -> CogLLMError:
    # An error in the first response has an error status, yet is framed as an event.
    text = body.decode(errors="replace").strip().removeprefix("data:")
    try:
        return triton_error(str(json.JSONDecoder().raw_decode(text.lstrip())[0]["error"]))
    except (ValueError, KeyError, TypeError):
        return TritonUnknownError(f"Triton answered with HTTP {status}: {brief(text, 200)}")


async def _get_object(client: httpx.AsyncClient, path: str) -> dict[str, Any]:
    response = await client.get(path, timeout=_PROBE_TIMEOUT)
    try:
        content = response.json()
    except ValueError:
        return {}
    return content if isinstance(content, dict) else {}
